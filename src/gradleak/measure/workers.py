"""Memory that belongs to child processes alone, such as loader workers."""

from __future__ import annotations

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


def read_workers() -> Workers | None:
    """A forked worker's RSS stays flat while it copies its parent's pages. Only its private memory shows that."""
    pids = sorted(child.pid for child in multiprocessing.active_children() if child.pid is not None)
    sizes = [size for pid in pids[:_SAMPLED] if (size := _private_bytes(pid)) is not None]
    return Workers(frozenset(pids), sum(sizes) / len(sizes) * len(pids)) if sizes else None


def _private_bytes(pid: int) -> int | None:
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup")
        # Clean pages are left out: those are a mapped file's, and the kernel takes them back.
        if rollup.exists() and (dirty := re.search(r"Private_Dirty:\s+(\d+)", rollup.read_text())):
            return int(dirty[1]) * 1024
        return int(psutil.Process(pid).memory_full_info().uss) or None
    except (OSError, psutil.Error):
        return None  # The worker has just ended.
