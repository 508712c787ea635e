"""One step through the stages: measure, detect, look, trace. A Session drives this."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from gradleak import torch_private
from gradleak.autograd.timeline import Timeline
from gradleak.clock import Clock
from gradleak.detect.progress import Progress
from gradleak.detect.trends import Trends
from gradleak.engine.function_watch import FunctionWatch
from gradleak.engine.ledger import Ledger
from gradleak.engine.look import Look
from gradleak.engine.looker import Looker
from gradleak.engine.looks import Looks, Outcome
from gradleak.faults import Faults, reraise_if_signal
from gradleak.heap.collector import collector_paused
from gradleak.loop import Loop
from gradleak.messages import say
from gradleak.oom.headroom import Headroom
from gradleak.oom.post_mortem import PostMortem
from gradleak.oom.run import Run
from gradleak.oom.step.batches import elements
from gradleak.oom.step.meter import StepMeter
from gradleak.options import Options
from gradleak.report import tags
from gradleak.report.cause import Cause
from gradleak.report.history import History
from gradleak.report.memory import StepMemory
from gradleak.report.report import Report
from gradleak.sensors.machine import Sensors
from gradleak.sensors.sampler import Sampler
from gradleak.sensors.usage import read_usage
from gradleak.trace.native import NativeSearch
from gradleak.trace.tracing import Tracing

_MOST_FUNCTIONS_CHARTED = 32
_STEPS_FOR_A_CYCLE = 6
_TRACING = "tracing a step"
_DIAGNOSIS = "the diagnosis"
_HEADROOM = "finding the largest batch"


@contextmanager
def _undisturbed() -> Iterator[None]:
    with collector_paused(), torch_private.no_overrides():
        yield


class Engine:
    """`reaction_steps` is how many steps a halt may take to reach every rank."""

    def __init__(
        self, options: Options, loop: Loop, faults: Faults, sensors: Sensors, clock: Clock, reaction_steps: int = 0
    ) -> None:
        self.progress = Progress(loop.phase, has_backward=loop.has_backward, reaction_steps=reaction_steps)
        self.history = History()
        self.sampler = Sampler(loop.device(), options.patience, sensors, clock, faults)
        memory = self.sampler.memory
        self.ledger = Ledger(options, self.progress, memory, loop.unit)
        self._options = options
        self._loop = loop
        self._faults = faults
        self._trends = Trends()
        self.looks = Looks(options, loop, self.progress, self._trends, memory, self.ledger, self._look)
        self._timeline = Timeline(self.sampler.graph.boundary if self.sampler.graph else 0)
        self._tracing = Tracing(options.patience, NativeSearch(options.patience, sensors.heap, clock))
        self._looker = Looker(
            options,
            loop,
            self._timeline,
            self._trends,
            self.looks.budget,
            memory,
            sensors,
            self._tracing,
            self.ledger,
        )
        self._functions = FunctionWatch(options, self._timeline, self._looker.snapshot_with_every_graph)
        self._charted_functions: dict[str, str] = {}
        self._has_met_cap = False
        self._epoch_end: int | None = None
        self._thread = threading.current_thread()
        usage = partial(read_usage, sensors)
        self._meter = StepMeter(self._looker.snapshot_without, usage, loop.phase, faults)
        self._headroom = Headroom(self._meter, memory, usage, loop.settings)
        self._post_mortem = PostMortem(self._meter, loop.roots, loop.settings, sensors, faults)
        self._meter.start()

    def repeats(self, position: int) -> bool:
        """Finish a batch that is not logged, if it needs no whole sample. Or else call `step`."""
        fast_path = self.sampler.fast_path
        try:
            if fast_path is None or not fast_path.goes_on():
                return False
            self.progress.step += 1
            if fast_path.follow is None:
                self.history.add(fast_path.sample, position)
            else:
                sample = dict(fast_path.sample)
                self.history.add(sample, position)
                self._trends.add(self.progress.step, sample)
        except Exception as error:
            reraise_if_signal(error)
            return False  # `step` meets the fault again, and reports it.
        return True

    def step(self, batch: object, position: int, is_logged: bool) -> dict[str, float]:
        """Finish a batch with a whole sample, and return that."""
        self._meter.stop()
        if not self._tracing.is_running:
            sample = self._step(batch, position, is_logged)
        else:
            with self._tracing.paused():
                if self._faults.run(_TRACING, self._tracing.step_ended) and self._looker.has_described_leaks:
                    self.looks.schedule.hurry(self.progress.step + 1)
                sample = self._step(batch, position, is_logged)
        self._faults.run(_TRACING, self._tracing.start)
        if not (
            self._tracing.is_running or self._meter.start() or self._functions.has_cycles or self.looks.is_exhaustive
        ):
            allowed = partial(self.looks.schedule.steps_without_a_sample, self.progress.step)
            self.sampler.start_fast_path(sample, allowed, self.looks.is_quiet, self._calm_levels)
        return sample

    def _step(self, batch: object, position: int, is_logged: bool) -> dict[str, float]:
        self._end_fast_path()
        if self._thread is not threading.current_thread() and self._timeline.is_known:
            self._timeline.forget()
            self.sampler.stop_counting_nodes()
        if self._epoch_end is not None:
            # Only now have the hooks on both sides of the epoch's end had their chance to clear a holder.
            self.progress.last_epoch_end, self._epoch_end = self._epoch_end, None
        self.progress.step += 1
        step = self.progress.step
        sample = self._take_sample(step, batch, position, is_logged)
        self._meter.measure(step, batch, self.sampler.memory.device, sample)
        if batch is None:
            self._see_batch_variable(step)
        if step == self._loop.warm_up_steps:
            self._looker.warm_up_ended()
        if self._headroom.is_due(step):
            self._see_headroom()
        # A snapshot allocates enough to set off the collector, which would erase the cycles of the first steps.
        self.looks.see(sample, may_wait=step <= _STEPS_FOR_A_CYCLE and self._functions.has_unexplained_instances)
        return sample

    def epoch_ended(self) -> None:
        self._end_fast_path()
        self._epoch_end = self.progress.step

    def validation_started(self) -> None:
        self._meter.pause()
        self._faults.run(_HEADROOM, self._headroom.validation_started)
        self._end_fast_path()
        self.looks.validation_started()
        self._faults.run(_TRACING, self._tracing.start)

    def validation_step(self, batches_left: float) -> None:
        if not self.looks.is_in_validation:
            return
        if self._tracing.is_running:
            self._faults.run(_TRACING, self._tracing.step_ended)
        self.looks.see_validation(self.sampler.memory.read(self.progress.step_seconds, logged=False), batches_left)
        self._faults.run(_TRACING, self._tracing.start)

    def validation_ended(self) -> None:
        self.looks.validation_ended()
        self._faults.run(_TRACING, self._tracing.start)
        self._faults.run(_HEADROOM, self._headroom.validation_ended)
        self.sampler.resume()
        self._meter.start()

    def finish(self) -> None:
        """A last look withdraws what has been released since the one before, and lists what is large."""
        self.progress.ended = True
        self._tracing.stop()
        self._loop.update_progress(self.progress)
        if self.progress.step:
            with _undisturbed():
                self._faults.run(_HEADROOM, self._headroom.read_room)
        # Once the loop's variables are gone, a look would take a leak in one of them for released.
        if self._loop.has_returned and self._looker.has_leak_in_a_local:
            return
        if self._looker.has_candidates or self.ledger.has_unconfirmed():
            self._end_fast_path()
            self.looks.take()

    def fill(self, report: Report) -> None:
        """Put in what is known now."""
        if self._functions.has_cycles:
            self._update_cycles()
        report.findings = self.ledger.findings()
        report.released = self.ledger.released()
        report.memory = self._meter.memory
        report.risks = list(self._headroom.risks)
        # A leak leaves a batch less room with each step.
        is_leaking = any(not (finding.is_minor or finding.repaired) for finding in report.findings)
        if self.progress.ended and not (is_leaking or self.progress.is_beside_training):
            report.largest_batch = self._faults.run(_HEADROOM, self._headroom.largest_batch)
        if self.progress.ended and not (report.findings or self.progress.is_beside_training):
            step = self.progress.step
            rising = self.looks.schedule.fast_growth(step)
            growth = self.ledger.small_growth() or self._looker.unexplained_rise(rising, step)
            report.unchecked += (*growth, *self._too_short())

    def explain_out_of_memory(self, error: BaseException) -> tuple[Cause, StepMemory | None]:
        self._tracing.stop()
        self._post_mortem.make_room()
        self._end_fast_path()
        self.looks.take(error=error)
        phase = "validation" if self.looks.is_in_validation else self.progress.phase
        device = self.sampler.memory.device
        findings = self.ledger.findings()
        risks = self._headroom.risks
        run = Run(self.progress.step, phase, device, findings, self._trends, self._loop.was_watched, risks)
        with _undisturbed():
            return self._post_mortem.explain(error, run, partial(self._looker.snapshot_after, error))

    def close(self) -> None:
        self._tracing.stop()
        self._looker.close()
        self._post_mortem.make_room()
        self.sampler.memory.close()

    def _see_batch_variable(self, step: int) -> None:
        """A plain loop passes no batch. Only in training, as generation's inputs grow along with its cache."""
        batches = self._meter.batches
        if batches.last_seen_at == step and self._meter.profile is not None:
            self._trends.add(step, {"batch_elements": elements(batches.seen[-1])})
            self.progress.batch_variable = batches.name

    def _see_headroom(self) -> None:
        with _undisturbed():
            if self._faults.run(_HEADROOM, self._headroom.see, self.progress.step):
                self.ledger.has_news = True

    def _too_short(self) -> list[str]:
        patience = self._options.patience
        if 0 < self.progress.step < patience:
            return [f"slow growth takes {patience:,} batches to show"]
        return []

    def _calm_levels(self) -> dict[str, float] | None:
        levels = self.sampler.memory.levels()
        return None if self.looks.budget.climbers(levels) or self.looks.schedule.has_risen(levels) else levels

    def _end_fast_path(self) -> None:
        if fast_path := self.sampler.end_fast_path():
            self.looks.batches_since += fast_path.batches
            if fast_path.follow is None:
                self._trends.hold(fast_path.sample, fast_path.batches)
            # Its batches made equally many nodes, so the steps in between are interpolated exactly.
            self._timeline.add(self.progress.step, fast_path.boundary)

    def _take_sample(self, step: int, batch: object, position: int, is_logged: bool) -> dict[str, float]:
        sampler, graph = self.sampler, self.sampler.graph
        sample = sampler.finish_batch(batch, is_logged, is_look=step >= self.looks.schedule.due)
        self.progress.step_seconds = sampler.step_seconds
        if self._tracing.native.is_recording:
            self._trends.leave_out(sample, ("host_heap", "python"))  # The recording's own memory is in them.
        self._trends.add(step, sample)
        has_functions = self._charted_functions or sampler.live_functions or (graph and graph.functions_seen)
        if has_functions:
            self._add_function_counts(sample)
        self.history.add(sample, position)
        if graph is None:
            return sample
        self._timeline.add(step, graph.boundary)
        if graph.capped and not self._has_met_cap:
            self._has_met_cap = True
            say(f"gradleak: the graph is too deep to walk safely, so from step {step} its counts are lower bounds.")
        if has_functions:
            for name in self._functions.see(sampler.live_functions):
                self._faults.run(_DIAGNOSIS, self._attend_function, name)
        return sample

    def _add_function_counts(self, sample: dict[str, float]) -> None:
        live, charted = self.sampler.live_functions, self._charted_functions
        seen = self.sampler.graph.functions_seen if self.sampler.graph else set()
        if not (charted.keys() >= live.keys() and charted.keys() >= seen):
            for name in sorted((live.keys() | seen) - charted.keys())[: _MOST_FUNCTIONS_CHARTED - len(charted)]:
                charted[name] = tags.FUNCTIONS + name
        for name, tag in charted.items():
            sample[tag] = live.get(name, 0)

    def _attend_function(self, name: str) -> None:
        with _undisturbed():
            has_changed = self._functions.attend(name, self.progress.step)
        if has_changed:
            self._update_cycles()

    def _update_cycles(self) -> None:
        self.ledger.update("functions", self._functions.leaks(self.sampler.memory.headroom))

    def _look(self, look: Look) -> Outcome:
        graph = self.sampler.graph
        look.functions_seen = frozenset(graph.functions_seen if graph else ()) | self._charted_functions.keys()
        look.sees_gpu_tensors = self._trends.floors["gpu_allocated"].last_step > 0
        look.has_function_cycles = self._functions.has_growing_cycles
        # The look that decides on a halt comes when almost no room is left.
        with self._post_mortem.reserve.lent_if_needed(), self._tracing.paused(), _undisturbed():
            outcome = self._faults.run(_DIAGNOSIS, self._take_look, look)
        if outcome is None:
            self._looker.look_without_snapshot(look)
        elif not outcome.has_candidates:
            self.sampler.memory.recount_python()
        return outcome or Outcome()

    def _take_look(self, look: Look) -> Outcome:
        self._looker.look(look)
        return Outcome(self._looker.has_candidates, self._looker.is_budget_settled)
