"""The process-wide measures, and which of them are rising."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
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
    "gpu_outside": Measure("GPU memory outside torch's allocator", True, True, 16 * KIB, 64 * MIB),
    "shared": Measure("shared and pinned memory", False, True, 16 * KIB, 64 * MIB),
    "gpu_reserved": Measure("reserved GPU memory", True, False, 64 * KIB, 128 * MIB),
    "anonymous": Measure("resident memory", False, False, 16 * KIB, 64 * MIB),
}
# Two counts, which show a leak whose bytes are lost in the noise.
_LEAST_RATES = {"stale_nodes": 0.0, "tensors": 0.02} | {name: measure.least_rate for name, measure in MEASURES.items()}
_MOST_PENDING = 32
# An epoch's last batch may be smaller than the rest, which makes two.
_VARYING_SIZES = 3
_WORKLOAD = ("nodes_created", "batch_elements")


class Trends:
    def __init__(self) -> None:
        self._floors = {name: Floor() for name in (*_LEAST_RATES, *_WORKLOAD, "mapped")}
        self._gaps: set[str] = set()
        self._batch_sizes: set[float] = set()
        self._nodes_created: float | None = None
        self._nodes_changed_at = 0
        self._pending: list[tuple[int, Mapping[str, float]]] = []

    def add(self, step: int, sample: Mapping[str, float]) -> None:
        """Samples are worked in by the batch: after a training step, the first touch of anything is slow."""
        self._pending.append((step, sample))
        if len(self._pending) >= _MOST_PENDING:
            self._work_in()

    def leave_out(self, sample: dict[str, float], measures: Iterable[str]) -> None:
        """Takes these measures out of `sample`. A trend in them survives the gap."""
        self._work_in()
        for name in measures:
            sample.pop(name, None)
            self._gaps.add(name)

    def hold(self, measures: Iterable[str], steps: int) -> None:
        """These measures of the last sample have kept their values for so many more steps."""
        floors = self.floors
        for name in floors.keys() & measures:
            floors[name].hold(steps)

    @property
    def floors(self) -> dict[str, Floor]:
        self._work_in()
        return self._floors

    def _work_in(self) -> None:
        pending, self._pending = self._pending, []
        if len(self._batch_sizes) < _VARYING_SIZES:
            self._batch_sizes.update(sample["batch_elements"] for _, sample in pending if "batch_elements" in sample)
        for step, sample in pending:
            if (created := sample.get("nodes_created")) != self._nodes_created and created is not None:
                self._nodes_created, self._nodes_changed_at = created, step
        for name, floor in self._floors.items() if pending else ():
            for step, sample in pending:
                if name in sample:
                    if name in self._gaps:
                        self._gaps.remove(name)
                        floor.bridge(step, sample[name])
                    floor.add(step, sample[name])

    def rising(self, span: int) -> dict[str, Growth]:
        floors = self.floors
        return {name: growth for name, rate in _LEAST_RATES.items() if (growth := floors[name].growth(span, rate))}

    def was_flat(self, start: int, end: int) -> bool:
        """Whether nothing that a snapshot could find has been kept since `start`."""
        floors, late = self.floors, end - (end - start) // 8
        if any(floors[name].at(late) > floors[name].at(start) for name in ("tensors", "stale_nodes")):
            return False
        # Only some steps are walked, so a branch that runs seldom may keep a graph that has no mark.
        if self._nodes_changed_at > start:
            return False
        # Bytes are judged by the later half, so that the end of start-up does not count.
        middle = (start + end) // 2
        # What a library maps for itself shows in no other measure.
        if floors["anonymous"].at(late) - floors["anonymous"].at(middle) > MEASURES["anonymous"].least_total / 4:
            return False
        # Arrays and strings show only in the heap, and in resident memory where the heap cannot be read.
        host = "host_heap" if floors["host_heap"].last_step >= late else "anonymous"
        # The snapshot at `start` left records of its own among Python's objects.
        windows = {host: (middle, late), "gpu_allocated": (middle, late), "python": (start + 1, end)}
        return all(
            floors[name].at(last) - floors[name].at(first) <= _LEAST_RATES[name] * (last - first)
            for name, (first, last) in windows.items()
        )

    def mean_rate(self, measure: str, since: int) -> float:
        return self.floors[measure].mean_rate(since)[0]

    def rate_during(self, measure: str, growth: Growth) -> float | None:
        """How a measure that may be seldom read moved while another grew. None if it saw too little of that."""
        rate, steps = self.floors[measure].mean_rate(growth.since)
        return rate if 4 * steps > growth.until - growth.since else None

    def is_expected(self, measure: str, growth: Growth, step: int) -> bool:
        """Whether the run itself accounts for it, as it fills a buffer that it had or takes larger batches."""
        return self.is_first_touch(measure, growth) or self.workload_grew(growth.since, step)

    def is_first_touch(self, measure: str, growth: Growth) -> bool:
        """Whether resident memory grows only because a buffer that was allocated up front is being filled."""
        mapped = self.floors["mapped"]
        return measure == "anonymous" and 4 * (mapped.at(growth.until) - mapped.at(growth.since)) < growth.total

    def workload_grew(self, since: int, step: int) -> bool:
        """Whether the batches themselves have been getting larger, as in a curriculum of lengths."""
        middle, late = (since + step) // 2, step - (step - since) // 5
        for floor in (self.floors[name] for name in _WORKLOAD):
            before, between, after = floor.at(since), floor.at(middle), floor.at(late)
            if before < between < after and after > 1.05 * before:
                return True
        return False

    def batches_vary(self) -> bool:
        self._work_in()
        return len(self._batch_sizes) >= _VARYING_SIZES

    def kept(self, start: int, end: int) -> float:
        """The most that any measure gained between two steps and has not given back since."""
        gains = {name: self.floors[name].at(end) - self.floors[name].at(start) for name in MEASURES}
        return max(gains["gpu_allocated"], gains["host_heap"] + gains["python"], gains["anonymous"])
