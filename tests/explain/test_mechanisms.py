import collections
import ctypes
import functools
import gc
import io
import logging
import re
import sys
import time
from types import ModuleType, SimpleNamespace

import pytest
import torch
from mechanisms import (
    MECHANISMS,
    ArrayOverATensor,
    HookOnEveryStep,
    LossList,
    PinnedStorage,
    RunningTotal,
    TensorHook,
    ValidationOutputs,
)
from played import Machine
from support import (
    HIDDEN_BYTES,
    Cyclic,
    Hoarder,
    Job,
    Validated,
    line_of,
    needs_saved_tensors,
    only,
    run_script,
    watch,
)
from torch.utils.data import DataLoader, IterableDataset
from torchmetrics import AUROC, Metric

from gradleak import Report, session, torch_private
from gradleak.clock import Clock
from gradleak.detect.trends import Trends
from gradleak.engine import backward_search
from gradleak.heap import referrers
from gradleak.heap.sizes import BYTES_PER_TENSOR

NEED_SAVED_TENSORS = {"PackHook", "WriteOverSavedView"}
# Cycles through C++. All others wait for the budget.
CONFIRMED = {"TensorHook", "NodeHook", "CreateGraph", *NEED_SAVED_TENSORS}
needs_glibc = pytest.mark.skipif(sys.platform != "linux", reason="reads glibc's heap")


@pytest.fixture(params=MECHANISMS)
def mechanism(request):
    if request.param in NEED_SAVED_TENSORS and not torch_private.shows_saved_tensors():
        pytest.skip("this torch cannot show saved tensors")
    if request.param == "SetupContextResult" and not torch_private.setup_context_leaks_its_result():
        pytest.skip("this torch frees what setup_context returns")
    return MECHANISMS[request.param]


def test_names_the_cause_its_line_and_its_fix(mechanism):
    job, kind, culprit, line, fix_id = mechanism
    finding = only(watch(job(), 110, patience=40))
    assert finding.kind == kind
    assert re.fullmatch(".*".join(map(re.escape, culprit.split("*"))), finding.culprit)
    assert any(line in shown for shown in (line_of(finding), *finding.callers))
    assert finding.fix_id == fix_id
    assert finding.confirmed == (job.__name__ in CONFIRMED)
    assert finding.bytes_per_step > 0
    assert finding.steps_to_oom > 0


def test_the_fix_ends_the_growth(mechanism):
    assert not watch(mechanism[0](fixed=True), 110, patience=40, on_leak="raise").findings


@pytest.mark.parametrize("job", [Hoarder, PinnedStorage, ArrayOverATensor])
def test_counts_the_storage_that_is_pinned(job):
    assert only(watch(job(), 60)).bytes_per_step == pytest.approx(HIDDEN_BYTES, rel=0.03)


@pytest.mark.parametrize(("job", "nodes"), [(LossList, 6), (RunningTotal, 7)])
def test_counts_the_nodes_of_one_step(job, nodes):
    assert only(watch(job(), 60)).nodes_per_step == nodes


def test_counts_what_a_retained_ctx_still_holds():
    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.gate = x.sigmoid()
            return x * ctx.gate

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.gate

    class Both(RunningTotal):
        def through(self, hidden):
            return Swish.apply(hidden)

    finding = only(watch(Both(), 60))
    assert finding.culprit == "pl_module.total"
    assert finding.bytes_per_step == pytest.approx(HIDDEN_BYTES, rel=0.1)
    assert "most of it in Swish.ctx.gate" in str(finding)


def test_names_the_phase():
    assert only(watch(ValidationOutputs(), 60)).phase == "validation"

    class InTraining(Hoarder, ValidationOutputs):
        def validation_step(self, batch, batch_idx):
            pass

    assert only(watch(InTraining(), 60)).phase == "training"


@pytest.mark.parametrize(
    ("other", "culprit"), [(RunningTotal, "pl_module.total"), (TensorHook, "hook damp"), (Cyclic, "Gate.ctx.gate")]
)
def test_two_causes_give_two_findings(other, culprit):
    class Both(other):
        def after(self, loss, hidden):
            super().after(loss, hidden)
            self.kept.append(torch.ones(32, 512))

    assert {finding.culprit for finding in watch(Both(), 100).findings} == {culprit, "pl_module.kept"}


