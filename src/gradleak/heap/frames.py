"""The local variables of the code that called gradleak, as roots for a census."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType

from gradleak.diagnose.source import Running
from gradleak.heap.census import Roots
from gradleak.heap.user_code import is_library_file

_MOST_FRAMES = 4


class Callers:
    """Make it where a run starts. Call `roots` only from inside a call that the running loop has made."""

    def roots(self, own: Mapping[str, object]) -> Roots:
        frames = list(calling_frames())
        variables = {name: value for frame in reversed(frames) for name, value in locals_of(frame).items()}
        running = tuple(Running(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno) for frame in frames)
        modules = (str(frames[0].f_globals.get("__name__")),) if frames else ()
        return Roots(own, variables=variables, running=running, modules=modules)


def calling_frames() -> Iterator[FrameType]:
    """The direct caller, and the user's own frames above it."""
    frame, found = inspect.currentframe(), 0
    while frame is not None and found < _MOST_FRAMES:
        is_ours = str(frame.f_globals.get("__name__")).partition(".")[0] == "gradleak"
        if not is_ours and not (found and is_library_file(frame.f_code.co_filename)):
            found += 1
            yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> dict[str, object]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}  # A module's locals are its globals, which the census has anyway.
    snapshot = frame.f_locals
    found = dict(snapshot)
    # Before Python 3.13 the frame keeps that snapshot, and so would keep this step's tensors alive.
    # A fourth reference would be the user's own, from locals().
    if sys.version_info < (3, 13) and sys.getrefcount(snapshot) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found
