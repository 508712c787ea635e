"""Trends, the budget and the report's file, on played readings."""

import dataclasses
import math
import random

import pytest
import torch
from played import MIB, Machine
from support import SteadyClock, only

from gradleak import Report
from gradleak.detect.budget import Budget
from gradleak.detect.trends import Trends
from gradleak.report.store import Store

noise = random.Random(0)
HEALTHY = {
    "flat": lambda step: 0,
    "noise": lambda step: noise.uniform(0, 50 * MIB),
    "warm-up": lambda step: min(step, 60) * MIB,
    "stairs": lambda step: 200 * MIB * sum(step > at for at in (300, 2_000, 7_000)),
    "sawtooth": lambda step: step % 40 * MIB,
}


@pytest.mark.parametrize("shape", HEALTHY)
def test_healthy_memory_gives_no_finding(shape):
    report = Machine(HEALTHY[shape]).play(100_000 if shape == "flat" else 10_000, on_leak="raise")
    assert (report.findings, report.halted) == ([], False)


@pytest.mark.parametrize("start", [0, 5_000, 90_000])
def test_growth_is_suspected_soon_after_it_begins(start):
    finding = only(Machine(lambda step: max(0, step - start) * 50_000).play(start + 600))
    assert (finding.confirmed, finding.bytes_per_step) == (False, pytest.approx(50_000, rel=0.1))
    assert start + 100 <= finding.step <= start + 300


class SlowToRead(Machine):
    """One sensor shows `level(step)`. From `slow_from` on, so many readings of it take 40 ms each."""

    def __init__(self, sensor, level, slow_from, times=math.inf):
        super().__init__()
        self.sensor, self.level, self.slow_from, self.times = sensor, level, slow_from, times
        self.slow_readings = 0

    def sensors(self):
        return dataclasses.replace(super().sensors(), **{self.sensor: self.read})

    def read(self):
        if self.step >= self.slow_from and self.slow_readings < self.times:
            self.slow_readings += 1
        return 50 * MIB + self.level(self.step)

    def play(self, steps):
        clock = SteadyClock()
        clock.cpu = lambda: 0.04 * self.slow_readings
        return super().play(steps, clock)


@pytest.mark.parametrize("sensor", ["heap", "python_bytes"])
@pytest.mark.parametrize("slow_from", [150, 190, 200, 210])
def test_a_cache_that_has_filled_is_no_finding_though_it_has_become_slow_to_read(sensor, slow_from):
    machine = SlowToRead(sensor, lambda step: min(step, 200) * 90_000, slow_from)
    assert machine.play(400).findings == []


@pytest.mark.parametrize("sensor", ["heap", "python_bytes"])
def test_a_leak_stays_a_finding_though_it_has_become_slow_to_read(sensor):
    machine = SlowToRead(sensor, lambda step: step * 90_000, slow_from=200)
    assert only(machine.play(10_000)).bytes_so_far == pytest.approx(10_000 * 90_000, rel=0.1)
    assert machine.slow_readings < 200


@pytest.mark.parametrize("sensor", ["heap", "python_bytes"])
@pytest.mark.parametrize("slow_from", [1, 30])
def test_one_slow_reading_hides_no_leak(sensor, slow_from):
    machine = SlowToRead(sensor, lambda step: step * 90_000, slow_from, times=1)
    assert only(machine.play(400)).bytes_per_step == pytest.approx(90_000, rel=0.1)


@pytest.mark.parametrize("steps_to_death", [30, 400, 20_000])
def test_the_default_budget_halts_before_memory_runs_out(steps_to_death):
    report = Machine(lambda step: step * 4096 * MIB / steps_to_death).play(10**6, on_leak="stop")
    assert (report.halted, only(report).confirmed) == (True, True)
    assert 0.92 <= report.steps / steps_to_death <= 0.97


@pytest.mark.parametrize("items", [12, 100, 5_000])
def test_a_buffer_that_takes_nine_tenths_of_the_free_memory_finishes(items):
    machine = Machine(lambda step: min(step, items) / items * 0.9 * 4096 * MIB)
    assert not machine.play(20_000, on_leak="stop").halted


