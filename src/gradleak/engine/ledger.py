"""The leaks of one run as they stand, and which of them are worth saying."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from gradleak.detect.progress import Progress
from gradleak.engine.forecast import forecast_for
from gradleak.engine.look import LARGE_BYTES
from gradleak.explain.leak import Leak
from gradleak.explain.wording import finding_for
from gradleak.options import Options
from gradleak.report import units
from gradleak.report.finding import HOST, Finding, worst_first
from gradleak.sensors.memory import Memory
from gradleak.trace.lines import Line, Origin

_MOST_LEAKS = 20
# Growth that is no graph is told of once it has taken this share of the room, or of `max_growth`.
_SHARE_THAT_MATTERS = 0.1
_MANY_HANDLES = 100


class Ledger:
    """A confirmed leak stays. Any other stays only while the looks go on finding it."""

    def __init__(self, options: Options, progress: Progress, memory: Memory, unit: str) -> None:
        self.has_news = False
        self._options = options
        self._progress = progress
        self._memory = memory
        self._unit = unit
        self._by_source: dict[str, dict[str, Leak]] = {}
        self._released: dict[str, Leak] = {}

    def leaks(self) -> list[Leak]:
        return [leak for leaks in self._by_source.values() for leak in leaks.values()]

    def has_unconfirmed(self) -> bool:
        return any(not leak.is_confirmed for leak in self.leaks())

    def findings(self) -> list[Finding]:
        return self._worded([leak for leak in self.leaks() if self._is_a_finding(leak)])

    def released(self) -> list[Finding]:
        growing = {leak.culprit for leak in self.leaks()}
        return self._worded([leak for leak in self._released.values() if leak.culprit not in growing])

    def small_growth(self) -> list[str]:
        """A clause for the largest growth that is no finding."""
        left_out = [leak for leak in self.leaks() if not self._is_a_finding(leak)]
        # Nothing proves that results are results, so large ones get no all-clear either.
        left_out = [leak for leak in left_out if not leak.holder.is_result or leak.bytes_so_far >= LARGE_BYTES]
        if not left_out:
            return []
        largest = max(left_out, key=lambda leak: leak.bytes_so_far)
        size = units.size(largest.bytes_so_far)
        if largest.holder.is_result:
            return [f"{largest.culprit} had gathered {size}, which was taken for results"]
        return [f"{largest.culprit} had grown by {size} and not stopped"]

    def update(self, source: str, current: Mapping[str, Leak]) -> None:
        before = self._by_source.get(source, {})
        after = {key: replace(leak, has_stopped=True) for key, leak in before.items() if leak.is_confirmed}
        for key, leak in current.items():
            earlier = before.get(key)
            if earlier is not None and earlier.is_confirmed and not leak.is_confirmed:
                after[key] = earlier
            elif earlier is not None or len(after) < _MOST_LEAKS:
                after[key] = self._dated(leak, earlier)
        self.has_news |= _news_of(before) != _news_of(after)
        self._by_source[source] = after

    def release(self, leak: Leak) -> None:
        """Of a sawtooth's teeth, the highest is kept."""
        step = self._progress.step
        leak = replace(self._in_phase(leak), is_released=True, step=step, measured_at=step)
        earlier = self._released.get(leak.culprit)
        if earlier is None and len(self._released) < _MOST_LEAKS:
            self._released[leak.culprit] = leak
            self.has_news = True
        elif earlier is not None and leak.bytes_so_far >= earlier.bytes_so_far:
            self._released[leak.culprit] = leak

    def _in_phase(self, leak: Leak) -> Leak:
        return leak if self._progress.phase == "training" else replace(leak, phase=self._progress.phase)

    def _dated(self, leak: Leak, earlier: Leak | None) -> Leak:
        step = self._progress.step
        is_urgent = (earlier is not None and earlier.is_urgent) or self._is_urgent(leak)
        if earlier is None:
            since, suspected_at = step, None if leak.is_confirmed else step
        else:
            since, suspected_at = earlier.step if _state(earlier) == _state(leak) else step, earlier.suspected_at
        return replace(
            self._in_phase(leak), step=since, suspected_at=suspected_at, measured_at=step, is_urgent=is_urgent
        )

    def _is_urgent(self, leak: Leak) -> bool:
        if leak.is_confirmed or (leak.has_stopped and leak.holder.has_graph and not leak.holder.awaits_backward):
            return True
        # Graphs that have met no backward yet may be waiting for one, as those of an unrolled simulation are.
        is_waiting = (leak.has_unused_graphs or leak.holder.awaits_backward) and self._progress.has_backward is None
        has_lasted = self._progress.step - (leak.began_at or 0) >= self._options.patience
        if leak.kind == "retained_graph" and has_lasted and not is_waiting:
            return True
        forecast = forecast_for(leak, self._progress, self._memory)
        if forecast.steps is not None and forecast.steps_left is not None and forecast.steps < forecast.steps_left:
            return not is_waiting
        # A bound that does not fit is meant to be reached, unless the run is known to end first.
        if leak.holder.bound and leak.final_bytes is None and forecast.steps_left is None and not is_waiting:
            return True
        room = self._options.max_growth or (self._memory.headroom(leak.device != HOST) or 0) + leak.bytes_so_far
        if forecast.steps is not None and forecast.resource not in (leak.device, HOST):
            age = self._progress.step - (leak.began_at or 0)
            return age >= _SHARE_THAT_MATTERS * (age + forecast.steps)
        return leak.bytes_so_far >= _SHARE_THAT_MATTERS * room

    def _is_a_finding(self, leak: Leak) -> bool:
        """To gather results is what an evaluation is for, so there mere growth must be large, and no result."""
        if leak.is_urgent or leak.kind == "retained_graph":
            return True
        if leak.measures.may_be_garbage:
            return False  # The collector will come for it.
        if self._progress.phase in ("training", "call"):
            return not self._is_an_ensemble(leak)
        return _is_large(leak, self._progress) and not leak.holder.is_result and not self._progress.is_beside_training

    def _is_an_ensemble(self, leak: Leak) -> bool:
        """Whether the script still calls most of the models that it keeps."""
        kept = leak.holder.model_identities
        return len(kept) > 1 and 2 * len(kept & self._progress.models_in_use) > len(kept)

    def _worded(self, leaks: list[Leak]) -> list[Finding]:
        causes: dict[object, list[Leak]] = {}
        for leak in sorted(leaks, key=lambda leak: (not leak.is_confirmed, -leak.bytes_per_step)):
            causes.setdefault((leak.kind, _cause_of(leak)), []).append(leak)
        return worst_first([self._finding(_as_one(leaks)) for leaks in causes.values()])

    def _finding(self, leak: Leak) -> Finding:
        step = self._progress.step
        if leak.rates and leak.measured_at is not None:
            so_far = leak.bytes_so_far + (step - leak.measured_at) * leak.bytes_per_step
            leak = replace(leak, bytes_so_far=so_far, measured_at=step)
        finding = finding_for(leak, self._options, self._unit, forecast_for(leak, self._progress, self._memory))
        is_minor = not (leak.is_urgent or leak.kind == "retained_graph" or _is_large(leak, self._progress))
        return replace(finding, is_minor=is_minor)


