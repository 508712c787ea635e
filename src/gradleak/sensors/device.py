"""One accelerator that the process uses: its figures, and how much more it can keep before a step no longer fits."""

from __future__ import annotations

import math
from collections import deque
from typing import Callable, NamedTuple

from gradleak import cuda_private
from gradleak.detect.trend import SHORTEST_SPAN, Floor, Growth
from gradleak.sensors.allocator_history import Recorded
from gradleak.sensors.excursion import START_UP_SAMPLES, Excursion
from gradleak.sensors.gpu import Allocator
from gradleak.sensors.nvml import Nvml
from gradleak.sensors.peak import Peak

# A block that is kept pins its whole segment, but the next ones fill that segment up.
_MOST_WASTE_PER_BYTE_KEPT = 32
# Segments that were taken before the growth began get pinned too.
_MOST_WASTE_PER_BYTE_TAKEN = 2
_MOST_EXPANDABLE_WASTE_PER_BYTE = 0.25
_SPLITS_KEPT = 3
_SEGMENTS_KEPT = 2
_ALLOCATIONS_KEPT = 16
# Torch carves blocks of 1 to 10 MiB from segments of this size, and smaller ones from segments of 2 MiB.
_LARGEST_SHARED_SEGMENT = 20 * 1024**2
_SEGMENT_ROUNDING = 2 * 1024**2
# A peak counter that shows less than this share of what the cache suggests has been reset, or is stuck at start-up's.
_CREDIBLE_SHARE = 1 / 8


class _Counters(NamedTuple):
    """The allocator's counters at one step. All but `level` are running totals."""

    step: int = 0
    level: int = 0
    allocated: int = 0
    taken: int = 0
    """Bytes from the driver."""
    released: int = 0
    """Bytes given back to it."""
    segments: int = 0


