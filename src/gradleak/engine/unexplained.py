"""Growth that no candidate accounts for: when it deserves a finding, and what can be said of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from gradleak import torch_private
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES, Trends
from gradleak.engine.holders import Holders
from gradleak.engine.look import Candidate, Look
from gradleak.engine.unreachable import Unreachable
from gradleak.explain.leak import Cause, Leak, MeasureFacts, at_lines
from gradleak.heap.collector import full_collections, share_of_old_garbage
from gradleak.heap.snapshot import Snapshot
from gradleak.report.finding import HOST
from gradleak.sensors.memory import Memory
from gradleak.trace import by_name
from gradleak.trace.allocations import allocating_line
from gradleak.trace.lines import Line, Origin
from gradleak.trace.native import NativeSearch

EXPLAINING_SHARE = 0.25
_SLOWEST_SHARE = 0.3
_MUCH_GARBAGE = 0.25
_NATIVE_MEASURES = ("host_heap", "python", "anonymous")
_CULPRITS = {
    "gpu_allocated": "GPU tensors held outside Python",
    "gpu_reserved": "GPU fragmentation",
    "gpu_outside": "GPU memory outside torch's allocator",
    "shared": "shared or pinned memory",
    "python": "Python objects held by a library",
}
_ON_HOST = "host memory with no holder"
_GARBAGE = "garbage that waits for a full collection"
# Which of these a finding gets depends on how far the search has come, so `ignore` takes any of them for all.
_HOST_CULPRITS = (_ON_HOST, _GARBAGE, "native memory", "heap fragmentation", "native memory or heap fragmentation")


class Unexplained:
    def __init__(
        self,
        patience: int,
        trends: Trends,
        memory: Memory,
        holders: Holders,
        unreachable: Unreachable,
        native: NativeSearch,
    ) -> None:
        self._patience = patience
        self._trends = trends
        self._memory = memory
        self._holders = holders
        self._unreachable = unreachable
        self._native = native
        self._fastest: dict[str, Growth] = {}
        self._reported: set[str] = set()
        self._unknown_size_grew_at = 0
        self._collections = full_collections()
        self._collected_after = 0
        """The last look before the last full collection."""
        self._has_garbage = False
        self._garbage_due = 0

    def observe(self, snapshot: Snapshot, look: Look, candidates: Sequence[Candidate]) -> list[Leak]:
        if any(candidate.is_size_unknown for candidate in candidates):
            self._unknown_size_grew_at = look.step
        if (collections := full_collections()) != self._collections:
            self._collections = collections
            self._collected_after = look.interval.start
            self._garbage_due = 0
        earlier, self._reported = self._reported, set()
        leaks = []
        for name, growth in look.rising_bytes().items():
            # A holder that has gained once or twice is no reason to withdraw a finding.
            known = [candidate for candidate in candidates if not (name in earlier and candidate.rise.is_young)]
            if (
                look.has_function_cycles
                or self.is_explained(known, name, growth, look)
                or self._is_benign(name, growth, look)
            ):
                continue
            if self._is_due(name, growth, look) or name in earlier:
                self._reported.add(name)
                leaks.append(self.describe(name, growth, snapshot, look))
        self._memory.keep_reading(self._reported)
        return leaks

    def is_explained(self, candidates: Sequence[Candidate], measure: str, growth: Growth, look: Look) -> bool:
        if look.share_explained(candidates, measure, growth) >= EXPLAINING_SHARE:
            return True
        # A holder that has since filled up is no candidate any more, but its part of the growth is still its own.
        return 2 * self._holders.gained_since(growth.since).on(MEASURES[measure].on_gpu) >= growth.total

    def describe(self, measure: str, growth: Growth, snapshot: Snapshot | None, look: Look) -> Leak:
        on_gpu = MEASURES[measure].on_gpu
        facts = self._facts(measure, growth, snapshot, look)
        leak = Leak(
            Cause.NO_HOLDER,
            kind="tensor_growth" if on_gpu else "host_growth",
            culprit=_CULPRITS.get(measure, "heap fragmentation" if facts.is_heap_flat else _ON_HOST),
            aliases=_HOST_CULPRITS if measure in _NATIVE_MEASURES else (),
            measures=facts,
            device=self._memory.device if on_gpu else HOST,
            bytes_per_step=growth.rate,
            began_at=growth.since,
            bytes_so_far=growth.total,
        )
        if not on_gpu and torch_private.profiler_is_recording():
            codes = list(snapshot.code.values()) if snapshot else []
            origin = by_name.chosen(by_name.mentions(codes, "profile"), by_name.mentions(codes, "PyTorchProfiler"))
            return replace(leak, cause=Cause.PROFILER, culprit="torch.profiler", **at_lines(origin))
        if facts.may_be_garbage:
            return replace(leak, culprit=_GARBAGE)
        if measure == "gpu_allocated":
            return replace(leak, **at_lines(self._line_in_gpu_history(growth.rate)))
        if measure in _NATIVE_MEASURES and (found := self._native.found):
            if not facts.was_search_complete or facts.has_growing_tensors:
                return replace(leak, **at_lines(found.origin))  # What the line allocates may have a holder after all.
            return replace(
                leak, cause=Cause.NATIVE_LINE, culprit="native memory", **at_lines(found.origin, found.other)
            )
        return leak

    def _line_in_gpu_history(self, rate: float) -> Origin | None:
        survivors = self._memory.gpus.survivors().items()
        return allocating_line((([Line(*frame) for frame in stack], size) for stack, size in survivors), rate)

    def _facts(self, measure: str, growth: Growth, snapshot: Snapshot | None, look: Look) -> MeasureFacts:
        flat = [name for name in MEASURES if self._trends.floors[name].at(0) and name not in (measure, *look.rising)]
        # A heap that is slow to read shows no trend, whatever it does.
        heap_rate = self._trends.rate_during("host_heap", growth)
        is_heap_flat = measure != "host_heap" and heap_rate is not None and 4 * heap_rate < growth.rate
        return MeasureFacts(
            measure=measure,
            also_rising=tuple(name for name in MEASURES if name in look.rising and name != measure),
            flat=tuple(name for name in flat if name != "host_heap" or is_heap_flat),
            is_heap_flat=is_heap_flat,
            has_stale_nodes="stale_nodes" in look.rising,
            batches_vary=self._trends.batches_vary(),
            was_searched=snapshot is not None,
            was_search_complete=snapshot is not None and snapshot.is_complete,
            has_growing_tensors=self._unreachable.has_growing_tensors,
            may_be_garbage=self._may_be_garbage(measure, growth, look),
        )

    def _may_be_garbage(self, measure: str, growth: Growth, look: Look) -> bool:
        """Beside torch's many objects a full collection is rare, and what closed figures keep looks like a leak."""
        has_survived = growth.since < self._collected_after
        if measure not in _NATIVE_MEASURES or "python" not in look.rising or has_survived:
            return False
        if look.step >= self._garbage_due:
            self._has_garbage = share_of_old_garbage() >= _MUCH_GARBAGE
            self._garbage_due = 2 * look.step
        return self._has_garbage

    def _is_due(self, measure: str, growth: Growth, look: Look) -> bool:
        """Whether it is large and old enough, and has been searched for. Meanwhile its line is looked for."""
        step = look.step
        if measure == "gpu_allocated":
            # Every fifth of a trend's span has a gain, so a quarter is enough to see one.
            self._memory.gpus.record(since=step - growth.since, steps=growth.span // 4)
        missing = MEASURES[measure].least_total - growth.total
        due = max(growth.since + self._patience, step + missing / growth.rate)
        # A measure that is seldom read may still show what a holder of graphs added before it was full.
        is_a_holders = growth.until - growth.span < self._unknown_size_grew_at
        is_outdated = look.progress.ended or is_a_holders or self._holders.have_released(growth)
        has_searched = self._unreachable.has_searched_twice_since(growth.since)
        is_settled = has_searched and not self._unreachable.is_busy
        if has_searched and missing <= 0 and not is_outdated and self._may_be_native(measure, look):
            heap_rate = self._trends.rate_during("host_heap", growth)
            is_mapped = measure == "anonymous" and heap_rate is not None and 4 * heap_rate < growth.rate
            self._native.ask(growth.rate, step, is_mapped)
            # No search for a holder can outweigh a line that was seen to leak it.
            is_settled |= self._native.found is not None and self._native.found.origin.is_certain
        if due <= step and is_settled and not is_outdated:
            return True
        look.again_at(max(due, step + self._patience / 4, step + (step - growth.since) / 4))
        return False

    def _may_be_native(self, measure: str, look: Look) -> bool:
        # One leak often shows in several measures, and the heap shows it best.
        is_best = measure == "host_heap" or (measure in _NATIVE_MEASURES and "host_heap" not in look.rising)
        return is_best and not self._unreachable.has_growing_tensors

    def _is_benign(self, measure: str, growth: Growth, look: Look) -> bool:
        fastest = self._fastest.get(measure)
        if fastest is None or growth.rate > fastest.rate or growth.since > fastest.until:
            fastest = self._fastest[measure] = growth
        # A cache that is filling up slows down, and then shows only in ever longer windows.
        if growth.rate < _SLOWEST_SHARE * fastest.rate or look.step - growth.until > 4 * growth.span:
            return True
        return self._trends.is_expected(measure, growth, look.step)
