"""How much more host memory this process can take: the least that the machine, its cgroups and its limits allow.

Swap is not counted. Resident memory stops growing once it swaps, so a leak would be out of sight from there on.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from gradleak.faults import suppress

# Version 1 writes "no limit" as the largest number of bytes.
_NO_LIMIT_IN_V1 = 2**62


def free_host_bytes() -> int:
    return max(0, min([psutil.virtual_memory().available, *free_in_cgroups(), *_free_under_rlimits()]))


def free_in_cgroups(
    membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    for folder, version in cgroup_folders(membership, mount):
        if (free := free_in_cgroup(folder, version)) < math.inf:
            yield int(free)


def cgroup_folders(membership: Path, mount: Path) -> Iterator[tuple[Path, int]]:
    """Each with its version of cgroups, from the process's own group outwards."""
    for line in _lines(membership):
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        # A limit on any ancestor binds too, and a container sees its own group at the mount itself.
        for part in (group, *group.parents):
            yield (mount / "memory" / part, 1) if controllers else (mount / part, 2)


def free_in_cgroup(folder: Path, version: int) -> float:
    return _free_in_v1(folder) if version == 1 else _free_in_v2(folder)


def _free_in_v2(folder: Path) -> float:
    # Nothing is killed at memory.high, but a process that cannot get back below it is slowed to a standstill.
    limit = min(_number(folder / "memory.max", math.inf), _number(folder / "memory.high", math.inf))
    if limit == math.inf:
        return limit
    stat = _statistics(folder)
    # The kernel takes these back before it kills anything. `file` would include shared memory, which stays.
    reclaimable = sum(stat.get(key, 0) for key in ("active_file", "inactive_file", "slab_reclaimable"))
    return limit - _number(folder / "memory.current") + reclaimable


def _free_in_v1(folder: Path) -> float:
    stat = _statistics(folder)
    # The second is the least limit of all ancestors, which a container cannot see.
    limit = min(_number(folder / "memory.limit_in_bytes", math.inf), stat.get("hierarchical_memory_limit", math.inf))
    if limit >= _NO_LIMIT_IN_V1:
        return math.inf
    free = limit - _number(folder / "memory.usage_in_bytes")
    # Memory and swap together have a limit too.
    with_swap = _number(folder / "memory.memsw.limit_in_bytes", math.inf)
    free = min(free, with_swap - _number(folder / "memory.memsw.usage_in_bytes"))
    # Version 1 does not say how much of a group's kernel memory is cache. It is no more than the whole machine's.
    slab = min(_number(folder / "memory.kmem.usage_in_bytes"), _reclaimable_slab())
    return free + stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0) + slab


def _reclaimable_slab() -> int:
    for line in _lines(Path("/proc/meminfo")):
        if line.startswith("SReclaimable:"):
            return int(line.split()[1]) * 1024
    return 0


def _statistics(folder: Path) -> dict[str, int]:
    return {key: int(value) for key, value in map(str.split, _lines(folder / "memory.stat"))}


def _number(file: Path, default: float = 0) -> float:
    """`default` if there is no such file, or if it says "max"."""
    text = "".join(_lines(file))
    return int(text) if text.isdigit() else default


def _lines(file: Path) -> list[str]:
    with suppress(OSError):
        return file.read_text().splitlines()
    return []


def _free_under_rlimits() -> Iterator[int]:
    if sys.platform == "linux":
        process = psutil.Process()
        used = process.memory_info()
        for limit, in_use in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (allowed := process.rlimit(limit)[0]) != psutil.RLIM_INFINITY:
                yield allowed - in_use
