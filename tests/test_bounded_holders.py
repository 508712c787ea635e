"""Holders of graphs that outlive an epoch and are bounded all the same, and their unbounded look-alikes."""

import heapq

import pytest
import torch
from support import Job, only, watch

LIMIT = 90


class Meter:
    def __init__(self):
        self.start_again()

    def start_again(self):
        self.values = []

    def add(self, value):
        self.values.append(value)


class WhileShort(Job):
    def after(self, loss, hidden):
        if len(self.kept) < LIMIT:
            self.kept.append(loss)


class ReturnsWhenFull(Job):
    def after(self, loss, hidden):
        if len(self.kept) == LIMIT:
            return
        self.kept.append(loss)


class FirstSteps(Job):
    def after(self, loss, hidden):
        if self.training and self.global_step < LIMIT:
            self.kept.append(loss)


class FirstEpochs(Job):
    def after(self, loss, hidden):
        if self.current_epoch >= 4:
            self.log("late_loss", loss)
        else:
            self.kept.append(loss)


class Hardest(Job):
    def after(self, loss, hidden):
        heapq.heappush(self.kept, (loss.item(), self.global_step, loss))
        if self.kept[LIMIT:]:
            heapq.heappop(self.kept)


class ResetByAHelper(Job):
    def prepare(self):
        self.total = 0.0

    def after(self, loss, hidden):
        self.total = self.total + loss
        if self.global_step % LIMIT == LIMIT - 1:
            self.prepare()


class Tracker:
    def __init__(self):
        self.rows = []


class OwnerIsReplaced(Job):
    def prepare(self):
        self.tracker = Tracker()

    def after(self, loss, hidden):
        self.tracker.rows.append(loss)
        if self.global_step % LIMIT == LIMIT - 1:
            self.tracker = Tracker()


class OwnerIsReset(Job):
    def prepare(self):
        self.meter = Meter()

    def after(self, loss, hidden):
        self.meter.add(loss)
        if self.global_step % LIMIT == LIMIT - 1:
            self.meter.start_again()


class UntilSwitchedOff(Job):
    collecting = True

    def after(self, loss, hidden):
        if self.collecting:
            self.kept.append(loss)
        self.collecting = self.global_step < LIMIT


class GuardedByItsCaller(Job):
    def note(self, loss):
        self.kept.append(loss)

    def after(self, loss, hidden):
        if self.global_step >= LIMIT:
            return
        self.note(loss)


class ClearedThroughAnAlias(Job):
    def prepare(self):
        self.by_name = {"loss": []}

    def after(self, loss, hidden):
        self.by_name["loss"].append(loss)
        is_due = self.global_step % LIMIT == LIMIT - 1
        for rows in self.by_name.values():
            if is_due:
                rows.clear()


class DropsTheOld(Job):
    def after(self, loss, hidden):
        self.kept.append((self.global_step, loss))
        self.kept = [pair for pair in self.kept if pair[0] > self.global_step - LIMIT]


class DetachesNowAndThen(Job):
    total = torch.zeros(())

    def after(self, loss, hidden):
        total = self.total + loss
        self.total = total if (self.global_step + 1) % LIMIT else total.detach()


class Summarises(Job):
    def after(self, loss, hidden):
        self.kept.append(loss)
        if self.global_step in (LIMIT, 2 * LIMIT, 3 * LIMIT):
            self.kept = [sum(self.kept).item()]


class FirstOfEachKey(Job):
    def prepare(self):
        self.first = {}

    def after(self, loss, hidden):
        self.first.setdefault(self.global_step % LIMIT, loss)


def shorten(window):
    del window[:-LIMIT]


class TrimmedByAFunction(Job):
    def prepare(self):
        self.window = []

    def after(self, loss, hidden):
        self.window.append(loss)
        shorten(self.window)


BOUNDED = [job for job in list(globals().values()) if isinstance(job, type) and Job in job.__bases__]


class StartsOnFirstUse(Job):
    total = None

    def after(self, loss, hidden):
        if self.total is None:
            self.total = 0.0
        self.total = self.total + loss


class ClearedOnlyByASetting(Job):
    forgets = False

    def after(self, loss, hidden):
        self.kept.append(loss)
        if self.forgets:
            self.kept.clear()


class ListsMadeOnDemand(Job):
    def __init__(self):
        super().__init__()
        self.by_name = {}

    def after(self, loss, hidden, key="loss"):
        if key not in self.by_name:
            self.by_name[key] = []
        self.by_name[key].append(loss)


class AfterWarmUp(Job):
    warmup_steps = 2

    def after(self, loss, hidden):
        if self.global_step > self.warmup_steps:
            self.kept.append(loss)


class WhenTheLossIsLow(Job):
    def after(self, loss, hidden):
        if loss < 100:
            self.kept.append(loss)


class ReadsWhenNotEmpty(Job):
    def after(self, loss, hidden):
        if len(self.kept) > 0:
            self.log("change", loss - self.kept[-1])
        self.kept.append(loss)


@pytest.mark.parametrize("job", BOUNDED)
def test_a_bounded_holder_is_not_halted(job):
    assert not watch(job(), 300, on_leak="raise").findings


@pytest.mark.parametrize(
    "job",
    [StartsOnFirstUse, ClearedOnlyByASetting, ListsMadeOnDemand, AfterWarmUp, WhenTheLossIsLow, ReadsWhenNotEmpty],
)
def test_a_guard_that_bounds_nothing_puts_off_nothing(job):
    assert only(watch(job(), 60)).confirmed


def test_a_bound_that_never_takes_hold_only_puts_the_halt_off():
    class FarLimit(Job):
        def after(self, loss, hidden):
            if len(self.kept) < 10**9:
                self.kept.append(loss)

    finding = only(watch(FarLimit(), 230))
    assert finding.confirmed
    assert finding.step >= 200
