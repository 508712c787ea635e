"""`gradleak run`. The targets are real processes. Most tests call the command in their own, which saves its start."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, events, only, run_forked, series

import gradleak.report.html  # noqa: F401  Imported once here, and not in each test's process.
from gradleak import Report
from gradleak.cli import main
from gradleak.cli.run import collector

JOB = str(ROOT / "tests" / "launched_job.py")
COMMAND = [sys.executable, "-m", "gradleak", "run"]
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the jobs fork, and use POSIX signals")


@pytest.fixture
def run(capfd, caplog, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(*words):
        status = main(["run", *map(str, words)])
        out, err = capfd.readouterr()
        return subprocess.CompletedProcess(words, status, out, err + "\n".join(caplog.messages))

    return run


def saved(folder="gradleak"):
    return Report.load(f"{folder}/report.json")


def test_a_healthy_script_gives_the_same_numbers_and_compiled_graphs_and_one_line(run):
    result = run("--on-leak", "raise", "--patience", 8, JOB, "healthy")
    assert (result.returncode, result.stdout) == (0, run_forked(JOB, "healthy").stdout), result.stderr
    assert (result.stderr.startswith("gradleak: no leak found in 80 batches."), "\n" in result.stderr) == (True, False)
    assert (saved().steps, saved().finished, saved().released) == (80, True, [])
    assert "<svg" in Path("gradleak/report.html").read_text()
    assert list(series("gradleak", "graph_nodes")) == [49]


@pytest.mark.parametrize("name", ["holders", "why_alive", "check_function"])
def test_a_script_that_imports_gradleak_before_torch_is_watched(run, name):
    loop = "for _ in range(12): torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()"
    Path("job.py").write_text(f"from gradleak import {name}\nimport torch\n{loop}")
    result = run("job.py")
    assert (result.returncode, saved().steps) == (0, 12), result.stderr


def test_a_halt_raises_in_the_loop_and_names_a_local(run):
    result = run("--on-leak=stop", "--patience=10", "--max-growth=400KiB", "--dir", "out", JOB, "keeps_losses")
    report, finding = saved("out"), only(saved("out"))
    assert (result.returncode, report.halted, report.finished) == (3, True, True)
    assert (finding.culprit, finding.source, report.steps < 200) == ("self.losses", "self.losses.append(loss)", True)
    assert ("LeakError" in result.stderr, result.stderr.count("confirmed at step")) == (True, 1)
    assert result.stderr.count("halted after") == 1
    assert "gradleak/report/text_summary" in events("out").Tags()["tensors"]


def test_an_evaluation_with_no_backward_is_watched_by_its_outermost_calls(run):
    result = run("--patience", 10, JOB, "evaluates")
    finding = only(saved())
    assert (result.returncode, saved().steps, finding.kind, finding.culprit) == (0, 120, "retained_graph", "outputs")
    assert (finding.source, result.stderr.count("suspected at step")) == ("outputs.append(output)", 1)


def test_a_killed_target_leaves_its_last_diagnosis(run, capfd):
    result = run("--patience", 20, JOB, "hoards", "kill")
    assert (result.returncode, saved().finished, only(saved()).culprit) == (137, False, "kept")
    for words in ("killed by SIGKILL", "of its limit of", "kept keeps growing"):
        assert words in result.stderr
    assert Path("gradleak/report.html").exists()
    assert main(["report", "gradleak/report.json"]) == 0
    assert "killed by SIGKILL" in capfd.readouterr().out


@pytest.mark.parametrize("job", [["hoards", "error"], ["hoards_when_spawned"]], ids=["alone", "spawned"])
def test_running_out_of_memory_is_explained_with_the_loops_locals(run, job):
    result = run("--patience", 20, JOB, *job)
    assert (result.returncode, only(saved()).culprit) == (1, "kept"), result.stderr
    assert "out of memory after 51 batches" in result.stderr
    assert any("kept" in line for line in saved().out_of_memory)


def test_under_torchrun_a_leak_on_rank_1_halts_both_on_the_same_step(run):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    result = run("--on-leak", "stop", *torchrun, "--rdzv-endpoint=127.0.0.1:0", JOB, "on_two_ranks", "in-step")
    assert (result.returncode, only(saved()).culprit, only(saved()).ranks) == (3, "Gate.ctx.gate", (1,)), result.stderr
    assert (saved().halted, saved().finished, Path("steps-0").read_text()) == (True, True, Path("steps-1").read_text())
    assert "no leak found" not in result.stderr
    assert sorted(path.name for path in Path("gradleak").glob("*.json")) == ["report.json"]
    assert series("gradleak", "host_rss_mib")
    assert series("gradleak/rank1", "live_functions/Gate")


def test_a_rank_that_is_left_waiting_in_a_collective_is_ended(run, monkeypatch):
    monkeypatch.setattr(collector, "_SECONDS_TO_JOIN_A_HALT", 0)
    result = run("--on-leak", "stop", JOB, "on_two_ranks", "out-of-step")
    assert (result.returncode, only(saved()).ranks) == (3, (1,)), result.stderr


TRAINERS = """
import support, trainer_job
from gradleak import LeakMonitor, Watcher

