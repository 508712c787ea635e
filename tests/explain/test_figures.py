"""A finding's figures are true at the end of the run, and only what will happen is forecast."""

import dataclasses
import gc
import re
import resource
from functools import partial

import psutil
import pytest
import torch
from mechanisms import LossList
from support import HIDDEN_BYTES, Cyclic, Hoarder, Job, only, watch
from torch.utils.data import DataLoader

from gradleak import Report, session
from gradleak.sensors.machine import Sensors


def test_a_confirmed_findings_figures_follow_the_run():
    class Faster(Job):
        def after(self, loss, hidden):
            self.kept.append(torch.ones(2**16 if self.batches_seen < 40 else 2**18))

    finding = only(watch(job := Faster(), 200, max_growth="5MB"))
    assert (finding.confirmed, finding.step < 40, finding.measured_at) == (True, True, 200)
    assert finding.bytes_so_far == pytest.approx(sum(one.nbytes for one in job.kept), rel=0.1)
    assert finding.bytes_per_step == pytest.approx(2**20, rel=0.2)


def test_a_forecast_is_from_the_last_step_and_is_not_shown_past_the_runs_end(monkeypatch):
    job = Hoarder()
    free = partial(Sensors, free_host_bytes=lambda: (12_345 - len(job.kept)) * HIDDEN_BYTES, peak_rss=lambda: 0)
    monkeypatch.setattr(session, "Sensors", free)
    finding = only(watch(job, 100))
    assert (finding.began_at <= 5, finding.suspected_at, finding.measured_at) == (True, finding.step, 100)
    assert finding.steps_to_oom == pytest.approx(12_245, rel=0.05)
    assert finding.steps_left <= 1
    assert "12,000 steps" not in str(finding)
    assert "12,000 steps" in str(dataclasses.replace(finding, steps_left=None))


def test_a_confirmed_leak_that_has_ended_has_no_forecast():
    class Stops(Hoarder):
        def after(self, loss, hidden):
            self.kept += [hidden.detach()] * (self.batches_seen < 50)

    finding = only(watch(Stops(), 200, max_growth="2MB"))
    assert (finding.confirmed, finding.steps_to_oom, "has not grown since" in finding.notes[-1]) == (True, None, True)


def test_a_cycle_that_the_collector_frees_is_a_sawtooth_with_its_height():
    gc.set_threshold(700)
    report = watch(Cyclic(), 400)
    finding, peak = only(report), max(report.history["live_functions/Gate"])
    reached = float(re.search(r"It has reached ([\d.]+) MiB", " ".join(finding.notes))[1]) * 2**20
    assert (finding.steps_to_oom, "will not run out" in finding.notes[1]) == (None, True)
    assert reached == pytest.approx(peak * finding.bytes_per_step, rel=0.1)


def test_a_sawtooth_that_is_too_high_keeps_its_forecast(monkeypatch):
    monkeypatch.setattr(
        session, "Sensors", partial(Sensors, free_host_bytes=lambda: 100 * HIDDEN_BYTES, peak_rss=lambda: 0)
    )
    finding = only(watch(Cyclic(), 5))
    assert (finding.steps_to_oom, "above what is free" in finding.notes[1]) == (pytest.approx(50, rel=0.1), True)


def test_a_cycle_is_forecast_where_the_collector_is_off():
    gc.disable()
    try:
        finding = only(watch(Cyclic(), 20))
    finally:
        gc.enable()
    assert finding.steps_to_oom > 0
    assert finding.bytes_so_far == pytest.approx(20 * finding.bytes_per_step, rel=0.05)


@pytest.mark.parametrize("job", [Hoarder, LossList])
def test_growth_that_is_released_is_withdrawn_and_reported(job, caplog):
    class Clears(job):
        epoch_length = 60

        def on_train_epoch_end(self):
            self.kept.clear()

    report = watch(Clears(), 100, on_leak="raise")
    (finding,) = report.released
    assert (report.findings, finding.culprit, finding.steps_to_oom) == ([], "pl_module.kept", None)
    assert 30 <= finding.bytes_so_far / finding.bytes_per_step <= 61
    assert re.search(r"test_figures.py:\d+", " ".join(finding.notes))
    assert ("withdrawn" in caplog.text) == (job is LossList)
    assert Report.load("gradleak/report.json") == report


def test_growth_that_levels_off_is_never_mentioned(caplog):
    class Fills(Job):
        def after(self, loss, hidden):
            self.kept = [*self.kept[-50:], hidden.detach()]

    report = watch(Fills(), 150)
    assert (report.findings, report.released) == ([], [])
    assert "pl_module.kept" not in caplog.text


class Solver:
    def __init__(self, tensor):
        self.state = tensor
        self.rule = lambda: self.state


@pytest.mark.parametrize("is_own", [True, False])
def test_a_python_cycle_that_pins_tensors_until_a_collection(is_own):
    class Solves(Job):
        def prepare(self):
            self.bank = torch.ones(2**17)

        def after(self, loss, hidden):
            Solver(self.bank.clone() if is_own else self.bank[:])
            if self.batches_seen % 10 == 9:
                gc.collect(0)

    report = watch(Solves(), 60, on_leak="raise")
    assert (report.findings, len(report.released)) == ([], is_own)
    for finding in report.released:
        assert (finding.chain[0], finding.source) == ("Solver.rule", "self.rule = lambda: self.state")
        assert 5 * 2**19 <= finding.bytes_so_far <= 10 * 2**19


def test_kept_tensors_of_a_worker_are_forecast_and_halted_by_their_file_descriptors():
    class Keeps(Job):
        def training_step(self, batch, batch_idx):
            self.kept.append(batch.clone() if self.fixed else batch)
            return self.loss_of(batch)

        def train_dataloader(self):
            return DataLoader(torch.ones(1000, 16), 2, num_workers=1, multiprocessing_context="fork")

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 150, limits[1]))
    try:
        report = watch(job := Keeps(), 1000, on_leak="stop")
        job.kept.clear()
        assert not watch(Keeps(fixed=True), 200, on_leak="stop").halted
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    finding = only(report)
    assert (report.halted, finding.limit, "clone()" in finding.fix) == (True, "file descriptors", True)
    assert report.steps + finding.steps_to_oom == pytest.approx(140, abs=15)
