"""A fix rests on what the run showed. Each job applies its own word for word when `fixed`."""

import atexit
import collections
import functools
import io
import itertools
import logging.handlers
import re
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torchmetrics
from support import Job, only, watch
from torch.nn.utils import prune

ADVICE = {}


def advises(fix_id, changes_weights=False):
    def register(job):
        ADVICE[job.__name__] = job, fix_id, changes_weights
        return job

    return register


@advises("clear_after_backward")
class ReadBackInTheSameStep(Job):
    def through(self, hidden):
        self.kept.append(hidden.tanh())
        return self.kept[-1] * 2

    def on_train_batch_end(self, *_):
        if self.fixed:
            self.kept.clear()


@advises("store_item")
class StoredAndUsedThroughItsVariable(Job):
    def through(self, hidden):
        mean = hidden.mean()
        self.kept.append(mean.item() if self.fixed else mean)
        return hidden - mean


@advises("store_item")
class ReadBackOnlyForTheLog(Job):
    def after(self, loss, hidden):
        self.kept.append(loss.item() if self.fixed else loss)
        recent = sum(self.kept[-5:]) / 5
        self.log_dict({"recent": recent, "last": self.kept[-1], "count": float(len(self.kept))})


@advises("truncate_history", changes_weights=True)
class ReadBackByTheNextStep(Job):
    offset = 0.0

    def through(self, hidden):
        self.offset = self.offset + self.head.bias
        return hidden + self.offset

    def on_train_batch_end(self, *_):
        if self.fixed:
            self.offset = self.offset.detach()


def with_taps(x, taps=[]):  # noqa: B006
    taps.append(x.tanh())
    return taps[-1]


@advises("no_mutable_default")
class DefaultArgument(Job):
    def through(self, hidden):
        return with_taps(hidden, []) if self.fixed else with_taps(hidden)


class Journal:
    def __init__(self):
        self.total = 0.0

    def note(self, loss):
        self.total = self.total + (loss.detach() if self.is_fixed else loss)
        return loss


@advises("detach_update")
class HelperThatReturnsItsArgument(Job):
    def prepare(self):
        self.journal = Journal()
        self.journal.is_fixed = self.fixed

    def training_step(self, batch, batch_idx):
        return self.journal.note(self.loss_of(batch))


class Meter:
    total = 0.0

    def update(self, output, is_fixed):
        self.total += output.loss.detach() if is_fixed else output.loss


@advises("detach_update")
class HelperThatIsGivenARecord(Job):
    def prepare(self):
        self.meter = Meter()

    def after(self, loss, hidden):
        self.meter.update(SimpleNamespace(loss=loss), self.fixed)


@advises("detach_argument")
class LogRecords(Job):
    def prepare(self):
        self.logbook = logging.Logger("job")
        self.logbook.addHandler(logging.handlers.MemoryHandler(10**6))

    def after(self, loss, hidden):
        self.logbook.info("loss %f", loss.item() if self.fixed else loss)


@advises("wait_for_executor")
class ExecutorBacklog(Job):
    last = None

    def on_train_start(self):
        self.gate, self.pool = threading.Event(), ThreadPoolExecutor(1)

    def after(self, loss, hidden):
        if not (self.fixed and self.last and not self.last.done()):
            self.last = self.pool.submit(lambda _: self.gate.wait(), hidden.detach())

    def teardown(self, stage):
        self.gate.set()


class Workspace:
    def __init__(self, fixed):
        self.scratch = torch.ones(2**16)
        weakref.finalize(self, int if fixed else self.release)

    def release(self):
        self.scratch = None


@advises("plain_finalizer")
class Finalizers(Job):
    def after(self, loss, hidden):
        Workspace(self.fixed)


@advises("end_thread")
class LiveThreads(Job):
    def on_train_start(self):
        self.gate = threading.Event()

    def after(self, loss, hidden):
        wait = int if self.fixed else self.gate.wait
        thread = threading.Thread(target=lambda _: wait(), args=(torch.ones(2**16),), daemon=True)
        thread.start()
        if self.fixed:
            thread.join()

    def teardown(self, stage):
        self.gate.set()


