"""All memory sensors as one sample, and the room that is left."""

from __future__ import annotations

import math

import torch

from gradleak.clock import Clock
from gradleak.faults import Faults
from gradleak.measure.nvml import Nvml
from gradleak.measure.pacing import Paced
from gradleak.measure.reading import Reading
from gradleak.measure.sensors import Sensors

# A peak set this early belongs to start-up: loading data, or a search for the batch size.
_START_UP_SAMPLES = 2
_SAMPLES_PER_PEAK = 16
_CLIMBING_RATE = 768
_READINGS_PER_TREND = 20


class _Excursion:
    """How far a step climbs above the level at its end, learnt from a peak counter that is never reset."""

    def __init__(self) -> None:
        self.bytes = self._highest = 0.0
        self._peak: float | None = None

    def see(self, level: float, peak: float | None) -> None:
        if level > self._highest:
            self._highest = level
        if peak is None:
            return
        # Measured from the highest level since the last look: what a holder has just released is no excursion.
        if self._peak is not None and peak != self._peak:
            self.bytes = peak - self._highest
        # A level that has climbed since leaves less under the same peak.
        self.bytes = max(0.0, min(self.bytes, peak - level))
        self._peak, self._highest = peak, level


class Memory:
    def __init__(
        self, device: torch.device, sensors: Sensors, clock: Clock, faults: Faults, longest_cheap_wait: int
    ) -> None:
        self._sensors, self._clock, self._faults = sensors, clock, faults
        self._wait = longest_cheap_wait
        self._resident = sensors.resident
        self._heap = Paced(sensors.heap, longest_cheap_wait, clock)
        self._python = Paced(sensors.python_bytes, longest_cheap_wait, clock)
        self.use(device)
        self._nvml: Nvml | None = None
        self._device_wide: Paced[None] | None = None
        self._gpu_capacity: int | None = None
        self._gpu_unclaimed = 0.0
        self._host_excursion, self._gpu_excursion = _Excursion(), _Excursion()
        self._samples = 0
        self._peak_due = _START_UP_SAMPLES
        self._heap_climbs = self._python_climbs = False
        self._gpu_figures: dict[str, int] | None = None
        self._last_python = self._highest_heap = 0, 0
        self._sample: dict[str, float] = {}

    def use(self, device: torch.device) -> None:
        """Call it before any sample of an accelerator has been taken."""
        self.device, self._allocator = str(device), self._sensors.allocator(device)

    def read(self, step_seconds: float, logged: bool, is_review: bool = False, steps: int = 1) -> dict[str, float]:
        """Bytes by measure, `steps` after the last call. What cannot be measured, or is not due, is left out."""
        self._samples += steps
        sample = self._sample = {}
        run = self._faults.run
        run("reading host memory", self._read_resident)
        if self._heap.is_due(steps, logged or is_review) and (
            heap := run("reading the heap", self._heap.read, step_seconds)
        ):
            sample["host_heap"] = heap
            self._pace_heap(heap)
        if self._python.is_due(steps, is_review) and (
            python := run("counting Python's objects", self._python.read, step_seconds)
        ):
            sample["python"] = python
            self._pace_python(python)
        if self._allocator is not None:
            run("reading GPU memory", self._read_allocator)
        if self._device_wide is not None and self._device_wide.is_due(steps, logged):
            run("reading NVML", self._device_wide.read, step_seconds)
        return sample

    def levels(self) -> dict[str, float]:
        """Only the sensors of every step. A fault is left to the caller."""
        self._sample = {}
        self._read_resident()
        if self._allocator is not None:
            self._read_allocator()
        return self._sample

    def longest_gap(self, is_steady: bool) -> float:
        """The steps that may pass until the next sample. Only in a steady run may a flat sensor be read late."""
        heap = self._heap.steps_until_due if self._heap_climbs or not is_steady else math.inf
        return min(heap, self._python.steps_until_due) if self._python_climbs or not is_steady else heap

    def last_readings(self) -> list[Reading]:
        """Of the sensors that are read on every step."""
        gpu = [] if self._allocator is None else [(self._allocator.read, self._gpu_figures)]
        return [*gpu, self._resident.last_reading()]

    def recount_python(self) -> None:
        """Have the next sample count Python's objects, as the monitor has just made some."""
        self._python.hurry()

    def headroom(self, on_gpu: bool) -> float | None:
        """Bytes that are free above a step's peak, or None where that is unknown."""
        if not on_gpu:
            free = self._faults.run("reading the host's capacity", self._sensors.free_host_bytes)
            return None if free is None else max(0.0, free - self._host_excursion.bytes)
        if not self._gpu_capacity or "gpu_allocated" not in self._sample:
            return None
        capacity = min(self._gpu_capacity, self._gpu_unclaimed or self._gpu_capacity)
        return max(0.0, capacity - self._sample["gpu_allocated"] - self._gpu_excursion.bytes)

    def close(self) -> None:
        self._resident.close()
        if self._nvml is not None:
            self._nvml.close()

    def _pace_heap(self, level: int) -> None:
        """A heap that climbs must be read often enough to show a trend. That costs the logarithm of the steps."""
        sample, highest = self._highest_heap
        self._heap_climbs = level - highest > _CLIMBING_RATE * (self._samples - sample)
        self._heap.longest_cheap_wait = self._wait if self._heap_climbs else self._longest_rest(self._wait)
        if self._heap_climbs and self._heap.is_affordable:
            self._heap.hurry(max(self._wait, self._samples // _READINGS_PER_TREND))
        self._highest_heap = self._samples, max(level, highest)

    def _pace_python(self, level: int) -> None:
        """Counting Python's blocks is the dearest sensor, so it is read often only while it climbs."""
        sample, earlier = self._last_python
        self._python_climbs = level - earlier > _CLIMBING_RATE * (self._samples - sample)
        self._python.longest_cheap_wait = self._wait if self._python_climbs else self._longest_rest(5 * self._wait)
        self._last_python = self._samples, level

    def _longest_rest(self, least: int) -> int:
        """As the run gets older, a flat sensor is read no more often than its cost allows."""
        return max(least, self._samples // _READINGS_PER_TREND)

    def _read_resident(self) -> None:
        rss, self._sample["anonymous"], self._sample["mapped"] = self._resident.read()
        self._sample["host_rss"] = rss
        if is_due := self._samples >= self._peak_due:
            self._peak_due = self._samples + _SAMPLES_PER_PEAK
        self._host_excursion.see(rss, self._sensors.peak_rss() if is_due else None)

    def _read_allocator(self) -> None:
        assert self._allocator is not None
        figures = self._gpu_figures = self._allocator.read()
        self._sample.update(figures)
        if "gpu_peak" in figures and self._samples >= _START_UP_SAMPLES:
            self._gpu_excursion.see(figures["gpu_allocated"], figures["gpu_peak"])
        if figures and self._gpu_capacity is None:
            self._gpu_capacity = self._allocator.capacity() or 0
            if uuid := self._allocator.uuid():
                self._nvml = self._sensors.nvml(uuid)
                self._device_wide = Paced(self._read_nvml, self._wait, self._clock)

    def _read_nvml(self) -> None:
        if self._nvml is not None and (reading := self._nvml.read()):
            self._sample["gpu_nvml"] = reading.used
            if "gpu_reserved" in self._sample:
                # The most ever on offer, so that another job's growth cannot spend this run's budget.
                self._gpu_unclaimed = max(self._gpu_unclaimed, reading.free + self._sample["gpu_reserved"])
