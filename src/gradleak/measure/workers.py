"""Memory that belongs to child processes alone, such as loader workers."""

from __future__ import annotations

import mmap
import multiprocessing
import re
from pathlib import Path
from typing import NamedTuple

import psutil

# Reading one process takes milliseconds, and workers are alike.
_SAMPLED = 2


class Workers(NamedTuple):
    pids: frozenset[int]
    private_bytes: float
    faulted_bytes: float
    """All pages that they have ever had to fetch or copy."""


def has_workers() -> bool:
    return bool(multiprocessing.active_children())


def read_workers() -> Workers | None:
    """A forked worker's RSS stays flat while it copies its parent's pages. Only its private memory shows that."""
    pids = sorted(child.pid for child in multiprocessing.active_children() if child.pid is not None)
    readings = [reading for pid in pids[:_SAMPLED] if (reading := _read(pid))]
    if not readings:
        return None
    private, faulted = (sum(column) / len(readings) * len(pids) for column in zip(*readings))
    return Workers(frozenset(pids), private, faulted)


def _read(pid: int) -> tuple[int, int] | None:
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup")
        # Clean pages are left out: those are a mapped file's, and the kernel takes them back.
        if rollup.exists() and (dirty := re.search(r"Private_Dirty:\s+(\d+)", rollup.read_text())):
            minor_faults = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[7])
            private = int(dirty[1]) * 1024
            return private, minor_faults * mmap.PAGESIZE or private
        private = psutil.Process(pid).memory_full_info().uss
    except (OSError, psutil.Error):
        return None  # The worker has just ended.
    return (private, private) if private else None