@advises("remove_pruning")
class Pruning(Job):
    def on_train_batch_start(self, *_):
        if self.fixed and self.global_step:
            prune.remove(self.encoder, "weight")
        prune.custom_from_mask(self.encoder, "weight", torch.ones(512, 16))


@advises("truncate_stream")
class TextStream(Job):
    def prepare(self):
        self.stream = io.StringIO()

    def after(self, loss, hidden):
        print("x" * 5000, file=self.stream)
        if self.fixed:
            self.stream.seek(0)
            self.stream.truncate()


class Augment:
    def __init__(self):
        self.buffer = torch.ones(2**15)

    def release(self):
        self.buffer = None

    @functools.lru_cache(4096)  # noqa: B019
    def mask(self):
        return 1


@advises("remove_cache")
class CachedMethodWithAMaxsize(Job):
    def after(self, loss, hidden):
        Augment.mask.__wrapped__(Augment()) if self.fixed else Augment().mask()


@advises("add_handler_once")
class LogHandlers(Job):
    def after(self, loss, hidden):
        if not (self.fixed and self.batches_seen):
            logging.getLogger("experiment").addHandler(logging.StreamHandler(io.BytesIO(bytes(9000))))


@advises("unregister_callback")
class ExitHandlers(Job):
    def after(self, loss, hidden):
        atexit.register(release := Augment().release)
        if self.fixed:
            atexit.unregister(release)


@advises("copy_view")
class ArrayViews(Job):
    def after(self, loss, hidden):
        column = hidden.detach().numpy()[:2, 0]
        self.kept.append(column.copy() if self.fixed else column)


@advises("copy_view")
class ArraysOfTensorViews(Job):
    def after(self, loss, hidden):
        row = hidden.detach()[0, :2].numpy()
        self.kept.append(row.copy() if self.fixed else row)


@advises("plain_keys")
class KeyedByATensor(Job):
    def prepare(self):
        self.tables = {}

    def after(self, loss, hidden):
        length = torch.tensor(len(hidden))
        self.tables.setdefault((length.item() if self.fixed else length,), torch.ones(5000))


@advises("reset_metric")
class Collection(Job):
    def prepare(self):
        self.scores = torchmetrics.MetricCollection([torchmetrics.CosineSimilarity(reduction="mean")])

    def after(self, loss, hidden):
        self.scores.update(hidden.detach()[:2], hidden.detach()[2:4])
        if self.fixed:
            self.log_dict(self.scores, on_step=False, on_epoch=True)


@advises("call_library_once")
class ParameterGroups(Job):
    def after(self, loss, hidden):
        if not (self.fixed and self.batches_seen):
            self.trainer.optimizers[0].add_param_group({"params": [torch.ones(2**14, requires_grad=True)]})


@advises("bound_cache")
class UnboundedCache(Job):
    def prepare(self):
        self.table = functools.lru_cache(8 if self.fixed else None)(lambda key: bytes(20_000))

    def after(self, loss, hidden):
        self.table(self.batches_seen)


@pytest.mark.parametrize("name", ADVICE)
def test_the_fix_ends_the_leak_and_keeps_the_weights_unless_it_warns(name):
    job, fix_id, changes_weights = ADVICE[name]
    leaky, fixed = job(), job(fixed=True)
    finding = only(watch(leaky, 55))
    assert finding.fix_id == fix_id, str(finding)
    assert not watch(fixed, 55).findings
    assert torch.equal(leaky.head.bias, fixed.head.bias) != changes_weights


@pytest.mark.parametrize(
    ("record", "inside"),
    [
        (lambda loss: {"step": 1, "loss": loss, "seen": loss.detach()}, "inside the dict: ['loss']."),
        (lambda loss: SimpleNamespace(parts=[loss, loss * 2]), "inside the SimpleNamespace: .parts[0], .parts[1]."),
        (lambda loss: loss, ""),
    ],
)
def test_a_record_has_the_fields_to_detach_named(record, inside):
    class Records(Job):
        def after(self, loss, hidden):
            self.kept.append(record(loss))

    assert re.findall(r"inside the .*\.|\Z", "\n".join(only(watch(Records(), 30)).notes))[0] == inside


