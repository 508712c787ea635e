"""Shared and pinned host memory. Neither the heap nor anonymous memory shows it."""

from __future__ import annotations

import math
import re
from pathlib import Path
from typing import Callable, NamedTuple

import torch

from gradleak.clock import Clock
from gradleak.faults import suppress
from gradleak.sensors.pacing import Paced

# A writable shared mapping that no lasting file backs. A data set that is mapped from /dev/shm is no leak.
# It starts with a newline, which is found much faster than `^`.
_MAPPING = re.compile(
    rb"\n(\w+)-(\w+) rw.s .* (/dev/shm/(?:torch_|psm_|.* \(deleted\)$)|/dev/zero|/memfd:|/SYSV)", re.MULTILINE
)
_LEAST_CHANGE = 4 * 1024**2
_READINGS_PER_DOUBLING = 64
_CHEAP_WAIT = 100


class Shared(NamedTuple):
    files: int = 0
    """In /dev/shm, as tensors from loader workers are."""
    others: int = 0


def read_shared(maps: Path = Path("/proc/self/maps")) -> Shared:
    """By the size of the mappings: a worker's tensor takes memory even if this process never touches it."""
    mappings = []
    with suppress(OSError):
        mappings = _MAPPING.findall(b"\n" + maps.read_bytes())
    pinned = _pinned_bytes()
    files = 0
    others = pinned or 0
    for start, end, name in mappings:
        size = int(end, 16) - int(start, 16)
        if name.startswith(b"/dev/shm"):
            files += size
        # CUDA's driver maps /dev/zero for pinned memory, and for much else.
        elif name != b"/dev/zero" or pinned is None:
            others += size
    return Shared(files, others)


def _pinned_bytes() -> int | None:
    """None before CUDA has started, and on a torch that does not count them."""
    stats: dict[str, dict[str, int]] = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
    # The first releases to count them called the whole pool `reserved_bytes`.
    pool = stats.get("reserved_bytes") or stats.get("allocated_bytes")
    return int(pool["current"]) if pool else None


class SharedMemory:
    """Listing the mappings takes a millisecond, so it is done only when their total size has moved."""

    def __init__(self, read: Callable[[], Shared], clock: Clock) -> None:
        self.level = 0
        self.is_mostly_files = False
        self.longest_gap = math.inf
        """While it climbs, the steps that may pass until the next sample."""
        self._paced = Paced(read, _CHEAP_WAIT, clock)
        self._mapped = self._read_at = self._highest = self._steps = 0

    def has_moved(self, mapped: int, steps: int) -> bool:
        """Batches in flight move it on every step, so only a new high is read at once."""
        if not self._mapped:
            # What is there from the start is no growth. It is counted with the first change.
            self._read_at = self._highest = mapped
        self._mapped = mapped
        self._steps += steps
        if self._steps > 2 * self.longest_gap:
            self.longest_gap = math.inf
        if abs(mapped - self._read_at) < _LEAST_CHANGE:
            return False
        is_new_high = mapped >= self._highest + max(_LEAST_CHANGE, self.level // _READINGS_PER_DOUBLING)
        return is_new_high or self._steps >= max(_CHEAP_WAIT, self._paced.steps_until_due)

    def read(self, step_seconds: float) -> None:
        found = self._paced.read(step_seconds)
        gain = sum(found) - self.level
        self.level = sum(found)
        self.is_mostly_files = found.files > found.others
        stride = max(_LEAST_CHANGE, self.level // _READINGS_PER_DOUBLING)
        self.longest_gap = math.ceil(stride * self._steps / gain) if gain > 0 else math.inf
        self._read_at = self._mapped
        self._highest = max(self._highest, self._mapped)
        self._steps = 0
