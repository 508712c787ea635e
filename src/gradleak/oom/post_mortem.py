"""Gathers the evidence on an out-of-memory error, and gives its cause."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from gradleak.faults import Faults
from gradleak.heap.roots import Roots
from gradleak.heap.snapshot import Snapshot
from gradleak.oom.call_stack import CallStack
from gradleak.oom.causes import Evidence, kind_of
from gradleak.oom.facts import cause_from
from gradleak.oom.failed_step import FailedStep, measure_failure
from gradleak.oom.growth import leak_in
from gradleak.oom.holders import Held, held_in
from gradleak.oom.message import mark_explained
from gradleak.oom.need import estimate
from gradleak.oom.pool import Pool, pool_of
from gradleak.oom.remedies import remedies_for
from gradleak.oom.reserve import Reserve
from gradleak.oom.run import Run
from gradleak.oom.settings import Settings
from gradleak.oom.step.meter import StepMeter
from gradleak.oom.step.parts import in_order
from gradleak.report.cause import Cause
from gradleak.report.memory import StepMemory
from gradleak.sensors.machine import Sensors


class PostMortem:
    def __init__(
        self,
        meter: StepMeter,
        roots: Callable[[], Roots],
        settings: Callable[[], Settings],
        sensors: Sensors,
        faults: Faults,
    ) -> None:
        self._meter = meter
        self._roots = roots
        self._settings = settings
        self._sensors = sensors
        self._attempt = partial(faults.attempt, "explaining the out-of-memory error")
        self.reserve = Reserve()

    def make_room(self) -> None:
        """Call it when the run has ended, before any other work."""
        self.reserve.release()
        self._meter.stop()

    def explain(
        self, error: BaseException, run: Run, take_snapshot: Callable[[], Snapshot]
    ) -> tuple[Cause, StepMemory | None]:
        """Also gives the failing step's memory. Memory is short, so any part may fail. The others are still given."""
        attempt: Callable[..., Any] = self._attempt
        meter = self._meter
        roots = self._roots()
        pool: Pool = attempt(pool_of, error, run.device, self._sensors) or Pool(run.device, None)
        snapshot: Snapshot | None = attempt(take_snapshot)
        held: Held = (snapshot and attempt(held_in, snapshot, error, pool.device, run, meter)) or Held()
        call_stack: CallStack | None = attempt(CallStack, error, roots.modules)
        failure = FailedStep()
        if call_stack is not None:
            measured = snapshot and attempt(measure_failure, call_stack, pool, snapshot, meter)
            failure = measured or FailedStep(call_stack.stage, call_stack.line)
        is_evaluating = _is_evaluating(run, failure, meter)
        need = estimate(failure, pool, meter.profile, is_evaluating)
        settings: Settings = attempt(self._settings) or Settings()
        evidence = Evidence(run, meter, pool, failure, need, attempt(leak_in, run, pool), is_evaluating, held, settings)
        kind = kind_of(evidence)
        mark_explained(error)
        cause = cause_from(kind, evidence, attempt(remedies_for, kind, evidence) or ())
        if not failure.parts:
            return cause, None
        return cause, StepMemory(pool.device, in_order(failure.parts), failure.so_far.by_module())


def _is_evaluating(run: Run, failure: FailedStep, meter: StepMeter) -> bool:
    if failure.stage in ("backward", "optimizer"):
        return False
    if run.phase != "training":
        return True
    if failure.optimizer is None and meter.profile is None:
        # Nothing has trained, so the script may only ever run its model.
        builds_no_graph = bool(failure.running) and failure.parts.get("activations") == 0
        return failure.is_evaluating or builds_no_graph
    # A model may be trained in evaluation mode, and then it was in that mode on its first step too.
    return failure.is_evaluating and meter.trains_in_training_mode