def test_hooks_that_pile_up_are_found_though_no_measure_shows_them(monkeypatch):
    monkeypatch.setattr(Trends, "was_flat", lambda *_: True)
    assert only(watch(HookOnEveryStep(), 60)).culprit == "pl_module.head._forward_pre_hooks"


@pytest.mark.parametrize("job", [LossList, TensorHook, Hoarder])
def test_a_leak_that_begins_after_fifty_times_patience(job):
    class Late(job):
        epoch_length = 20

        def loss_of(self, batch):
            self.batches_seen += 1
            return super().loss_of(batch) if self.global_step >= 1000 else self.head.bias.sum()

    assert 1020 <= only(watch(Late(), 1080)).step <= 1080


@needs_glibc
def test_native_memory_gets_an_honest_negative():
    script = """
import ctypes
from support import Job, watch
libc = ctypes.CDLL(None)
watch(type("Native", (Job,), {"after": lambda *_: libc.malloc(50_000)})(), 200)
"""
    assert run_script(script).returncode == 0
    finding = only(Report.load("gradleak/report.json"))
    assert (finding.kind, finding.culprit, finding.confirmed) == ("host_growth", "native memory", False)
    assert finding.bytes_per_step == pytest.approx(50_000, rel=0.1)
    assert re.search(r"a step: the C heap\..*Not growing: Python objects", " ".join(finding.notes))


def test_attributes_that_are_numbered_without_end():
    class Numbers(Job):
        def after(self, loss, hidden):
            setattr(self, f"hidden_{self.batches_seen}", hidden.detach())

    finding = only(watch(Numbers(), 60))
    assert finding.culprit == "pl_module.hidden_*"
    assert line_of(finding).startswith("setattr(")
    assert not watch(Numbers(), 60, ignore=finding.culprit).findings


def test_a_chain_behind_a_sliding_window_is_found():
    class Window(Job):
        def after(self, loss, hidden):
            self.kept = [*self.kept[-30:], loss + sum(self.kept[-1:])]

    finding = only(watch(Window(), 400))
    assert (finding.kind, finding.culprit) == ("retained_graph", "pl_module.kept")


@pytest.mark.parametrize(("job", "culprit"), [(TensorHook, "hook damp"), (LossList, "pl_module.kept")])
def test_a_holder_of_only_the_last_step_neither_hides_the_leak_nor_takes_the_blame(job, culprit):
    class KeepsTheLast(job):
        def after(self, loss, hidden):
            super().after(loss, hidden)
            self.latest = hidden

    assert only(watch(KeepsTheLast(), 60)).culprit == culprit


def test_the_state_of_a_metric_is_named():
    class Spread(Metric):
        def __init__(self):
            super().__init__()
            self.add_state("embeddings", default=[])

        def update(self, embedding):
            self.embeddings.append(embedding.detach())

        def compute(self):
            return len(self.embeddings)

    class Measures(Job):
        def prepare(self):
            self.spread = Spread()

        def after(self, loss, hidden):
            self.spread.update(hidden)

    assert only(watch(Measures(), 60)).chain[:2] == ("pl_module.spread", "embeddings")


def test_a_metric_whose_states_hold_graphs_and_plain_tensors_is_one_finding():
    class Scores(Job):
        def prepare(self):
            self.area = AUROC("binary")

        def after(self, loss, hidden):
            self.area.update(hidden[0].sigmoid(), (hidden[1] > 0).long())

    finding = only(watch(Scores(), 60))
    assert (finding.culprit, finding.kind, "reset()" in finding.fix) == ("pl_module.area", "retained_graph", True)


def test_graphs_that_have_just_been_released_are_not_put_down_to_cpp(caplog):
    class ClearedByRareValidation(LossList, Validated):
        epoch_length = 100

        def on_validation_epoch_end(self):
            self.kept.clear()

    assert not watch(ClearedByRareValidation(), 900, {"check_val_every_n_epoch": 3}, patience=100).findings
    assert "pl_module.kept" in caplog.text
    assert "no holder was found" not in caplog.text


@pytest.mark.parametrize("pattern", ["kept", "self.kept"])
def test_a_pattern_that_nearly_matches_is_pointed_out(pattern):
    assert f"ignore={pattern!r} does not match it" in only(watch(Hoarder(), 60, ignore=["other", pattern])).notes[-1]


