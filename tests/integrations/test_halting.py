import json
import pickle
import tracemalloc
import warnings
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from support import Cyclic, Hoarder, Job, Validated, batches, only, run_python, run_script, trainer_for, watch

from gradleak import LeakError, LeakMonitor, LeakWarning, Report


class Scheduled(Cyclic, Validated):
    ended = False

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    def on_train_end(self):
        self.ended = True


def test_warn_gives_one_warning_and_trains_on():
    monitor = LeakMonitor()
    trainer = trainer_for(monitor, max_steps=60, enable_checkpointing=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(Cyclic())
    assert ["ctx.gate" in str(one.message) for one in caught if one.category is LeakWarning] == [True]
    assert (trainer.global_step, monitor.report.halted, monitor.report.checkpoint) == (60, False, None)
    assert Report.load("gradleak/report.json") == monitor.report


@pytest.mark.parametrize("epoch_length", [25, 3])
def test_stop_is_immediate_whatever_else_is_set(epoch_length, caplog):
    monitor, job = LeakMonitor(on_leak="stop"), Scheduled()
    job.epoch_length = epoch_length
    others = EarlyStopping("val_loss", check_on_train_epoch_end=True), ModelCheckpoint(monitor="val_loss")
    trainer = trainer_for(
        monitor, *others, min_epochs=2, min_steps=50, num_sanity_val_steps=0, enable_checkpointing=True
    )
    loops = trainer.fit_loop, trainer.fit_loop.epoch_loop
    trainer.fit(job)
    assert (trainer.global_step, job.validations, job.ended, monitor.report.halted) == (3, 0, True, True)
    assert (trainer.min_epochs, trainer.min_steps, trainer.limit_val_batches, trainer.should_stop) == (
        2,
        50,
        1.0,
        False,
    )
    assert not any("on_advance_end" in vars(loop) for loop in loops)
    assert "ctx.gate" in caplog.text
    assert monitor.report.checkpoint in caplog.text


def test_raise_saves_first_and_the_error_survives_pickling():
    monitor = LeakMonitor(on_leak="raise")
    with pytest.raises(LeakError, match="ctx.gate") as caught:
        trainer_for(monitor, enable_checkpointing=True).fit(Cyclic())
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.report, str(copy)) == (monitor.report, str(caught.value))
    assert Path(copy.report.checkpoint).exists()
    assert json.loads(Path("gradleak/report.json").read_text())["halted"]


def test_a_mended_run_resumes_where_the_halt_left_off():
    checkpoint = watch(Cyclic(), trainer={"enable_checkpointing": True}, on_leak="stop").checkpoint
    monitor, mended = LeakMonitor(on_leak="raise"), Cyclic(fixed=True)
    trainer = trainer_for(monitor, max_steps=-1, max_epochs=2)
    trainer.fit(mended, ckpt_path=checkpoint)
    # Older Lightning repeats the batch that any mid-epoch checkpoint was saved on.
    assert (trainer.global_step, mended.batches_seen) in ((50, 47), (51, 48))
    assert (trainer.current_epoch, monitor.report.findings) == (2, [])


def test_the_checkpoint_loads_without_gradleak():
    checkpoint = watch(Cyclic(), trainer={"enable_checkpointing": True}, on_leak="stop").checkpoint
    script = "import sys, torch; sys.modules['gradleak'] = None\n"
    script += "print(torch.load(sys.argv[1], weights_only=True)['global_step'])"
    assert run_python("-c", script, checkpoint).stdout.strip() == "3"


def test_no_checkpoint_where_checkpointing_is_disabled():
    report = watch(Cyclic(), on_leak="stop")
    assert (report.halted, report.checkpoint, list(Path().rglob("*.ckpt"))) == (True, None, [])


@pytest.mark.parametrize("folder", ["local", "memory://remote/run"])
def test_a_later_run_overwrites_neither_checkpoint_nor_findings(folder):
    first, second = (watch(Cyclic(), 9, {"enable_checkpointing": True}, on_leak="stop", dirpath=folder) for _ in "12")
    watch(Job(), 5, dirpath=folder)
    assert first.checkpoint != second.checkpoint
    stored = [Report.load(f"{folder}/{name}.json") for name in ("report-v1", "report-v2", "report")]
    assert [report.checkpoint for report in stored] == [first.checkpoint, second.checkpoint, None]


def test_the_same_trainer_can_fit_again_after_a_stop():
    monitor, job = LeakMonitor(on_leak="stop"), Cyclic()
    trainer = trainer_for(monitor, max_steps=60)
    trainer.fit(job)
    job.through = torch.tanh
    trainer.fit(job)
    assert (trainer.global_step, monitor.report.halted, monitor.report.findings) == (60, False, [])


