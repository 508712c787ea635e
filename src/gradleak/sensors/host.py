"""This process's host memory: resident pages, the C heap and Python's small objects."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
from functools import cache, partial
from typing import Callable

import psutil
import torch

from gradleak.faults import suppress
from gradleak.sensors.reading import Reading

if sys.platform != "win32":
    import resource

# pymalloc counts blocks, not bytes. They run from 16 to 512 bytes, and most are small.
BYTES_PER_BLOCK = 56
_STATM_BYTES = 128
_WOBBLE = 48 * 1024
# Below malloc's threshold for mmap, which freeing a larger block would raise for the whole process.
_PROBE_BYTES = 64 * 1024
_PROBE_TRIES = 5
# These are never touched, so they take no memory.
_LARGE_BLOCK = 2 * 1024**2
_LARGE_BLOCKS = 16


class Resident:
    """RSS, the part of it that no file backs (a memory-mapped data set is no leak), and the size of all data."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._text = b""
        self._figures = (0, 0, 0)
        self.not_data = 0
        """The size of all other mappings at the last reading. It changes whenever shared memory is mapped."""
        self._statm: int | None = None
        with suppress(OSError):
            # A tenth of psutil's cost, on a path that runs every batch.
            self._statm = os.open("/proc/self/statm", os.O_RDONLY)

    def read(self) -> tuple[int, int, int]:
        if self._statm is None:
            rss = self._process.memory_info().rss
            self._figures = rss, rss, rss
        elif (text := os.pread(self._statm, _STATM_BYTES, 0)) != self._text:
            size, pages, shared, _, _, data, _ = text.split()
            self.not_data = (int(size) - int(data)) * mmap.PAGESIZE
            rss = int(pages) * mmap.PAGESIZE
            self._figures = rss, rss - int(shared) * mmap.PAGESIZE, int(data) * mmap.PAGESIZE
            self._text = text
        return self._figures

    def last_reading(self) -> Reading:
        if self._statm is None:
            return self.read, self._figures
        return partial(self._has_moved, self._figures, self.not_data), False

    def _has_moved(self, figures: tuple[int, ...], not_data: int) -> bool:
        """malloc takes a few pages and gives them back all the time. A slow climb shows in the heap."""
        assert self._statm is not None
        if os.pread(self._statm, _STATM_BYTES, 0) == self._text:
            return False
        now = self.read()
        is_near = all(abs(level - before) < _WOBBLE for level, before in zip(now, figures))
        return not (is_near and self.not_data == not_data)

    def close(self) -> None:
        if self._statm is not None:
            os.close(self._statm)
            self._statm = None


class _MallInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


def _bytes_in_use(info: _MallInfo) -> int:
    return int(info.uordblks + info.hblkhd)


@cache
def _mallinfo_that_sees_tensors() -> Callable[[], _MallInfo] | None:
    """None without glibc, and where tensors come from another allocator, as from mimalloc on aarch64."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if mallinfo is None:
        return None
    mallinfo.restype = _MallInfo
    # Other threads move the figure too, so it must move by just this block, in one of a few tries.
    for _ in range(_PROBE_TRIES):
        before = _bytes_in_use(mallinfo())
        # A storage is made without the dispatcher, so no tracer or mode of the user's sees it.
        storage = torch.UntypedStorage(_PROBE_BYTES)
        gain = _bytes_in_use(mallinfo()) - before
        del storage
        if abs(gain - _PROBE_BYTES) < _PROBE_BYTES / 8:
            return mallinfo  # type: ignore[no-any-return]
    return None


class Heap:
    """Bytes in use from glibc's malloc. There is no reading unless that includes the CPU tensors."""

    def __init__(self) -> None:
        self._mallinfo = _mallinfo_that_sees_tensors()

    def read(self) -> int | None:
        return None if self._mallinfo is None else _bytes_in_use(self._mallinfo())

    def read_mapped(self) -> int | None:
        """The bytes of private, writable mappings that malloc has not made."""
        if self._mallinfo is None or not (info := self._mallinfo()).arena:
            return None
        return int(psutil.Process().memory_info().data - info.arena - info.hblkhd)


def unused_heap() -> int:
    """The bytes that malloc has kept of what was freed."""
    mallinfo = _mallinfo_that_sees_tensors()
    return 0 if mallinfo is None else int(mallinfo().fordblks)


def heap_takes_tensors() -> bool:
    """Whether malloc puts large blocks in its heap, as glibc does unless its threshold for mmap has been fixed."""
    if (mallinfo := _mallinfo_that_sees_tensors()) is None:
        return False
    # A hole may take the first few, whatever the threshold is.
    blocks = [torch.UntypedStorage(_LARGE_BLOCK) for _ in range(_LARGE_BLOCKS)]
    blocks.clear()  # This raises a threshold that can move, as freeing any such tensor does.
    mapped = mallinfo().hblks
    blocks = [torch.UntypedStorage(_LARGE_BLOCK - mmap.PAGESIZE) for _ in range(_LARGE_BLOCKS)]
    is_mapped = mallinfo().hblks > mapped
    del blocks
    return not is_mapped


def python_bytes() -> int | None:
    """An estimate of the small Python objects, which the heap does not show."""
    return sys.getallocatedblocks() * BYTES_PER_BLOCK or None


def peak_rss() -> int:
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    # This is far cheaper than the file, but it starts from the size of the process that launched this one.
    if (peak := _max_rss()) > _FIRST_MAX_RSS:
        return peak
    with suppress(OSError), open("/proc/self/status", "rb") as status:
        for line in status:
            if line.startswith(b"VmHWM:"):
                return int(line.split()[1]) * 1024
    return peak


def _max_rss() -> int:
    if sys.platform == "win32":
        return 0
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


_FIRST_MAX_RSS = _max_rss()
