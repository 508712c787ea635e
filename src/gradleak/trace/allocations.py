"""The line behind allocations that were made while a few steps were recorded, and were never freed."""

from __future__ import annotations

import inspect
import traceback
from collections import Counter
from collections.abc import Iterable

from gradleak.heap.user_code import is_framework_file, is_standard_file
from gradleak.trace.lines import Line, Origin

# One step's own temporaries may still be alive, so a line must have left about what the leak does.
_LEAST_SHARE = 0.3

Allocation = tuple[Iterable[Line], float]
"""Its stack, innermost first, and the bytes that it has left for each step."""


def allocating_line(survivors: Iterable[Allocation], rate: float) -> Origin | None:
    """The line that accounts for a leak of `rate` bytes a step, if one does."""
    by_line: dict[Line, Counter[tuple[Line, ...]]] = {}
    for stack, size in survivors:
        lines = [line for line in stack if not (is_framework_file(line.file) or is_standard_file(line.file))]
        if lines:
            by_line.setdefault(lines[0], Counter())[tuple(lines[1:])] += round(size)
    totals = {line: sum(callers.values()) for line, callers in by_line.items()}
    # Of a leak and a buffer that each step replaces, the leak is the one whose size fits.
    fitting = [line for line, total in totals.items() if _LEAST_SHARE <= total / rate <= 1 / _LEAST_SHARE]
    if not fitting:
        return None
    line = min(fitting, key=lambda line: abs(totals[line] - rate))
    # The lines that wait for the whole run to end say nothing about the step.
    waiting = {Line(frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(inspect.currentframe())}
    callers = tuple(caller for caller in by_line[line].most_common(1)[0][0] if caller not in waiting)
    # Such a line also stands for all that the framework allocates, so its size may fit by chance.
    return Origin(line, callers, is_certain=len(fitting) == 1 and line not in waiting)