class Evaluated(Job):
    def evaluate(self, batch, batch_idx):
        hidden = self.encoder(batch)
        if not self.fixed:
            self.kept.append(hidden.repeat(16, 1))
        return hidden

    validation_step = test_step = predict_step = evaluate


@pytest.mark.parametrize(("call", "phase"), [("validate", "validation"), ("test", "test"), ("predict", "predict")])
def test_standalone_evaluation_is_watched_and_halted(call, phase):
    monitor, job = LeakMonitor(on_leak="stop", max_growth="30MB"), Evaluated()
    getattr(trainer_for(monitor), call)(job, batches(200))
    finding = only(monitor.report)
    assert (monitor.report.halted, finding.phase, finding.culprit) == (True, phase, "pl_module.kept")
    assert len(job.kept) < 60


def test_predictions_that_lightning_keeps_are_no_leak_but_count_against_the_budget():
    monitor = LeakMonitor(on_leak="raise", patience=20)
    assert len(trainer_for(monitor).predict(Evaluated(fixed=True), batches(200))) == 200
    assert not monitor.report.findings
    monitor = LeakMonitor(on_leak="raise", patience=20, max_growth="2MB")
    with pytest.raises(LeakError, match="return_predictions=False"):
        trainer_for(monitor).predict(Evaluated(fixed=True), batches(200))


def test_predictions_that_are_slices_are_to_be_cloned():
    class Slices(Job):
        def predict_step(self, batch, batch_idx):
            return torch.ones(64, 1024)[0]

    monitor = LeakMonitor(on_leak="warn", patience=20, max_growth="10MB")
    trainer_for(monitor).predict(Slices(), batches(200))
    assert only(monitor.report).fix_id == "clone_predictions"


@pytest.mark.parametrize(("base", "verdict"), [(Hoarder, "Memory had been growing"), (Job, "one step was too large")])
def test_an_out_of_memory_error_is_explained_and_goes_on_unchanged(base, verdict, caplog):
    raised = []

    class Dies(base):
        def through(self, hidden):
            if self.batches_seen == 40:
                error = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes")
                raised.append(id(error))  # The error itself would be a holder of its frames.
                raise error
            return hidden

    with pytest.raises(RuntimeError) as caught:
        watch(Dies(), patience=100)
    assert raised == [id(caught.value)]
    report = Report.load("gradleak/report.json")
    assert verdict in str(report)
    assert verdict in caplog.text
    assert [finding.culprit for finding in report.findings] == ["pl_module.kept"] * (base is Hoarder)
    assert ("pl_module.kept" in dict(report.cause.facts["holders"])) == (base is Hoarder)


DYING = """
import os, signal, sys, torch
from support import Hoarder, trainer_for
from gradleak import LeakMonitor

class Dies(Hoarder):
    def after(self, loss, hidden):
        super().after(loss, hidden)
        if self.batches_seen == 50 and self.global_rank == self.trainer.world_size - 1:
            os.kill(os.getpid(), signal.SIGKILL) if self.global_rank == 0 else torch.empty(2**60, dtype=torch.uint8)

monitor = LeakMonitor(patience=20)
try:
    trainer_for(monitor, **OPTIONS).fit(Dies())
finally:
    print(monitor.report)
"""


def test_a_spawned_ranks_out_of_memory_error_is_explained(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    result = run_script(DYING.replace("**OPTIONS", "strategy='ddp_fork', devices=2"))
    assert "out of memory after 50 batches" in result.stdout, result.stderr
    assert "pl_module.kept" in "\n".join(Report.load("gradleak/report-rank1.json").out_of_memory)


def test_a_run_that_is_killed_leaves_its_findings_in_an_unfinished_report():
    watch(Job(), 5)
    assert run_script(DYING.replace(", **OPTIONS", "")).returncode == -9
    report = Report.load("gradleak/report.json")
    assert (report.finished, only(report).culprit, "did not finish" in str(report)) == (False, "pl_module.kept", True)


def test_the_checkpoint_is_never_whole_in_memory():
    class Large(Cyclic):
        def prepare(self):
            self.register_buffer("table", torch.ones(2**24, dtype=torch.uint8))

        def on_save_checkpoint(self, checkpoint):
            tracemalloc.start()

    monitor = LeakMonitor(on_leak="stop")
    trainer = trainer_for(monitor, enable_checkpointing=True)
    try:
        trainer.fit(Large())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak < 2**23
    assert torch.load(monitor.report.checkpoint, weights_only=True)["state_dict"]["table"].sum() == 2**24
    assert "save_checkpoint" not in vars(trainer.strategy.checkpoint_io)
