"""One step through the stages: measure, detect, diagnose. A Session drives this."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from gradleak import torch_private
from gradleak.breakdown.meter import StepMeter
from gradleak.clock import Clock
from gradleak.detect.budget import Budget, Pressure
from gradleak.detect.progress import Progress
from gradleak.detect.schedule import Schedule
from gradleak.detect.timeline import Timeline
from gradleak.detect.trends import Trends
from gradleak.diagnose.cycles.watch import CycleWatch
from gradleak.diagnose.forecast import with_forecast
from gradleak.diagnose.garbage.watch import GarbageWatch
from gradleak.diagnose.out_of_memory.post_mortem import PostMortem
from gradleak.diagnose.out_of_memory.run import Run
from gradleak.diagnose.review import Review, Verdict
from gradleak.diagnose.reviewer import Reviewer
from gradleak.engine.sampler import Sampler
from gradleak.faults import Faults
from gradleak.heap.collector import collector_paused
from gradleak.locate.locator import Locator
from gradleak.locate.native import NativeSearch
from gradleak.loop import Loop
from gradleak.measure.sensors import Sensors
from gradleak.measure.workers import has_workers
from gradleak.messages import say
from gradleak.options import Options
from gradleak.report import tags
from gradleak.report.finding import Finding
from gradleak.report.findings import Findings
from gradleak.report.history import History
from gradleak.report.report import Report

_MOST_FUNCTIONS_CHARTED = 32
_MOST_SKIPPED = 4
_EVIDENCE_STEPS = 6
_TRACING = "tracing a step"
_HOOKS_THAT_PILE_UP = 3
# After a spent budget that confirmed nothing, the growth must be this much larger before the next review.
_PRESSURE_BACK_OFF = 1.25


@contextmanager
def _looking() -> Iterator[None]:
    with collector_paused(), torch_private.no_overrides():
        yield


class Engine:
    """`reaction_steps` is how many steps a halt may take to reach every rank."""

    def __init__(
        self, options: Options, loop: Loop, faults: Faults, sensors: Sensors, clock: Clock, reaction_steps: int = 0
    ) -> None:
        self.progress = Progress(loop.phase, reaction_steps=reaction_steps)
        self.is_exhaustive = False
        """Search as hard as possible at every review, whatever it costs."""
        self.history = History()
        self.findings = Findings(self._with_forecast)
        self.sampler = Sampler(loop.device(), options.patience, sensors, clock, faults)
        self._options, self._faults, self._refresh = options, faults, loop.update_progress
        self._new_budget = partial(Budget, options.max_growth, self.sampler.memory.headroom, reaction_steps)
        self._trends, self._budget = Trends(), self._new_budget()
        self._schedule = Schedule(options.patience)
        self._timeline = Timeline(self.sampler.graph.boundary if self.sampler.graph else 0)
        native = NativeSearch(options.patience, sensors.heap, clock)
        self._locator = Locator(options.patience, native)
        self._garbage = GarbageWatch(self.sampler.memory.headroom)
        self._reviewer = Reviewer(
            options,
            loop.roots,
            self._timeline,
            self._trends,
            self._budget,
            self.sampler.memory,
            sensors,
            clock,
            self._locator,
        )
        self._cycles = CycleWatch(options, self._timeline, partial(self._reviewer.census, every_graph=True))
        self._verdict = Verdict()
        self._has_met_cap = False
        self._cycle_states: list[tuple[str, bool]] = []
        self._charted_functions: dict[str, str] = {}
        self._batches_since_review = self._reviewed_at = self._skipped = self._hooks_at_review = 0
        self._answered_growth: dict[str, float] = {}
        self._validation: _Validation | None = None
        self._epoch_end: int | None = None
        self._meter = StepMeter(loop.roots, loop.phase, faults)
        self._post_mortem = PostMortem(self._meter, loop.roots, sensors, faults)
        self._meter.start()

    def repeats(self, position: int) -> bool:
        """Finish a batch that is not logged, if it needs no whole sample. Or else call `step`."""
        fast_path = self.sampler.fast_path
        try:
            if fast_path is None or not fast_path.goes_on():
                return False
            self.progress.step += 1
            self.history.add(sample := {**fast_path.sample, "position": position})
            if fast_path.follow is not None:
                self._trends.add(self.progress.step, sample)
        except Exception:
            return False  # `step` meets the fault again, and reports it.
        return True

    def step(self, batch: object, position: int, is_logged: bool) -> dict[str, float]:
        """Finish a batch with a whole sample, and return that."""
        self._meter.stop()
        if not self._locator.is_tracing:
            sample = self._step(batch, position, is_logged)
        else:
            with self._locator.paused():
                if self._faults.run(_TRACING, self._locator.step_ended) and self._verdict.findings:
                    self._schedule.hurry(self.progress.step + 1)
                sample = self._step(batch, position, is_logged)
        self._faults.run(_TRACING, self._locator.start)
        if not (self._locator.is_tracing or self._meter.start() or self._cycles.findings or self.is_exhaustive):
            longest = self._schedule.next_look(self.progress.step) - self.progress.step - 1
            self.sampler.start_fast_path(sample, longest, self._verdict.is_empty, self._calm_levels)
        return sample

    def _step(self, batch: object, position: int, is_logged: bool) -> dict[str, float]:
        self._end_fast_path()
        if self._epoch_end is not None:
            # Only now have the hooks on both sides of the epoch's end had their chance to clear a holder.
            self.progress.last_epoch_end, self._epoch_end = self._epoch_end, None
            if self._verdict.awaits_epoch_end:
                self._schedule.hurry(self.progress.step + 1)
        step = self.progress.step = self.progress.step + 1
        self._batches_since_review += 1
        sample = self._take_sample(step, batch, position, is_logged)
        self._meter.measure(step, batch, self.sampler.memory.device, sample)
        if self._garbage.see(step, int(sample["tensors"])) and not self._cycles.is_involved():
            self._faults.run("the diagnosis", self._attend_garbage)
        self._judge_sample(step, sample)
        return sample

    def epoch_ended(self) -> None:
        self._end_fast_path()
        self._epoch_end = self.progress.step

    def validation_started(self) -> None:
        self._meter.pause()
        self._end_fast_path()
        count = self.progress.validations + 1
        # A census on each side shows what validation alone adds. The first few get one, then every doubling.
        is_wanted = self._verdict.wants_attention or self._verdict.watches_validation
        is_bracketed = count <= 3 or count & (count - 1) == 0 or is_wanted
        if is_bracketed and self._batches_since_review:
            self._review(is_before_validation=True)
            self._faults.run(_TRACING, self._locator.start)
        self._validation = _Validation(self._new_budget(), is_bracketed)

    def validation_step(self, batches_left: float) -> None:
        if (validation := self._validation) is None:
            return
        validation.batches += 1
        self._batches_since_review += 1
        if self._locator.is_tracing:
            self._faults.run(_TRACING, self._locator.step_ended)
        sample = self.sampler.memory.read(self.progress.step_seconds, logged=False)
        validation.trends.add(validation.batches, sample)
        if pressure := validation.budget.pressure(sample, validation.trends):
            self._answer(pressure, validation.batches, batches_left)
            self._faults.run(_TRACING, self._locator.start)

    def validation_ended(self) -> None:
        validation, self._validation = self._validation, None
        self.progress.validations += 1
        if validation is not None and validation.is_bracketed:
            self._review()
            self._faults.run(_TRACING, self._locator.start)
        self.sampler.resume()
        self._meter.start()

    def finish(self) -> None:
        """A last review withdraws what has been released since the one before."""
        self.progress.ended = True
        self._locator.stop()
        if self._verdict.has_suspects or self.findings.has_suspects():
            self._review()

    def fill(self, report: Report) -> None:
        """Put in what is known now."""
        if self._cycles.findings:
            self._update_cycles()
        report.findings, report.released = self.findings.findings(), self.findings.released()
        report.memory = self._meter.memory

    def explain_out_of_memory(self, error: BaseException) -> tuple[str, ...]:
        self._locator.stop()
        self._post_mortem.make_room()
        self._review(is_post_mortem=True)
        phase = "validation" if self._validation else self.progress.phase
        findings, device = self.findings.findings(), self.sampler.memory.device
        with _looking():
            run = Run(self.progress.step, phase, device, findings, self._trends)
            return self._post_mortem.explain(error, run, self._reviewer.census)

    def close(self) -> None:
        self._locator.stop()
        self._post_mortem.make_room()
        self.sampler.memory.close()

    def _calm_levels(self) -> dict[str, float] | None:
        levels = self.sampler.memory.levels()
        return None if self._budget.climbers(levels) else levels

    def _end_fast_path(self) -> None:
        if fast_path := self.sampler.end_fast_path():
            self._batches_since_review += fast_path.batches
            if fast_path.follow is None:
                self._trends.hold(fast_path.sample, fast_path.batches)
            began = self.progress.step - fast_path.batches
            for batches in range(1, fast_path.batches + 1):
                self._timeline.add(began + batches, fast_path.boundary_after(batches))

    def _take_sample(self, step: int, batch: object, position: int, is_logged: bool) -> dict[str, float]:
        progress, sampler, graph = self.progress, self.sampler, self.sampler.graph
        sample = sampler.finish_batch(batch, is_logged, is_review=step >= self._schedule.due)
        progress.step_seconds = self.sampler.step_seconds
        if self._locator.native.is_recording:
            self._trends.leave_out(sample, ("host_heap", "python"))  # The recording's own memory is in them.
        self._trends.add(step, sample)
        has_functions = self._charted_functions or sampler.live_functions or (graph and graph.functions_seen)
        if has_functions:
            self._add_function_counts(sample)
        sample["position"] = position
        self.history.add(sample)
        if graph is not None:
            self._timeline.add(step, graph.boundary)
            if graph.capped and not self._has_met_cap:
                self._has_met_cap = True
                say(f"gradleak: the graph is too deep to walk safely, so from step {step} its counts are lower bounds.")
            for name in self._cycles.see(sampler.live_functions) if has_functions else ():
                self._faults.run("the diagnosis", self._attend_function, name)
        return sample

    def _judge_sample(self, step: int, sample: dict[str, float]) -> None:
        if step % self._schedule.short_gap == 0:
            rising = self._trends.rising(math.ceil(self._options.patience / 2))
            self._schedule.see_trends(step, rising, self.findings.has_suspects())
        if (pressure := self._budget.pressure(sample, self._trends)) is not None:
            self._refresh(self.progress)
            if self._answer(pressure, step, self.progress.steps_left):
                return
        # A census allocates enough to set off the collector, which would erase the cycles of the first steps.
        if step >= self._schedule.due and not (step <= _EVIDENCE_STEPS and self._cycles.is_gathering_evidence()):
            if self._can_skip_census():
                self._skipped += 1
                self._schedule.census_taken(step, has_suspects=False)
            else:
                self._review()

    def _add_function_counts(self, sample: dict[str, float]) -> None:
        live, charted = self.sampler.live_functions, self._charted_functions
        seen = self.sampler.graph.functions_seen if self.sampler.graph else set()
        if not (charted.keys() >= live.keys() and charted.keys() >= seen):
            for name in sorted((live.keys() | seen) - charted.keys())[: _MOST_FUNCTIONS_CHARTED - len(charted)]:
                charted[name] = tags.FUNCTIONS + name
        for name, tag in charted.items():
            sample[tag] = live.get(name, 0)

    def _attend_function(self, name: str) -> None:
        with _looking():
            self._cycles.attend(name, self.progress.step)
        if (states := [(one.culprit, one.repaired) for one in self._cycles.findings.values()]) != self._cycle_states:
            self._cycle_states = states
            self._update_cycles()

    def _update_cycles(self) -> None:
        self._update("cycles", self._cycles.current(self.sampler.memory.headroom))

    def _attend_garbage(self) -> None:
        with _looking():
            released = self._garbage.attend(self.progress.step)
        if released is not None and not self._options.ignores(released.culprit):
            self.findings.release(released)

    def _can_skip_census(self) -> bool:
        """The first census is the baseline. Later ones are for growth, which workers could have unseen."""
        is_quiet = self._verdict.is_empty and not self.is_exhaustive and not self.findings.has_suspects()
        if not (self._reviewed_at and is_quiet) or self._skipped >= _MOST_SKIPPED or has_workers():
            return False
        # A hook weighs too little to show in any measure.
        if torch_private.hooks_ever_registered() - self._hooks_at_review >= _HOOKS_THAT_PILE_UP:
            return False
        return self._trends.was_flat(self._reviewed_at, self.progress.step)

    def _answer(self, pressure: Pressure, now: int, batches_left: float) -> bool:
        """Hold a review if the pressure calls for one. It takes two, both inside the growth, to see who gains."""
        growth = pressure.growth
        if self._batches_since_review > now - growth.since:
            self._review(is_urgent=True)
            return True
        answered = self._answered_growth if self._validation is None else self._validation.answered_growth
        last = answered.get(pressure.measure, 0)
        if last <= growth.total < _PRESSURE_BACK_OFF * last or not pressure.is_spent(1.0, batches_left):
            return False
        self._review(is_urgent=True, pressure=pressure, batches_left=batches_left)
        if not self._verdict.is_put_off:
            answered[pressure.measure] = growth.total
        return True

    def _review(
        self,
        is_urgent: bool = False,
        pressure: Pressure | None = None,
        batches_left: float = math.inf,
        is_post_mortem: bool = False,
        is_before_validation: bool = False,
    ) -> None:
        progress, graph = self.progress, self.sampler.graph
        self._end_fast_path()
        self._refresh(progress)
        review = Review(
            progress,
            self._trends.rising(math.ceil(self._options.patience / 2)),
            frozenset(graph.functions_seen if graph else ()) | self._charted_functions.keys(),
            has_cycles=any(not finding.repaired for finding in self._cycles.findings.values()),
            pressure=pressure,
            validation_batches=self._batches_since_review if self._validation else 0,
            batches_left=batches_left,
            is_before_validation=is_before_validation,
            garbage=self._garbage.finding,
            is_urgent=is_urgent,
            is_post_mortem=is_post_mortem,
            is_exhaustive=self.is_exhaustive,
        )
        self._batches_since_review, self._skipped, self._reviewed_at = 0, 0, progress.step
        self._hooks_at_review = torch_private.hooks_ever_registered()
        with self._locator.paused(), _looking():
            verdict = self._faults.run("the diagnosis", self._reviewer.review, review)
        if verdict is None:
            verdict = self._reviewer.without_census(review)
        self._verdict = verdict
        if verdict.is_empty:
            self.sampler.memory.recount_python()
        self._update("reviews", verdict.findings)
        for finding in verdict.released:
            self.findings.release(finding)
        self._schedule.census_taken(progress.step, verdict.wants_attention or self.is_exhaustive)
        self._schedule.hurry(verdict.next_look)
        # The last review can withdraw a suspect only if the one before leaves time to see it rest.
        if 0 < verdict.longest_pause < progress.steps_left:
            self._schedule.hurry(progress.step + progress.steps_left - verdict.longest_pause)

    def _update(self, source: str, findings: dict[str, Finding]) -> None:
        self.findings.update(source, {key: self._completed(one) for key, one in findings.items()}, self.progress.step)

    def _completed(self, finding: Finding) -> Finding:
        if pattern := self._options.near_miss(finding.culprit):
            note = f"ignore={pattern!r} does not match it. If it is meant to grow, pass {finding.culprit!r}."
            finding = replace(finding, notes=(*finding.notes, note))
        return finding if self.progress.phase == "training" else replace(finding, phase=self.progress.phase)

    def _with_forecast(self, finding: Finding) -> Finding:
        return with_forecast(finding, self.progress, self.sampler.memory)


class _Validation:
    """One validation run inside `fit`. It has a budget of its own, as it may exhaust memory before it ends."""

    def __init__(self, budget: Budget, is_bracketed: bool) -> None:
        self.budget = budget
        self.is_bracketed = is_bracketed
        self.trends = Trends()
        self.batches = 0
        self.answered_growth: dict[str, float] = {}