def test_a_leak_that_comes_in_large_jumps_is_halted_before_the_one_that_would_not_fit():
    report = Machine(lambda step: step // 50 * 380 * MIB).play(10**6, on_leak="stop")
    assert report.halted
    assert report.steps // 50 == 4096 // 380


@pytest.mark.parametrize("steps_to_death", [60, 400])
def test_the_budget_leaves_time_for_a_halt_to_reach_every_rank(steps_to_death):
    budget, trends = Budget(None, lambda *_: (steps_to_death - step) * 10 * MIB, reaction_steps=10), Trends()
    for step in range(1, steps_to_death):
        trends.add(step, sample := {"anonymous": step * 10 * MIB})
        if (pressure := budget.pressure(sample, trends)) and pressure.is_spent(1.0, 10**6):
            break
    assert 10 <= steps_to_death - step <= 20


def on_a_host_with_eight_ranks(leaking):
    machine = Machine(lambda step: step * MIB)
    machine.local_ranks, machine.taken_by_others = 8, lambda step: (leaking - 1) * step * MIB
    return machine


@pytest.mark.parametrize("leaking", [1, 3, 8])
def test_ranks_on_one_host_share_its_free_memory(leaking):
    report, death = on_a_host_with_eight_ranks(leaking).play(10**6, on_leak="stop"), 4096 / leaking
    assert 0.92 <= report.steps / death <= 0.97
    assert only(report).steps_to_oom == pytest.approx(death - report.steps, rel=0.1)


def test_a_rank_that_grows_alone_may_finish_a_run_that_will_fit():
    assert not on_a_host_with_eight_ranks(leaking=1).play(4_000, on_leak="stop").halted


def test_the_default_budget_lets_a_run_finish_that_will_fit():
    assert not Machine(lambda step: step * 4 * MIB).play(1_000, on_leak="stop").halted


def test_max_growth_is_counted_from_where_the_growth_began():
    report = Machine(lambda step: max(0, step - 3_000) * MIB).play(10**6, max_growth=200 * MIB, on_leak="stop")
    assert report.steps == pytest.approx(3_200, abs=25)


def test_a_played_run_gives_the_same_report_each_time():
    first, second = (Machine(lambda step: step * MIB).play(10**6, on_leak="stop") for _ in "12")
    assert (first.steps, first.history, str(first)) == (second.steps, second.history, str(second))


def test_the_file_is_unfinished_until_the_end_and_at_most_seconds_old():
    class TenStepsASecond(SteadyClock):
        def now(self):
            return machine.step / 10

    stored = {}
    machine = Machine(each_step=lambda step: step % 20 == 1 and stored.update({step: Report.load("out/report.json")}))
    machine.store = Store("out")
    machine.play(400, clock=TenStepsASecond())
    assert not any(report.finished or "no leak found" in str(report) for report in stored.values())
    assert max(step - report.steps for step, report in stored.items()) <= 100, (
        "five seconds, and the wait for a whole sample"
    )
    assert len({report.steps for report in stored.values()}) <= 9
    assert (Report.load("out/report.json").finished, Report.load("out/report.json").steps) == (True, 400)


def test_one_slow_save_does_not_put_the_next_off():
    saved_at = []

    class SlowOnce(Store):
        def write(self, report, stem):
            saved_at.append(report.steps)

    class TenStepsASecond(SteadyClock):
        def now(self):
            return machine.step / 10 + (len(saved_at) > 1)

    machine = Machine()
    machine.store = SlowOnce("out")
    machine.play(400, clock=TenStepsASecond())
    assert max(later - earlier for earlier, later in zip(saved_at, saved_at[1:])) <= 100


class Hooked(Machine):
    """Each step registers a hook that keeps a tensor. The newest has a variable too, until the loop has ended."""

    def __init__(self, grown):
        self.layer, self.outputs = torch.nn.Identity(), []
        super().__init__(grown, holders={"layer": self.layer}, each_step=self.register)

    def register(self, step):
        outputs = self.outputs = [torch.empty(MIB, dtype=torch.uint8)]
        self.layer.register_forward_hook(lambda *call: outputs.append(call[2]))

    def update_progress(self, progress):
        super().update_progress(progress)
        if progress.ended:
            self.outputs = None


def test_a_run_that_ends_right_after_a_look_gets_the_same_fix():
    report = Hooked(lambda step: step * MIB + (step == 90) * 100 * MIB).play(90)
    assert only(report).fix_id == "remove_hook", str(report)


@pytest.mark.parametrize(("max_growth", "is_halted"), [(None, True), (200 * MIB, False)])
def test_batches_that_get_larger_are_halted_only_when_memory_is_about_to_run_out(max_growth, is_halted, monkeypatch):
    monkeypatch.setattr(Trends, "workload_grew", lambda *_: True)
    steps = 1_100 if is_halted else 500
    report = Machine(lambda step: step * 4 * MIB).play(steps, max_growth=max_growth, on_leak="stop")
    assert report.halted is is_halted
    assert report.steps < 1_024