def test_a_leak_that_slows_down_is_still_named():
    class Slowing(Job):
        def after(self, loss, hidden):
            self.kept.append(hidden.detach()[: 32 if self.batches_seen < 30 else 2].clone())

    finding = only(watch(Slowing(), 250))
    assert finding.culprit == "pl_module.kept"
    assert finding.bytes_per_step == pytest.approx(HIDDEN_BYTES / 16 + BYTES_PER_TENSOR, rel=0.05)


class InLibrary(Job):
    def after(self, loss, hidden):
        torch.nn.functional.stash.append(hidden.detach())


def test_a_container_inside_a_library_is_named(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "stash", [], raising=False)
    assert only(watch(InLibrary(), 100)).culprit == "torch.nn.functional.stash"


class DeepInLibrary(Job):
    def after(self, loss, hidden):
        sys.modules["torch.plugin"].stash["a"]["b"].kept.append(hidden)


class Drawer:
    def __init__(self):
        self.kept = []


def on_a_large_heap(monkeypatch, passes_in_a_look):
    """Makes each level of a backward search take a share of the time that a whole look has."""
    library = ModuleType("torch.plugin")  # Those that were imported are frozen, and out of a search's sight.
    library.stash = {"a": {"b": Drawer()}}
    monkeypatch.setitem(sys.modules, "torch.plugin", library)
    now, expand = [0.0], referrers.Search.expand

    def slowly(search):
        now[0] += backward_search._WHOLE_SECONDS / (passes_in_a_look + 0.5)
        expand(search)

    monkeypatch.setattr(referrers.Search, "expand", slowly)
    for module in (referrers, backward_search):
        monkeypatch.setattr(module, "time", SimpleNamespace(thread_time=lambda: now[0]))
    monkeypatch.setattr(backward_search, "_SHARED_SECONDS", 0.0)


@pytest.mark.parametrize(("passes", "culprit"), [(10, "torch.plugin.stash['a']['b'].kept"), (3, "<Drawer>.kept")])
def test_a_search_that_runs_out_of_time_goes_on_in_the_next_look(passes, culprit, monkeypatch):
    on_a_large_heap(monkeypatch, passes)
    assert only(watch(DeepInLibrary(), 150)).culprit == culprit


def test_a_search_that_never_ends_does_not_blame_cpp(monkeypatch):
    on_a_large_heap(monkeypatch, passes_in_a_look=1)
    assert only(watch(DeepInLibrary(), 150)).culprit == "host memory with no holder"


class ObjectsInLibrary(Job):
    def after(self, loss, hidden):
        torch.nn.functional.stash.append([[] for _ in range(1_000)])


@pytest.mark.parametrize("job", [InLibrary, ObjectsInLibrary, TensorHook])
def test_a_release_in_the_middle_of_a_search_does_not_hide_the_leak(job, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "stash", [], raising=False)

    class Releases(job):
        def prepare(self):
            self.ballast = [[torch.ones(10_000), *([] for _ in range(50))] for _ in range(5_000)]

        def on_train_batch_start(self, batch, batch_idx):
            if self.batches_seen == 17:
                self.ballast.clear()

    assert only(watch(Releases(), 60)).step <= 45


@pytest.mark.parametrize(
    ("job", "culprit"), [(TensorHook, "hook damp"), (ObjectsInLibrary, "torch.nn.functional.stash")]
)
def test_healthy_holders_that_fill_and_clear_do_not_hide_the_cause(job, culprit, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "stash", [], raising=False)

    class Busy(job):
        epoch_length = 50

        def prepare(self):
            self.replay = collections.deque(maxlen=60)

        def after(self, loss, hidden):
            super().after(loss, hidden)
            self.latest = hidden
            self.kept.append(loss)
            self.replay.append(torch.ones(20_000))

        def on_train_epoch_end(self):
            self.kept.clear()

    assert only(watch(Busy(), 400, patience=100)).culprit == culprit


class WithAWindow:
    def prepare(self):
        super().prepare()
        self.recent = collections.deque(maxlen=30)

    def loss_of(self, batch):
        self.recent.append(super().loss_of(batch))
        return self.recent[-1]


@pytest.mark.parametrize("name", ["TensorHook", "CreateGraph", "AutocastCache"])
def test_a_window_of_losses_does_not_hide_a_cycle_through_cpp(name):
    job, _, culprit, *_ = MECHANISMS[name]
    assert only(watch(type(name, (WithAWindow, job), {})(), 300, patience=100)).culprit == culprit


