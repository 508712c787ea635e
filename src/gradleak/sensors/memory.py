"""All memory sensors as one sample, and the room that is left."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Container

import psutil
import torch

from gradleak.clock import Clock
from gradleak.faults import Faults
from gradleak.sensors.excursion import START_UP_SAMPLES, Excursion
from gradleak.sensors.gpus import Gpus
from gradleak.sensors.host_share import HostShare
from gradleak.sensors.machine import Sensors
from gradleak.sensors.pacing import Paced
from gradleak.sensors.peak import Peak
from gradleak.sensors.reading import Reading
from gradleak.sensors.shared import SharedMemory

_SAMPLES_PER_PEAK = 16
_CLIMBING_RATE = 768
_READINGS_PER_TREND = 20
_READINGS_PER_HEADROOM = 8


class Memory:
    def __init__(
        self, device: torch.device, sensors: Sensors, clock: Clock, faults: Faults, longest_cheap_wait: int
    ) -> None:
        self._sensors = sensors
        self._faults = faults
        self._wait = longest_cheap_wait
        self._resident = sensors.resident
        self._heap = Paced(sensors.heap, longest_cheap_wait, clock)
        self._python = Paced(sensors.python_bytes, longest_cheap_wait, clock)
        self._shared = SharedMemory(sensors.shared_bytes, clock)
        self._host_excursion = Excursion()
        self._host_peak = Peak("cpu")
        self._host_share = HostShare(sensors.local_ranks)
        self._host_room = math.inf
        """The host's headroom when it was last asked for."""
        self.gpus = Gpus(sensors, clock, faults, longest_cheap_wait)
        self.use(device)
        self._samples = 0
        self._peak_due = START_UP_SAMPLES
        self._heap_climbs = self._python_climbs = False
        self._highest_heap = 0, 0
        # Logged steps read higher than the others, so the last reading alone cannot show a climb.
        self._last_python: deque[tuple[int, int]] = deque(maxlen=2)
        self._sample: dict[str, float] = {}

    @property
    def device(self) -> str:
        """The accelerator that is watched, or "cpu". Of several, the one that its growth will fill first."""
        return self.gpus.worst_device() or self._device

    def use(self, device: torch.device) -> None:
        self._device = str(device)
        self.gpus.add(device)

    def read(self, step_seconds: float, logged: bool, is_look: bool = False, steps: int = 1) -> dict[str, float]:
        """Bytes by measure, `steps` after the last call. What cannot be measured, or is not due, is left out."""
        self._samples += steps
        sample = self._sample = {}
        run = self._faults.run
        run("reading host memory", self._read_resident)
        if self._shared.has_moved(self._resident.not_data, steps):
            run("reading shared memory", self._shared.read, step_seconds)
            if self._shared.level or "shared" in sample:
                sample["shared"] = self._shared.level
        if self._heap.is_due(steps, logged or is_look) and (
            heap := run("reading the heap", self._heap.read, step_seconds)
        ):
            sample["host_heap"] = heap
            self._pace_heap(heap)
        if self._python.is_due(steps, is_look) and (
            python := run("counting Python's objects", self._python.read, step_seconds)
        ):
            sample["python"] = python
            self._pace_python(python)
        self.gpus.read(sample, self._samples, step_seconds, logged)
        return sample

    def levels(self) -> dict[str, float]:
        """Only the sensors of every step. A fault is left to the caller."""
        self._sample = {}
        self._read_resident()
        self.gpus.read_levels(self._sample)
        return self._sample

    def longest_gap(self, is_steady: bool) -> float:
        """The steps that may pass until the next sample. Only in a steady run may a flat sensor be read late."""
        heap = self._heap.steps_until_due if self._heap_climbs or not is_steady else math.inf
        python = self._python.steps_until_due if self._python_climbs or not is_steady else math.inf
        return min(heap, python, self._shared.longest_gap, self.gpus.longest_gap())

    def last_readings(self) -> list[Reading]:
        """Of the sensors that are read on every step."""
        return [*self.gpus.last_readings(), self._resident.last_reading()]

    def recount_python(self) -> None:
        """Have the next sample count Python's objects, as the monitor has just made some."""
        self._python.hurry()

    def keep_reading(self, measures: Container[str]) -> None:
        """Findings rest on these. However slow they are to read, only new readings can tell if the growth goes on."""
        for name, sensor in (("host_heap", self._heap), ("python", self._python)):
            if name in measures:
                sensor.limit_wait(self._longest_rest(self._wait))
            else:
                sensor.limit_wait()

    def peaks(self) -> dict[str, int]:
        """The run's highest so far: resident memory for "cpu", and what torch has allocated for an accelerator."""
        self._host_peak.see(0, self._sensors.peak_rss())
        if not self._host_peak.bytes:
            self._host_peak.see(psutil.Process().memory_info().rss)
        return {"cpu": self._host_peak.bytes, **(self._faults.run("reading GPU memory", self.gpus.peaks) or {})}

    def rooms(self) -> dict[str, int]:
        """What each device had left at its peak. Call it after `peaks`."""
        below_peak = max(0, self._host_peak.bytes - psutil.Process().memory_info().rss)
        return {"cpu": max(0, self._sensors.free_host_bytes() - below_peak), **self.gpus.rooms()}

    def free_on(self, device: str) -> int | None:
        """What more tensors could have now, if every rank on this machine took as much."""
        return self._sensors.free_host_bytes() // self._sensors.local_ranks() if device == "cpu" else self.gpus.free()

    def headroom(self, on_gpu: bool, measure: str = "") -> float | None:
        """How many bytes this process can still gain before a step's peak no longer fits. None if that is unknown."""
        if on_gpu:
            return self._faults.run("reading the GPU's capacity", self.gpus.headroom)
        return self._faults.run("reading the host's capacity", self._host_headroom, measure)

    def _host_headroom(self, measure: str) -> float:
        free = self._sensors.free_host_bytes()
        share = self._host_share.of(free, self._sample.get("anonymous", 0) + self._shared.level)
        headroom = share * free - self._host_excursion.bytes
        self._host_room = max(0.0, headroom)
        if measure == "shared" and self._shared.is_mostly_files:
            in_folder = self._sensors.free_shared_bytes()
            headroom = headroom if in_folder is None else min(headroom, share * in_folder)
        return max(0.0, headroom)

    def close(self) -> None:
        self._host_peak.close()
        self._resident.close()
        self.gpus.close()

    def _pace_heap(self, level: int) -> None:
        """A heap that climbs must be read often enough to show a trend. That costs the logarithm of the steps."""
        sample, highest = self._highest_heap
        self._heap_climbs = level - highest > _CLIMBING_RATE * (self._samples - sample)
        self._heap.longest_cheap_wait = self._wait if self._heap_climbs else self._longest_rest(self._wait)
        if self._heap_climbs and self._heap.is_affordable:
            self._heap.hurry(max(self._wait, self._samples // _READINGS_PER_TREND))
        if self._heap_climbs and self._host_room < math.inf:
            # Pages that are never touched show in no other measure, and still count against `ulimit -v`.
            steps_to_full = self._host_room * (self._samples - sample) / (level - highest)
            self._heap.hurry(math.ceil(steps_to_full / _READINGS_PER_HEADROOM))
        self._highest_heap = self._samples, max(level, highest)

    def _pace_python(self, level: int) -> None:
        """Counting Python's blocks is the dearest sensor, so it is read often only while it climbs."""
        self._python_climbs = all(
            level - earlier > _CLIMBING_RATE * (self._samples - sample) for sample, earlier in self._last_python
        )
        self._python.longest_cheap_wait = self._wait if self._python_climbs else 2 * self._longest_rest(5 * self._wait)
        self._last_python.append((self._samples, level))

    def _longest_rest(self, least: int) -> int:
        """As the run gets older, a flat sensor is read no more often than its cost allows."""
        return max(least, self._samples // _READINGS_PER_TREND)

    def _read_resident(self) -> None:
        rss, self._sample["anonymous"], self._sample["mapped"] = self._resident.read()
        self._sample["host_rss"] = rss
        self._host_peak.see(rss)
        if is_due := self._samples >= self._peak_due:
            self._peak_due = self._samples + _SAMPLES_PER_PEAK
        self._host_excursion.see(rss, self._sensors.peak_rss() if is_due else None)
        if self._shared.level:
            self._sample["shared"] = self._shared.level