mine = LeakMonitor(dirpath="mine")
support.trainer_for(mine, max_steps=30).fit(support.Validated())
with Watcher() as watcher:
    for _ in range(7):
        support.Job().loss_of(support.torch.ones(2, 16)).backward()
        watcher.step()
support.trainer_for(enable_checkpointing=True).fit(support.Cyclic())
trainer = trainer_job.trainer_for(trainer_job.Regressor(has_cycle=True))
trainer.train()
print(trainer.state.global_step)
"""


def test_each_trainer_gets_its_callback_unless_the_script_has_its_own(run):
    pytest.importorskip("transformers")
    Path("train.py").write_text(TRAINERS)
    result = run("--on-leak", "stop", "train.py")
    assert result.returncode == 3, result.stderr
    first, second = int(re.findall(r"halt-step=(\d+)", saved().checkpoint)[0]), int(result.stdout.split()[-1])
    assert (saved().steps, saved("mine").steps, max(first, second) < 10) == (30 + 7 + first + second, 30, True)
    assert Path(saved().checkpoint).samefile(f"gradleak/halt-step={first}.ckpt")
    assert Path(f"out/checkpoint-{second}/trainer_state.json").is_file()


SHOWS_ITS_WORLD = """
import sys
print(sys.argv, __name__, sys.path, sys.stdin.read(), getattr(sys, "customized", None))
print([name for name in sys.modules if name.startswith(("gradleak", "torch"))])
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["pkg/job.py"], ["-m", "pkg.job"]], ids=["script", "module"])
def test_a_script_without_torch_sees_what_it_would_alone_and_no_step_is_not_no_leak(target, monkeypatch):
    for folder, name, text in (
        ("pkg", "job", SHOWS_ITS_WORLD),
        ("own", "sitecustomize", "import sys; sys.customized=1"),
    ):
        Path(folder).mkdir()
        Path(folder, f"{name}.py").write_text(text)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join((os.path.abspath("own"), os.environ["PYTHONPATH"])))
    arguments = [*target, "--dir", "x", "--", "-m", "--help"]
    alone, watched = (
        subprocess.run([*start, *arguments], input="typed", capture_output=True, text=True, timeout=240)
        for start in ([sys.executable], COMMAND)
    )
    assert (watched.returncode, watched.stdout) == (7, alone.stdout)
    assert alone.stdout.endswith("typed 1\n[]\n")
    assert not Path("x").exists()
    assert saved().error == "exit status 7"
    assert ("no step was seen" in watched.stderr, "no leak found" in watched.stderr + str(saved())) == (True, False)


ENDINGS = """
import os, resource, shutil, signal, sys, torch
model, kept = torch.nn.Linear(2, 1), []
for step in range(60):
    model(torch.ones(2)).backward()
    kept.append(torch.zeros(2**16) if "leaky" in sys.argv else None)
    if step == 5 and "no disk" in sys.argv:
        for name in os.listdir("tmp"):
            shutil.rmtree(os.path.join("tmp", name))
        for pid in (os.getpid(), os.getppid()):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, 0))
if "killed" in sys.argv:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_leak_is_printed_when_the_disk_fills_and_the_temporary_folder_is_cleaned(forgiving, monkeypatch):
    Path("job.py").write_text(ENDINGS)
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
    words = [*COMMAND, "--patience", "20", "job.py", "leaky", "no disk"]
    result = subprocess.run(words, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    assert "job.py:6" in result.stderr
    assert os.strerror(errno.EFBIG) in result.stderr.splitlines()[-1]
    assert not saved().finished


def test_a_kill_that_a_shell_hides_is_not_no_leak(run):
    Path("job.py").write_text(ENDINGS)
    result = run("sh", "-c", f"{sys.executable} job.py killed; true")
    assert result.returncode == 0
    assert saved().unchecked
    assert "no leak found" not in result.stderr


KILLS_A_WORKER = """
import os, signal, torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        if index == 20:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.ones(4)
model = torch.nn.Linear(4, 4)
for rows in torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="fork"):
    model(rows).sum().backward()
"""


# The batch's shared memory is fetched from the worker, so the error is only that of a connection.
KILLS_A_WORKER_IN_MID_HANDOVER = """
import multiprocessing, os, signal, time, torch
loader = torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1, multiprocessing_context="fork")
model, batches = torch.nn.Linear(4, 4), iter(loader)
for _ in range(5):
    model(next(batches)).sum().backward()
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
(worker,) = multiprocessing.active_children()
os.kill(worker.pid, signal.SIGKILL)
os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
raise ConnectionResetError
"""


# A dying worker's sockets close before it has ended, so torch's SIGCHLD handler may raise while the report is made.
KILLS_A_WORKER_SLOWLY = """
import multiprocessing, os, signal, threading, time, torch
loader = torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1, multiprocessing_context="fork")
model, batches = torch.nn.Linear(4, 4), iter(loader)
for _ in range(5):
    model(next(batches)).sum().backward()
