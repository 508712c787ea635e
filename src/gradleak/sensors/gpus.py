"""All accelerators that the process has started, as one set of figures: their sums."""

from __future__ import annotations

import math

import torch

from gradleak.clock import Clock
from gradleak.faults import Faults
from gradleak.sensors.allocator_history import AllocatorHistory, Stack
from gradleak.sensors.device import Device
from gradleak.sensors.machine import Sensors
from gradleak.sensors.pacing import Paced
from gradleak.sensors.reading import Reading

_MIB = 1024**2
_RECORDED_STEPS = 6
_MOST_RECORDED_STEPS = 200
# The default budget is never spent by less than twice this.
_GROWTH_THAT_IS_RECORDED = 8 * _MIB
_RECORDINGS_PER_CAPACITY = 8
_NVML_READINGS_PER_DOUBLING = 100
_EARLY_STEPS = 3


class Gpus:
    def __init__(self, sensors: Sensors, clock: Clock, faults: Faults, longest_cheap_wait: int) -> None:
        self._sensors = sensors
        self._faults = faults
        self._wait = longest_cheap_wait
        self._gpus: list[Device] = []
        self._device_wide = Paced(self._read_nvml, longest_cheap_wait, clock)
        self._outside = (0, math.inf)
        """The step and the level of the last reading."""
        self._outside_climbs = False
        self._history = AllocatorHistory()
        self._step = self._search_due = self._recorded_at = 0
        self._level = self._recording_level = 0.0

    @property
    def devices(self) -> list[torch.device]:
        """Those that are in use."""
        return [gpu.device for gpu in self._gpus if gpu.is_in_use]

    def add(self, device: torch.device) -> None:
        if device.type == "cuda" and device.index is None:
            return  # It is found once it has started.
        if all(gpu.device != device for gpu in self._gpus) and (allocator := self._sensors.allocator(device)):
            self._gpus.append(Device(allocator, self._sensors.nvml))

    def read(self, sample: dict[str, float], step: int, step_seconds: float, logged: bool) -> None:
        """Add the figures of a whole sample."""
        steps = step - self._step
        self._step = step
        run = self._faults.run
        if step >= self._search_due:
            self._search_due = step + (1 if step < _EARLY_STEPS else 5 * self._wait)
            for device in run("looking for GPUs in use", self._sensors.started_gpus) or ():
                self.add(device)
        if not self._gpus:
            return
        run("reading GPU memory", self._read_allocators, sample)
        if not self.devices:
            return
        if self._history.ends_at is not None or sample.get("gpu_allocated", -1) >= self._recording_level:
            run("recording GPU allocations", self._start_or_end_recording)
        if self._device_wide.is_due(steps, logged):
            sample.update(run("reading NVML", self._device_wide.read, step_seconds) or {})
            self._pace_nvml(sample.get("gpu_outside", math.inf))

    def read_levels(self, sample: dict[str, float]) -> None:
        for gpu in self._gpus:
            for name, figure in gpu.read().items():
                sample[name] = sample.get(name, 0) + figure

    def peaks(self) -> dict[str, int]:
        for device in self._sensors.started_gpus():
            self.add(device)
        for gpu in self._gpus:
            gpu.read_peak()
        return {str(gpu.device): gpu.peak.bytes for gpu in self._gpus if gpu.peak.bytes}

    def rooms(self) -> dict[str, int]:
        return {str(gpu.device): room for gpu in self._gpus if (room := gpu.room_at_peak()) is not None}

    def free(self) -> int | None:
        """None where the process uses several GPUs, as a step is measured on one."""
        in_use = [gpu for gpu in self._gpus if gpu.figures.get("gpu_allocated")]
        return in_use[0].free() if len(in_use) == 1 else None

    def last_readings(self) -> list[Reading]:
        return [(gpu.allocator.read, gpu.figures) for gpu in self._gpus]

    def longest_gap(self) -> float:
        """The steps that may pass until the next whole sample."""
        if self._history.ends_at is not None:
            return 1
        return self._device_wide.steps_until_due if self._outside_climbs else math.inf

    def worst_device(self) -> str | None:
        if len(self._gpus) > 1 and (growing := self._faults.run("reading the GPU's capacity", self._steps_left)):
            return str(min(growing, key=growing.__getitem__).device)
        return str(self._gpus[0].device) if self._gpus else None

    def headroom(self) -> float | None:
        """How much the sum can grow, as it does now, before one of the GPUs is full."""
        if len(self._gpus) > 1 and (growing := self._steps_left()):
            return min(growing.values()) * sum(gpu.rate() for gpu in growing)
        return self._gpus[0].headroom() if self._gpus else None

    def record(self, since: int, steps: int) -> None:
        """Record so many steps of the allocator's history, unless that has been done within the last `since`."""
        if self._gpus and (not self._recorded_at or self._step - self._recorded_at > since):
            self._faults.run("recording GPU allocations", self._start_recording, min(steps, _MOST_RECORDED_STEPS))

    def survivors(self) -> dict[Stack, float]:
        """For each stack, the bytes that a recorded step left on the worst GPU."""
        if not self._recorded_at or (device := self.worst_device()) is None:
            return {}
        find = self._history.survivors
        return self._faults.run("recording GPU allocations", find, torch.device(device), self._step) or {}

    def close(self) -> None:
        if self._history.ends_at is not None:
            self._faults.attempt("recording GPU allocations", self._history.stop, self._step, ())
        for gpu in self._gpus:
            gpu.close()

    def _steps_left(self) -> dict[Device, float]:
        rates = {gpu: rate for gpu in self._gpus if (rate := gpu.rate())}
        return {gpu: room / rate for gpu, rate in rates.items() if (room := gpu.headroom()) is not None}

    def _read_allocators(self, sample: dict[str, float]) -> None:
        self.read_levels(sample)
        for gpu in self._gpus:
            gpu.note(self._step)
        self._level = sample.get("gpu_allocated", 0)

    def _read_nvml(self) -> dict[str, float]:
        used = [figure for gpu in self._gpus if (figure := gpu.read_nvml()) is not None]
        outside = [gpu.outside for gpu in self._gpus if gpu.is_in_use]
        figures: dict[str, float] = {"gpu_nvml": sum(used)} if used else {}
        if outside and None not in outside:
            figures["gpu_outside"] = sum(filter(None, outside))
        return figures

    def _pace_nvml(self, outside: float) -> None:
        """No other sensor shows this memory, so while it climbs it is read often enough for the budget."""
        step, earlier = self._outside
        self._outside = self._step, outside
        self._outside_climbs = earlier < outside < math.inf
        if self._outside_climbs:
            rate = (outside - earlier) / (self._step - step)
            self._device_wide.hurry(math.ceil(max(4 * _MIB, outside / _NVML_READINGS_PER_DOUBLING) / rate))

    def _start_or_end_recording(self) -> None:
        """The peak counter may be reset or stuck, so once memory grows, a step's need is measured from the history."""
        if self._history.ends_at is None:
            grown = sum(growth.total for gpu in self._gpus if (growth := gpu.growth()))
            self._recording_level = self._level + _GROWTH_THAT_IS_RECORDED / 4
            if grown >= _GROWTH_THAT_IS_RECORDED:
                self._start_recording(_RECORDED_STEPS)
                capacity = min(gpu.allocator.capacity() or math.inf for gpu in self._gpus if gpu.figures)
                self._recording_level = self._level + min(4 * grown, capacity / _RECORDINGS_PER_CAPACITY)
        elif self._step >= self._history.ends_at:
            gpus = {gpu.device.index: gpu for gpu in self._gpus if gpu.figures}
            for index, recorded in self._history.stop(self._step, gpus).items():
                gpus[index].recording_ended(recorded)

    def _start_recording(self, steps: int) -> None:
        if self._history.ends_at is None and (devices := self.devices):
            self._history.start(devices[0], self._step, steps)
            self._recorded_at = self._step
            for gpu in self._gpus:
                gpu.recording_started()
