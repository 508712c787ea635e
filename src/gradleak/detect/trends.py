"""The process-wide measures, and which of them are rising."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from gradleak.detect.trend import Floor, Growth

KIB, MIB = 1024, 1024**2


class Measure(NamedTuple):
    title: str
    on_gpu: bool
    live: bool
    """Whether it counts only memory in use, and not what an allocator keeps around it."""
    least_rate: float
    """Bytes per step below which healthy runs drift."""
    least_total: float
    """Growth that is worth a finding on its own word, with no holder to show for it."""


MEASURES = {
    "gpu_allocated": Measure("allocated GPU memory", True, True, 128, MIB),
    "host_heap": Measure("the C heap", False, True, 768, MIB),
    "python": Measure("Python objects", False, True, 768, MIB),
    "gpu_reserved": Measure("reserved GPU memory", True, False, 64 * KIB, 128 * MIB),
    "anonymous": Measure("resident memory", False, False, 16 * KIB, 64 * MIB),
}
_ONE_OBJECT_A_STEP = 40
_WORKLOAD = ("nodes_created", "batch_bytes")


class Trends:
    def __init__(self) -> None:
        self.floors = {name: Floor() for name in (*MEASURES, *_WORKLOAD, "stale_nodes")}
        self._step = 0

    def add(self, step: int, sample: Mapping[str, float]) -> None:
        floors, self._step = self.floors, step
        for name, value in sample.items():
            if name in floors:
                floors[name].add(step, value)

    def rising(self, span: int) -> dict[str, Growth]:
        least = {"stale_nodes": 0.0, **{name: measure.least_rate for name, measure in MEASURES.items()}}
        if self.floors["host_heap"].last_step < self._step - span // 5:
            # The heap is too slow to read, or cannot be. Every tensor that is kept is a Python object too.
            least["python"] = _ONE_OBJECT_A_STEP
        return {name: growth for name, rate in least.items() if (growth := self.floors[name].growth(span, rate))}

    def workload_grew(self, since: int, step: int) -> bool:
        """Whether the batches themselves have been getting larger, as in a curriculum of lengths."""
        middle, late = (since + step) // 2, step - (step - since) // 5
        for floor in (self.floors[name] for name in _WORKLOAD):
            before, between, after = floor.at(since), floor.at(middle), floor.at(late)
            if before < between < after and after > 1.05 * before:
                return True
        return False

    def kept(self, start: int, end: int) -> float:
        """The most that any measure gained between two steps and has not given back since."""
        gains = {name: self.floors[name].at(end) - self.floors[name].at(start) for name in MEASURES}
        return max(gains["gpu_allocated"], gains["host_heap"] + gains["python"], gains["anonymous"])
