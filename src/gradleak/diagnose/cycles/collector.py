"""What Python's collector does to a Function's cycles, and so whether they pile up or make a sawtooth."""

from __future__ import annotations

import gc
from dataclasses import dataclass, replace

from gradleak.diagnose.cycles.proof import Cycle
from gradleak.report import units
from gradleak.report.finding import Finding

# The `ctx`, its attributes and its output. A cycle with more objects is collected sooner.
_LEAST_OBJECTS = 3
# A full collection waits until the old objects have grown by this share.
_FULL_COLLECTION_SHARE = 0.25


@dataclass
class Collection:
    share_freed: float
    """Of the cycles that were looked at, those that a collection would free."""
    bytes_each: float
    peak: int = 0
    """The most instances that were alive together."""
    survivors: int | None = None
    """The instances that were left by the last collection, if one has run."""
    _old_objects: int = 0

    @classmethod
    def of(cls, cycles: list[Cycle], bytes_each: float) -> Collection:
        # The loss may still hold the newest step's graph, and with it a share of the node.
        newest = max(cycle.step for cycle in cycles)
        collectable = [cycle.is_collectable for cycle in cycles if cycle.step < newest]
        return cls(sum(collectable) / len(collectable), bytes_each)

    def see(self, before: int, count: int) -> None:
        self.peak = max(self.peak, count)
        if count < before:
            self.survivors = count

    def explained(self, finding: Finding, count: int, headroom: float | None) -> Finding:
        """Call it outside `collector_paused`. It takes the forecast away where memory will not run out."""
        finding = replace(finding, bytes_so_far=count * self.bytes_each)
        if self.share_freed == 0:
            return _noted(finding, "gc.collect() cannot free this cycle while C++ owns part of it.")
        if self.share_freed < 1:
            return _noted(
                finding,
                "gc.collect() frees only the last of these cycles in each graph, as each one pins the one before.",
            )
        if not gc.isenabled() or not gc.get_threshold()[0]:
            return _noted(finding, "gc.collect() frees this cycle, but the collector is switched off.")
        height, free = self._height(finding), headroom and headroom + finding.bytes_so_far
        seen = f" It has reached {units.size(self.peak * self.bytes_each)}." if self.survivors is not None else ""
        note = f"gc.collect() frees this cycle, so memory is a sawtooth of up to about {units.size(height)}.{seen}"
        if free is not None and height >= free:
            return _noted(finding, f"{note} That is more than is free, so Python runs it too rarely.")
        share = f" That is {units.share(height, free)} of the free memory, which will not run out." if free else ""
        return _noted(replace(finding, _rates={}), note + share)

    def _height(self, finding: Finding) -> float:
        cycles = gc.get_threshold()[0] / _LEAST_OBJECTS
        if self.survivors is not None and self.survivors * self.bytes_each > 2 * finding.bytes_per_step:
            # Cycles that are in use during two collections grow old, and then wait for a full one.
            self._old_objects = self._old_objects or len(gc.get_objects())
            cycles = self._old_objects * _FULL_COLLECTION_SHARE / _LEAST_OBJECTS
        elif self.survivors is not None:
            cycles = 0
        return max(self.peak, cycles) * self.bytes_each


def _noted(finding: Finding, note: str) -> Finding:
    return replace(finding, notes=(finding.notes[0], note, *finding.notes[1:]))
