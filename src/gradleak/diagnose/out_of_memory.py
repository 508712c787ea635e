"""What is known when a run dies of an out-of-memory error."""

from __future__ import annotations

import re
from collections import Counter

from torch.nn import Parameter

from gradleak.detect.trend import SHORTEST_SPAN
from gradleak.detect.trends import MEASURES, Trends
from gradleak.heap.census import Census, Place
from gradleak.report import units

_MESSAGE = re.compile(r"out of memory|can(no|')t allocate memory|not enough memory|bad_alloc|ALLOC_FAILED", re.I)
_HOLDERS_SHOWN = 5
_SMALLEST_SHOWN = 4096
_SHARE_THAT_MATTERS = 0.02


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, (RuntimeError, OSError)) and bool(_MESSAGE.search(str(error)))


def was_on_gpu(error: BaseException) -> bool:
    return not isinstance(error, MemoryError) and bool(re.search(r"CUDA|CUBLAS|CUDNN|HIP|MPS|XPU", str(error)))


def growth_verdict(trends: Trends, steps: int, on_gpu: bool, has_suspects: bool) -> str:
    if steps <= SHORTEST_SPAN and not has_suspects:
        return "It came too early for growth to show, so most likely one step was too large. Try a smaller batch."
    for name, growth in trends.rising(SHORTEST_SPAN).items():
        measure = MEASURES.get(name)
        if measure is None or measure.on_gpu != on_gpu or growth.total < measure.least_total:
            continue
        if has_suspects or growth.total >= _SHARE_THAT_MATTERS * trends.floors[name].at(steps):
            return (
                f"Memory had been growing: {measure.title} gained {units.size(growth.total)} since step "
                f"{growth.since}, at {units.size(growth.rate)} a step."
            )
    if has_suspects:
        return "Memory had been growing in what is named above."
    return "Memory had been flat, so one step was too large. Try a smaller batch, or look for an unusually large one."


def largest_holders(census: Census, on_gpu: bool) -> list[str]:
    sizes: Counter[str] = Counter()
    for place in census.places.values():
        sizes[_heading(place)] += int(place.size.gpu_bytes if on_gpu else place.size.host_bytes)
    least = max(_SMALLEST_SHOWN, max(sizes.values(), default=0) // 1000)
    rows = [f"  {units.size(size):>10}  {path}" for path, size in sizes.most_common(_HOLDERS_SHOWN) if size >= least]
    return [f"The largest holders on the {'GPU' if on_gpu else 'host'}:", *rows] if rows else []


def _heading(place: Place) -> str:
    above = list(place.ancestry())
    if any(issubclass(type(one.obj), Parameter) for one in above):
        return f"{above[-1].path} (parameters and gradients)"
    return next(one for one in above if not one.is_item).path
