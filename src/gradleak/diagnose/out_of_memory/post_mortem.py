"""Gathers the evidence on an out-of-memory error, and gives its explanation."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

from gradleak.breakdown.meter import StepMeter
from gradleak.diagnose.out_of_memory.causes import Evidence, cause_of
from gradleak.diagnose.out_of_memory.growth import leak_in
from gradleak.diagnose.out_of_memory.holders import largest_holders
from gradleak.diagnose.out_of_memory.moment import Moment, weigh
from gradleak.diagnose.out_of_memory.need import estimate
from gradleak.diagnose.out_of_memory.pool import Pool, pool_of
from gradleak.diagnose.out_of_memory.remedies import remedies_for
from gradleak.diagnose.out_of_memory.reserve import Reserve
from gradleak.diagnose.out_of_memory.run import Run
from gradleak.diagnose.out_of_memory.scene import Scene
from gradleak.diagnose.out_of_memory.wording import lines_of
from gradleak.faults import Faults
from gradleak.heap.census import Census, Roots
from gradleak.measure.sensors import Sensors


class PostMortem:
    def __init__(self, meter: StepMeter, roots: Callable[[], Roots], sensors: Sensors, faults: Faults) -> None:
        self._meter, self._roots, self._sensors = meter, roots, sensors
        self._attempt = partial(faults.attempt, "explaining the out-of-memory error")
        self._reserve = Reserve()

    def make_room(self) -> None:
        """Call it when the run has ended, before any other work."""
        self._reserve.release()
        self._meter.stop()

    def explain(self, error: BaseException, run: Run, take_census: Callable[[], Census]) -> tuple[str, ...]:
        """Memory is short, so any part may fail. The others are still given."""
        attempt: Callable[..., Any] = self._attempt
        meter, roots = self._meter, self._roots()
        pool: Pool = attempt(pool_of, error, run.device, self._sensors) or Pool(run.device, None)
        census: Census | None = attempt(take_census)
        scene: Scene | None = attempt(Scene, error, roots.modules)
        moment = Moment()
        if scene is not None:
            moment = attempt(weigh, scene, pool, roots, meter, census) or Moment(scene.stage, scene.line)
        # A model may be trained in evaluation mode, and then it was in that mode on its first step too.
        is_evaluating = run.phase != "training" or (moment.is_evaluating and meter.trains_in_training_mode)
        is_evaluating &= moment.stage not in ("backward", "optimizer")
        need = estimate(moment, pool, meter.profile, is_evaluating)
        evidence = Evidence(run, meter, pool, moment, need, attempt(leak_in, run, pool), is_evaluating)
        cause = cause_of(evidence)
        holders = census and attempt(largest_holders, census, pool.is_gpu, sum(moment.parts.values()))
        return lines_of(cause, evidence, holders or (), attempt(remedies_for, cause, evidence) or ())