def _cause_of(leak: Leak) -> object:
    """Holders that one line fills, for one caller, are one cause. So are those that one `no_grad` would empty."""
    if leak.has_unused_graphs and leak.holder.model_call is not None:
        return leak.holder.model_call
    return (leak.origin.line, *leak.origin.callers) if leak.origin else leak.culprit


def _as_one(leaks: list[Leak]) -> Leak:
    main = leaks[0]
    others = [leak.culprit for leak in leaks if leak.culprit != main.culprit]
    by_line: dict[Line, Origin] = {}
    for leak in leaks:
        for origin in leak.origins:
            by_line.setdefault(origin.line, origin)
    facts = replace(main.holder, other_paths=(*main.holder.other_paths, *others))
    return replace(main, holder=facts, origins=tuple(by_line.values()))


def _is_large(leak: Leak, progress: Progress) -> bool:
    handles = max(leak.threads_per_step, leak.other_rates.get("file descriptors", 0.0))
    return leak.bytes_so_far >= LARGE_BYTES or handles * (progress.step - (leak.began_at or 0)) >= _MANY_HANDLES


def _state(leak: Leak) -> tuple[str, bool, bool]:
    return leak.culprit, leak.is_confirmed, leak.is_repaired


def _news_of(leaks: Mapping[str, Leak]) -> dict[str, object]:
    return {key: (_state(leak), leak.origins, leak.is_urgent) for key, leak in leaks.items()}
