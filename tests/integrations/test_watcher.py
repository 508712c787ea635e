import signal
import weakref
from pathlib import Path

import lightning as L
import pytest
import torch
from support import Gate, line_of, only, series
from test_bounded_holders import Average
from test_function_cycles import Releasing
from torch.utils.tensorboard import SummaryWriter

from gradleak import LeakError, LeakWarning, Report, Watcher


def train(watcher, steps, through=torch.tanh, keep=lambda loss: None):
    layer = torch.nn.Linear(16, 16)
    for _ in range(steps):
        loss = through(layer(torch.ones(8, 16))).sum()
        loss.backward()
        keep(loss)
        watcher.step(loss)


def test_raises_with_charts_and_a_report():
    with SummaryWriter("logs") as writer, pytest.raises(LeakError, match="ctx.gate"):  # noqa: SIM117
        with Watcher(on_leak="raise", writer=writer, dirpath="out") as watcher:
            train(watcher, 20, Gate.apply)
    assert series("logs", "live_functions/Gate") == {0: 1, 1: 2, 2: 3}
    assert Report.load("out/report.json").halted


def test_a_healthy_loop_finds_nothing_and_writes_nothing():
    with Watcher(on_leak="raise", patience=20) as watcher:
        train(watcher, 300)
    assert (watcher.report.findings, watcher.report.steps, list(Path().iterdir())) == ([], 300, [])


def test_roots_give_their_names():
    history = []
    with Watcher(patience=10, roots={"log": {"losses": history}}) as watcher:
        train(watcher, 120, keep=history.append)
    assert only(watcher.report).culprit == "log['losses']"


# Empty, as tests in other modules count the bytes of every global tensor.
WEIGHT = torch.ones(0, requires_grad=True)


def fresh_list(watcher):
    for _ in range(2):
        losses = []
        for _ in range(150):
            losses.append(WEIGHT.sum())
            watcher.step(losses[-1])


def one_pass(watcher):
    running = 0.0
    for _ in range(150):
        running += WEIGHT.sum()
        watcher.step()


def fresh_call(watcher):
    for _ in range(2):
        one_pass(watcher)


def one_metered_pass(watcher):
    average = Average()
    for _ in range(150):
        average.update(WEIGHT.sum())
        watcher.step()


def fresh_meter(watcher):
    for _ in range(2):
        one_metered_pass(watcher)


def reset_meter(watcher):
    gauge = Average()
    for _ in range(2):
        for _ in range(150):
            gauge.update(WEIGHT.sum())
            watcher.step()
        gauge.reset()


@pytest.mark.parametrize("loop", [fresh_list, fresh_call, fresh_meter, reset_meter])
def test_losses_that_an_outer_loop_clears_are_never_confirmed(loop):
    with Watcher(on_leak="raise", patience=10) as watcher:
        loop(watcher)
    # No backward uses these graphs, so they are named even though they are freed.
    assert (only(watcher.report).fix_id, only(watcher.report).confirmed) == ("no_grad", False)


def test_losses_that_no_outer_loop_clears_are_named():
    with Watcher(patience=10) as watcher:
        everything = []
        for _ in range(150):
            everything.append(WEIGHT.sum())
            watcher.step()
    assert (only(watcher.report).culprit, only(watcher.report).confirmed) == ("everything", False)


def test_the_line_of_a_local_is_in_the_function_that_is_running():
    def never_called(owner):
        rows = []
        owner.rows.append(WEIGHT.sum())
        rows.append(WEIGHT.mean())

    rows = []
    with Watcher(patience=10) as watcher:
        for _ in range(40):
            rows.append(torch.ones(1000))
            watcher.step()
    assert line_of(only(watcher.report)) == "rows.append(torch.ones(1000))"


def test_the_collector_is_judged_without_the_graph_that_is_still_in_use():
    with pytest.warns(LeakWarning, match=r"gc.collect\(\) frees this cycle"), Watcher() as watcher:
        train(watcher, 6, Gate.apply)


def test_a_local_variable_is_named_and_not_kept_alive():
    weight, outputs = torch.ones(1000, requires_grad=True), []
    with Watcher(patience=10) as watcher:
        for _ in range(40):
            passing = weight * 2
            outputs.append(passing.detach())
            watcher.step()
            alive = weakref.ref(passing)
            del passing
            assert alive() is None
    assert only(watcher.report).culprit == "outputs"
    assert line_of(only(watcher.report)) == "outputs.append(passing.detach())"


def test_a_backward_that_only_a_local_is_waiting_for_is_no_leak():
    weight, pending = torch.ones(4, requires_grad=True), []
    with Watcher(on_leak="raise") as watcher:
        for step in range(40):
            pending.append(Releasing.apply(weight))
            if step % 20 == 19:
                sum(pending).sum().backward()
                pending.clear()
            watcher.step()
    assert not watcher.report.findings


def test_serves_fabric():
    fabric = L.Fabric(accelerator="cpu")
    layer = torch.nn.Linear(4, 4)
    layer, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), lr=0.1))
    with pytest.warns(LeakWarning), Watcher() as watcher:
        for _ in range(6):
            loss = Gate.apply(layer(torch.ones(4))).sum()
            fabric.backward(loss)
            optimizer.step()
            watcher.step(loss)
    assert only(watcher.report).culprit == "Gate.ctx.gate"


def test_a_holder_behind_fabrics_wrapper_has_its_public_name():
    model = L.Fabric(accelerator="cpu").setup(torch.nn.Linear(4, 4))
    model.module.kept = []
    with Watcher(patience=10) as watcher:
        for _ in range(40):
            model.kept.append(torch.ones(10_000))
            watcher.step()
    finding = only(watcher.report)
    assert (finding.culprit, finding.is_line_certain) == ("model.module.kept", True)


def test_explains_running_out_of_memory():
    watcher = Watcher()

    def run():
        with watcher:
            train(watcher, 20)
            raise MemoryError

    with pytest.raises(MemoryError):
        run()
    assert "one step was too large" in str(watcher.report)


def test_a_signal_handler_that_raises_while_the_last_report_is_made_does_not_lose_it():
    pending = [signal.SIGTERM]

    class Failure(Exception):
        def __str__(self):
            if pending:
                signal.raise_signal(pending.pop())
            return "no data"

    def time_out(number, frame):
        raise TimeoutError

    def run():
        with Watcher(dirpath="out") as watcher:
            train(watcher, 20)
            raise Failure

    earlier = signal.signal(signal.SIGTERM, time_out)
    try:
        with pytest.raises(TimeoutError):
            run()
    finally:
        signal.signal(signal.SIGTERM, earlier)
    report = Report.load("out/report.json")
    assert (report.finished, report.steps, report.error) == (True, 20, "Failure: no data")


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="inside `with"):
        Watcher().step()
    with Watcher() as watcher, pytest.raises(ValueError, match="loss=0.5"):
        watcher.step(0.5)