dying = []
threading._register_atexit(dying.extend, multiprocessing.active_children())
class Reset(ConnectionResetError):
    def __str__(self):
        if dying:
            os.kill(dying.pop().pid, signal.SIGKILL)
            time.sleep(60)
        return "by peer"
raise Reset
"""


@pytest.mark.parametrize(
    "job",
    [KILLS_A_WORKER, KILLS_A_WORKER_IN_MID_HANDOVER, KILLS_A_WORKER_SLOWLY],
    ids=["any time", "in mid-handover", "while the report is made"],
)
def test_a_killed_loader_worker_is_named_last(run, job):
    Path("job.py").write_text(job)
    result = run("job.py")
    assert result.returncode == 1
    assert "worker" in saved().error
    assert "worker" in result.stderr.rpartition("gradleak:")[2]


def test_a_worker_that_is_still_dying_when_the_script_ends_is_named(run):
    Path("job.py").write_text("""
import multiprocessing, os, signal, threading, torch
batches = iter(torch.utils.data.DataLoader(torch.ones(100, 4), num_workers=1, multiprocessing_context="fork"))
(worker,) = multiprocessing.active_children()
timer = threading.Timer(0.1, os.kill, (worker.pid, signal.SIGKILL))
timer.daemon = True
timer.start()
raise EOFError
""")
    assert run("job.py").returncode == 1
    assert (saved().cause.facts["victim"], saved().cause.facts["signal"]) == ("loader worker", "SIGKILL")


USES_UP_DESCRIPTORS = """
import os, resource, torch
model = torch.nn.Linear(4, 4)
for _ in range(10):
    model(torch.ones(4)).sum().backward()
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
while True:
    os.open(os.devnull, os.O_RDONLY)
"""


def test_a_process_with_no_descriptor_left_still_sends_its_last_report(run, forgiving):
    Path("job.py").write_text(USES_UP_DESCRIPTORS)
    assert run("job.py").returncode == 1
    assert saved().steps == 10
    assert os.strerror(errno.EMFILE) in saved().error


def test_a_trainers_halt_is_printed_once(run):
    Path("job.py").write_text("import support\nsupport.trainer_for().fit(support.Cyclic())")
    result = run("--on-leak", "raise", "job.py")
    assert result.returncode == 3
    assert (result.stderr.count("halted after"), result.stderr.count("confirmed at step")) == (1, 1)


TRIES_SMALLER_BATCHES = """
import sys, torch
from gradleak import Watcher
model = torch.nn.Linear(4, 4)
for size in (2**55, 2**54, 8):
    try:
        with Watcher() as watcher:
            for _ in range(5):
                model(torch.ones(size, 4)).sum().backward()
                watcher.step()
    except RuntimeError:
        continue
sys.exit(int(sys.argv[1]))
"""


@pytest.mark.parametrize(("status", "error"), [(0, None), (5, "exit status 5")])
def test_out_of_memory_errors_that_the_script_went_on_from_did_not_end_it(run, status, error):
    Path("job.py").write_text(TRIES_SMALLER_BATCHES)
    assert run("job.py", status).returncode == status
    report = saved()
    assert (report.recovered, report.out_of_memory, report.error, report.steps) == (2, (), error, 5)


def test_commands_that_share_a_folder_each_name_their_own_report():
    script = 'echo started; read line; exit "$0"'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    commands = {status: subprocess.Popen([*COMMAND, "sh", "-c", script, status], **pipes) for status in "456"}
    for command in commands.values():
        command.stdout.readline()
    paths = {}
    for status, command in commands.items():
        paths[status] = Path(command.communicate(timeout=240)[1].split("Report: ")[-1].strip())
    for status, path in paths.items():
        assert Report.load(path).error == f"exit status {status}"
        assert f"exit status {status}" in path.with_suffix(".html").read_text()
    assert {path.name for path in paths.values()} == {"report.json", "report-v1.json", "report-v2.json"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "needs a TARGET"),
        (["missing.py"], "there is no script missing.py"),
        (["no-such-command"], "there is no script or command no-such-command"),
        (["-m", "json.missing"], "there is no module named json.missing"),
        (["--patience", "0", JOB], "--patience 0 is not allowed"),
        (["--max-growth", "lots", JOB], "--max-growth 'lots' is not allowed"),
        (["--dir", JOB, JOB], "cannot write to"),
    ],
)
def test_bad_input_gives_status_2_and_its_cause(run, words, cause):
    result = run(*words)
    assert (result.returncode, cause in result.stderr, Path("gradleak").exists()) == (2, True, False), result.stderr
