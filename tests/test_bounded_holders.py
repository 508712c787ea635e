"""Holders of graphs that outlive an epoch and are bounded all the same, and their unbounded look-alikes."""

import heapq

import pytest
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


@pytest.mark.parametrize(
    "job",
    [WhileShort, ReturnsWhenFull, FirstSteps, FirstEpochs, Hardest, ResetByAHelper, OwnerIsReplaced, OwnerIsReset],
)
def test_a_bounded_holder_is_not_halted(job):
    assert not watch(job(), 300, on_leak="raise").findings


@pytest.mark.parametrize("job", [AfterWarmUp, WhenTheLossIsLow, ReadsWhenNotEmpty])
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