LIBRARY = """
class Scorer:
    def __init__(self):
        self._scores = []

    def __call__(self, value):
        self._scores.append(value.detach().clone())

    def {method}(self):
        self._scores = []
"""


@pytest.mark.parametrize(("method", "fix"), [("reset", "pl_module.scorer.reset()"), ("_forget", "scorers 1.2")])
def test_a_librarys_holder_gets_its_own_way_out_or_its_version(method, fix, monkeypatch):
    site = Path("site-packages").resolve()
    (info := site / "scorers-1.2.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: scorers\nVersion: 1.2\n")
    (info / "RECORD").write_text("scoring.py,,\n")
    (site / "scoring.py").write_text(LIBRARY.format(method=method))
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, "scoring", raising=False)

    class Scores(Job):
        def prepare(self):
            self.scorer = __import__("scoring").Scorer()

        def after(self, loss, hidden):
            self.scorer(hidden)
            if self.fixed:
                self.scorer.reset()

    finding = only(watch(Scores(), 30))
    assert (fix in finding.fix, finding.callers[0].endswith("self.scorer(hidden)")) == (True, True)
    assert "scorers 1.2" in " ".join(finding.notes)
    assert method != "reset" or not watch(Scores(fixed=True), 30).findings


@pytest.mark.parametrize(
    "bounded", [functools.lru_cache(10**9)(lambda key: bytes(20_000)), collections.deque(maxlen=10**9)]
)
def test_a_bound_that_will_not_fit_is_to_be_lowered(bounded):
    class Fills(Job):
        def prepare(self):
            self.bounded = bounded

        def after(self, loss, hidden):
            bounded(self.batches_seen) if callable(bounded) else bounded.append(bytes(20_000))

    assert only(watch(Fills(), 30)).fix_id == "lower_bound"


def test_a_table_is_one_holder_of_what_it_really_holds():
    pandas = pytest.importorskip("pandas")

    class Tabulates(Job):
        table = None

        def after(self, loss, hidden):
            self.table = pandas.concat([self.table, pandas.DataFrame(hidden.detach().numpy()[:8])])

    finding = only(watch(Tabulates(), 30))
    assert finding.chain == ("pl_module.table", "a growing DataFrame")
    assert finding.bytes_per_step == pytest.approx(8 * 512 * 4, rel=0.1)


def test_two_leaks_through_one_helper_each_get_their_own_line():
    class Other(Journal):
        pass

    class Both(Job):
        def prepare(self):
            self.first, self.second = Journal(), Other()
            self.first.is_fixed = self.second.is_fixed = False

        def after(self, loss, hidden):
            self.first.note(loss)
            self.second.note(hidden.sum())

    callers = {one.culprit: one.callers[0].partition("    ")[2] for one in watch(Both(), 30).findings}
    assert callers == {
        "pl_module.first.total": "self.first.note(loss)",
        "pl_module.second.total": "self.second.note(hidden.sum())",
    }


class Extends(Job):
    def after(self, loss, hidden):
        self.kept += [loss]


class Rebuilds(Job):
    def after(self, loss, hidden):
        self.kept = [*self.kept, loss]


class Chains(Job):
    def after(self, loss, hidden):
        self.kept = list(itertools.chain(self.kept, [loss]))


@pytest.mark.parametrize(
    ("job", "mended"),
    [(Extends, "self.kept += [loss.item()]"), (Rebuilds, "self.kept = [*self.kept, loss.item()]"), (Chains, None)],
)
def test_a_line_that_builds_a_list_is_mended_at_the_new_item_or_not_at_all(job, mended):
    finding = only(watch(job(), 30))
    assert (finding.fix_id, finding.fixed_source) == ("store_item", mended)