class Device:
    def __init__(self, allocator: Allocator, open_nvml: Callable[[str], Nvml]) -> None:
        self.allocator = allocator
        self.device = allocator.device
        self.figures: dict[str, int] = {}
        self.outside: int | None = None
        """What this process holds beside torch's allocator: its context, and libraries' own memory."""
        self.peak = Peak(str(self.device))
        self._open_nvml = open_nvml
        self._nvml: Nvml | None = None
        self._not_reserved: int | None = None
        self._allocated = Floor()
        self._outside = Floor()
        self._excursion = Excursion()
        self._recorded_excursion: int | None = None
        self._private = self._largest_request = self._highest_recorded = 0
        self._lowest = self._taken_at_start = math.inf
        self._splits: deque[int] = deque(maxlen=_SPLITS_KEPT)
        self._step = 0
        self._counters = _Counters()
        self._recent_allocations: deque[float] = deque(maxlen=_ALLOCATIONS_KEPT)
        """All bytes that a step allocated, for each of the last samples."""
        self._released_per_step = 0.0
        self._is_expandable = False
        self._segment_bytes = 1.0
        """The unit in which the allocator last took memory from the driver."""
        self._segment_sizes: deque[float] = deque(maxlen=_SEGMENTS_KEPT)
        self._passed_over = 0.0
        """The free blocks that were of no use to it then."""

    @property
    def is_in_use(self) -> bool:
        return bool(self.figures) or (self.allocator.is_pluggable and cuda_private.has_context(self.device.index))

    def read(self) -> dict[str, int]:
        figures = self.figures = self.allocator.read()
        if figures:
            self.peak.see(figures["gpu_allocated"], figures.get("gpu_peak"))
        if "gpu_peak" in figures and self._step >= START_UP_SAMPLES:
            self._excursion.see(figures["gpu_allocated"], figures["gpu_peak"])
        return figures

    def read_peak(self) -> None:
        """For the middle of a step too: it leaves the figures of the last step's end as they are."""
        if figures := self.allocator.read():
            self.peak.see(figures["gpu_allocated"], figures.get("gpu_peak"))

    def note(self, step: int) -> None:
        """Call it after `read`, for a whole sample."""
        self._step = step
        if (level := self.figures.get("gpu_allocated")) is None:
            return
        self._allocated.add(step, level)
        self._highest_recorded = max(self._highest_recorded, level)
        self._note_counters(step)
        self._splits.append(self.allocator.statistic("inactive_split_bytes", "current"))
        if step >= START_UP_SAMPLES:
            self._lowest = min(self._lowest, level)
            self._taken_at_start = min(self._taken_at_start, self._counters.taken)

    def read_nvml(self) -> int | None:
        """The bytes in use on the whole GPU. Also brings `outside` up to date."""
        if (nvml := self._opened_nvml()) is None or (reading := nvml.read()) is None:
            self.outside = None
            return None
        reserved = self.figures.get("gpu_reserved", 0)
        # Listing processes is slow, and nothing can have changed while this stays the same.
        if reading.used - reserved != self._not_reserved:
            self._not_reserved = reading.used - reserved
            own = nvml.own_bytes()
            self.outside = own - reserved if own is not None and own >= reserved else None
        if self.outside is not None:
            self._outside.add(self._step, self.outside)
            if self.allocator.is_pluggable:
                self.peak.see(self.outside)
        return reading.used

    def growth(self) -> Growth | None:
        """Of what tensors hold."""
        return self._allocated.growth(SHORTEST_SPAN)

    def rate(self) -> float:
        """Sustained growth in bytes a step, inside the allocator and outside."""
        return sum(growth.rate for growth in (self.growth(), self._outside.growth(SHORTEST_SPAN)) if growth)

    def recording_started(self) -> None:
        self._highest_recorded = self.figures.get("gpu_allocated", 0)

    def recording_ended(self, recorded: Recorded) -> None:
        self._private = recorded.private
        self._largest_request = max(self._largest_request, recorded.largest_request)
        if recorded.peak_above_end is not None:
            # What a holder released during the recording is no part of a step's need.
            excursion = recorded.peak_above_end + self.figures["gpu_allocated"] - self._highest_recorded
            self._recorded_excursion = max(self._recorded_excursion or 0, excursion)

    def headroom(self) -> float | None:
        if not self.is_in_use or (capacity := self._capacity()) is None:
            return None
        if self.allocator.is_pluggable:
            return capacity
        level = self.figures["gpu_allocated"]
        reserved = self.figures["gpu_reserved"]
        needed = level + self._step_need(capacity) + self._private
        grown = max(0, level - self._lowest)
        waste = self._waste(grown, reserved - needed)
        # A pool that fragments takes a new segment at any time, and the run ends when that one does not fit.
        margin = min(waste, self._largest_request) / 2
        if self._is_expandable:
            # Its holes are not counted, but it is steps of varying size that make them.
            variation = max(self._recent_allocations) - min(self._recent_allocations)
            margin = max(margin, min(variation / 2, self._largest_request))
        if not self._released_per_step:
            # The steps fit in what is reserved.
            waste = min(waste, max(0, reserved - needed))
            needed = min(needed, reserved)
        less_than_a_segment = max(0, capacity - reserved) % self._segment_bytes
        room = capacity - less_than_a_segment - needed - max(waste, self._passed_over) - margin
        if waste:
            # Each byte that is kept from now on will waste its share too.
            room *= grown / (grown + waste)
        return max(0.0, room)

    def free(self) -> int | None:
        """What more tensors could have now."""
        figures = self.allocator.read() if self.figures else {}
        if not figures or (capacity := self.allocator.capacity()) is None:
            return None
        if (free := self._free()) is not None:
            capacity = min(capacity, free + figures["gpu_reserved"])
        return max(0, capacity - self._private - figures["gpu_allocated"])

    def room_at_peak(self) -> int | None:
        free = self.free()
        return None if free is None else max(0, free + self.allocator.read()["gpu_allocated"] - self.peak.bytes)

    def close(self) -> None:
        self.peak.close()
        if self._nvml is not None:
            self._nvml.close()

    def _note_counters(self, step: int) -> None:
        statistic = self.allocator.statistic
        before = self._counters
        now = self._counters = _Counters(
            step,
            level=self.figures["gpu_allocated"],
            allocated=statistic("allocated_bytes", "allocated"),
            taken=statistic("reserved_bytes", "allocated"),
            released=statistic("reserved_bytes", "freed"),
            segments=statistic("segment", "allocated"),
        )
        # The user may have reset the totals.
        self._recent_allocations.append(max(0, now.allocated - before.allocated) / (step - before.step))
        self._released_per_step = max(0, now.released - before.released) / (step - before.step)
        if self._splits and now.taken > before.taken:
            self._is_expandable = now.segments == before.segments
            mean_size = (now.taken - before.taken) / max(1, now.segments - before.segments)
            # What is kept may pin the segments of large activations, which are then replaced one after another.
            # A segment of about a step's growth is that growth itself, which the rate already counts.
            kept_per_step = (now.level - before.level) / (step - before.step)
            self._segment_sizes.append(mean_size if mean_size > kept_per_step + _SEGMENT_ROUNDING else 0)
            is_repeated = len(self._segment_sizes) == _SEGMENTS_KEPT and not self._is_expandable
            repeated = min(self._segment_sizes) if is_repeated else 0
            self._segment_bytes = max(repeated, min(mean_size, _LARGEST_SHARED_SEGMENT))
            self._passed_over = min(self._splits[-1], _LARGEST_SHARED_SEGMENT / 2)

    def _opened_nvml(self) -> Nvml | None:
        if self._nvml is None and self.is_in_use and (uuid := self.allocator.uuid()):
            self._nvml = self._open_nvml(uuid)
        return self._nvml

    def _capacity(self) -> int | None:
        """What the allocator could hold now, beside contexts, libraries and other jobs."""
        capacity = self.allocator.capacity()
        free = self._free()
        if capacity is None or free is None:
            return capacity
        return min(capacity, free + self.figures.get("gpu_reserved", 0))

    def _free(self) -> int | None:
        if (nvml := self._opened_nvml()) and (reading := nvml.read()):
            return reading.free
        # Asking the driver would start a context on a GPU that has none.
        return self.allocator.free() if self.figures.get("gpu_reserved") else None

    def _waste(self, grown: float, spare: float) -> float:
        """Free blocks in a segment that is partly in use cannot go back to the driver.

        They are lost only if the steps cannot use them, which shows as new segments beyond what the growth needs.

        Args:
            spare: What is reserved beyond the needs of a step.
        """
        if self._is_expandable:
            # Torch does not count the free blocks of an expandable segment. Whole pages of them can go back.
            return max(0.0, min(spare - self._segment_bytes, _MOST_EXPANDABLE_WASTE_PER_BYTE * grown))
        split = min(self._splits, default=0)
        taken_in_their_place = self._counters.taken - self._taken_at_start - grown
        most = min(_MOST_WASTE_PER_BYTE_TAKEN * taken_in_their_place, _MOST_WASTE_PER_BYTE_KEPT * grown)
        return max(0.0, min(split, most))

    def _step_need(self, capacity: int) -> float:
        """How far a step climbs above the level at its end."""
        counted = self._excursion.bytes
        if self._recorded_excursion is not None:
            return max(counted, self._recorded_excursion)
        # A step takes no more than the cache, nor than all that it allocates. Both can be far too high, and a run
        # that fits must not look as if it had no room at all.
        cached = self.figures["gpu_reserved"] - self.figures["gpu_allocated"] + self._released_per_step
        free_at_start = capacity - min(self._lowest, self.figures["gpu_allocated"])
        allocated = self._recent_allocations[-1] if self._recent_allocations else 0
        bound = min(cached, allocated or math.inf, free_at_start / 2)
        return counted if counted >= _CREDIBLE_SHARE * bound else bound