def test_a_cycle_through_cpp_in_frequent_validation():
    class Saliency(Validated):
        def validation_step(self, batch, batch_idx):
            with torch.enable_grad():
                probe = batch.clone().requires_grad_()
                (probe @ torch.ones(16, 512)).tanh().sum().backward(create_graph=True)

    report = watch(Saliency(), 150, {"inference_mode": False, "val_check_interval": 5}, patience=100)
    assert only(report).culprit == "backward(create_graph=True)"


def test_being_pre_empted_does_not_count_as_cost():
    clock = Clock()
    wall, cpu = clock.now(), clock.cpu()
    time.sleep(0.2)
    assert clock.cpu() - cpu < 0.1 < clock.now() - wall


def test_a_hook_in_a_partial_is_named_by_its_function():
    def mask(output, grad):
        return grad * (output < 1)

    class Partial(Job):
        def after(self, loss, hidden):
            hidden.register_hook(functools.partial(mask, hidden))

    assert only(watch(Partial(), 60)).culprit == "hook mask"


def test_the_line_that_fills_a_generators_variable_is_found():
    class Remembers(IterableDataset):
        def __iter__(self):
            served = []
            while True:
                served.append(torch.ones(32, 16))
                yield served[-1]

    class Streams(Job):
        def train_dataloader(self):
            return DataLoader(Remembers(), batch_size=None)

    assert line_of(only(watch(Streams(), 100))).startswith("served.append(")


@needs_saved_tensors
def test_the_line_of_a_write_is_found_through_a_variable():
    script = """
from support import Job, watch
class Writes(Job):
    def after(self, loss, hidden):
        canvas = hidden * 2
        gated = canvas[:, :256].sin()
        canvas[:, 256:] = gated
watch(Writes(), 60)
"""
    assert run_script(script).returncode == 0
    assert only(Report.load("gradleak/report.json")).source == "canvas[:, 256:] = gated"


def test_garbage_that_is_never_collected_is_named():
    class Garbage(Job):
        def after(self, loss, hidden):
            record = {"hidden": hidden.detach()}
            record["self"] = record

    gc.disable()
    try:
        finding = only(watch(Garbage(), 100))
        assert not gc.isenabled()
    finally:
        gc.enable()
    assert (finding.culprit, finding.confirmed) == ("a Python reference cycle", False)


def tally(value):
    if not hasattr(tally, "values"):
        tally.values = []
    tally.values.append(value)


def test_a_function_that_gets_its_first_attribute_late_is_named():
    class Tallies(Job):
        def after(self, loss, hidden):
            if self.batches_seen >= 12:
                tally(hidden.detach())

    assert only(watch(Tallies(), 70)).culprit == "test_mechanisms.tally.values"


@pytest.mark.parametrize("adds_handlers", [False, True])
def test_a_logger_that_keeps_its_text_or_gains_handlers_is_named(adds_handlers):
    class Logs(Job):
        def after(self, loss, hidden):
            logger = logging.getLogger("job")
            logger.propagate = False
            if adds_handlers:
                logger.addHandler(logging.StreamHandler())
                logger.handlers[-1].set_name("x" * 5_000 + str(self.batches_seen))
            elif not logger.handlers:
                logger.addHandler(logging.StreamHandler(io.StringIO()))
            else:
                logger.error("x" * 5_000)

    assert only(watch(Logs(), 60)).culprit.startswith("logging.getLogger('job').handlers")


@pytest.mark.parametrize("name", ["EverySeventhStep", "AverageOfTheWeights"])
def test_a_graph_that_no_walk_marks_is_found_while_memory_seems_flat(name, monkeypatch):
    monkeypatch.setattr(session, "Sensors", Machine().sensors)
    job, _, culprit, _, _ = MECHANISMS[name]
    assert only(watch(job(), 110, patience=40)).culprit == culprit


def test_the_steps_own_tensors_do_not_lead_the_search_away_from_those_that_an_extension_holds():
    class HandsOver(Job):
        def after(self, loss, hidden):
            capsule = torch.utils.dlpack.to_dlpack(torch.ones(256, 256))
            ctypes.pythonapi.PyCapsule_SetDestructor(ctypes.py_object(capsule), None)

    finding = only(watch(HandsOver(), 80))
    assert (finding.culprit, "to_dlpack" in line_of(finding)) == ("tensors held by C++", True)
