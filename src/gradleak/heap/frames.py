"""The local variables of running functions, read without changing what those functions see."""

from __future__ import annotations

import ctypes
import inspect
import sys
import threading
import traceback
from collections.abc import Container, Iterator, Mapping
from concurrent.futures import thread as pool_threads
from itertools import islice
from types import CodeType, CoroutineType, FrameType
from typing import Any

from gradleak.heap.objects import is_own_module
from gradleak.heap.roots import Roots, Running
from gradleak.heap.user_code import is_library_file

_MOST_FRAMES = 16
_MOST_THREADS = 64
# These stand between a loop and gradleak, and their `self` would hide the user's.
_FRAMEWORKS = frozenset(
    {
        "accelerate",
        "deepspeed",
        "gradleak",
        "lightning",
        "lightning_fabric",
        "pytorch_lightning",
        "torch",
        "transformers",
    }
)
# Before Python 3.13, reading `f_locals` copies the variables into a dict that the frame keeps, and `locals()` returns.
_COPIES_LOCALS = sys.version_info < (3, 13)


def roots_of_caller(own: Mapping[str, object]) -> Roots:
    """For a loop that has no framework. Its package counts as the user's, even if it is installed."""
    modules = tuple(str(frame.f_globals.get("__name__")) for frame in calling_frames()[:1])
    return Roots(own, running=running_functions(), modules=modules)


def calling_frames() -> list[FrameType]:
    """The direct caller, and the user's own frames above it."""
    found: list[FrameType] = []
    for frame in frames_from(inspect.currentframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _FRAMEWORKS:
            continue
        if not found or not is_library_file(frame.f_code.co_filename):
            found.append(frame)
    return found[:_MOST_FRAMES]


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    """This frame, and then each of its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def running_functions(with_libraries: bool = False) -> tuple[Running, ...]:
    """Those of this thread, and then those of other threads and tasks, each outermost first."""
    if with_libraries:
        frames = [frame for frame in frames_from(inspect.currentframe()) if not _is_ours(frame)]
    else:
        frames = calling_frames()
    found = [Running(frame.f_code, frame.f_lineno, locals_of(frame)) for frame in reversed(frames)]
    for innermost in other_threads_frames()[:_MOST_THREADS]:
        for frame in reversed(list(frames_from(innermost))):
            is_wanted = with_libraries or not is_library_file(frame.f_code.co_filename)
            if is_wanted and not _is_ours(frame) and _is_safe_in_other_thread(frame):
                found.append(Running(frame.f_code, frame.f_lineno, _copy_of_locals(frame, None), is_other_thread=True))
    for frame in islice(_waiting_coroutines(), _MOST_THREADS):
        if not is_library_file(frame.f_code.co_filename) and _is_safe_in_other_thread(frame):
            found.append(Running(frame.f_code, frame.f_lineno, _copy_of_locals(frame, None), is_other_thread=True))
    return tuple(found)


def _waiting_coroutines() -> Iterator[FrameType]:
    """An asyncio task that waits is like a thread, but it is on no stack."""
    registries = vars(sys.modules["asyncio.tasks"]) if "asyncio.tasks" in sys.modules else {}
    # `asyncio.all_tasks` needs the loop, which may be another thread's. The set was renamed in Python 3.12.
    tasks = registries.get("_scheduled_tasks") or registries.get("_all_tasks")
    for reference in list(getattr(tasks, "data", ())):
        task = reference()
        coroutine = task.get_coro() if type(task) is registries["Task"] else None
        while type(coroutine) is CoroutineType and not coroutine.cr_running and coroutine.cr_frame is not None:
            yield coroutine.cr_frame
            coroutine = coroutine.cr_await


def other_threads_frames() -> list[FrameType]:
    """The innermost frame of each other thread."""
    frames = sys._current_frames()
    # This function's own frame would close a cycle through its variable.
    frames.pop(threading.get_ident(), None)
    return list(frames.values())


def has_other_working_threads() -> bool:
    """Whether another thread runs the user's code, or waits in a pool to do so."""
    for innermost in other_threads_frames():
        for frame in frames_from(innermost):
            file = frame.f_code.co_filename
            if not is_library_file(file) or file == pool_threads.__file__:
                return True
    return False


def running_frames() -> list[FrameType]:
    """Those of all threads, but for the caller's own, which would close a cycle through its variable."""
    return [frame for top in (sys._getframe(2), *other_threads_frames()) for frame in frames_from(top)]


def locals_of(frame: FrameType) -> dict[str, object]:
    """For a frame of this thread, or one that has ended. A module has none: its variables are globals.

    Never call it from a trace function: Python would take the emptied copy for variables to delete.
    """
    return _copy_of_locals(frame, _stored_locals(frame) if _COPIES_LOCALS else None)


def failed_functions(error: BaseException | None, codes: Container[CodeType]) -> tuple[Running, ...]:
    """The calls of `codes` that the error has ended, outermost first. Its traceback keeps their variables alive."""
    if error is None:
        return ()
    on_stack = set(map(id, frames_from(sys._getframe(1))))
    return tuple(
        Running(frame.f_code, line, locals_of(frame))
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_code in codes and id(frame) not in on_stack
    )


def users_locals_in(error: BaseException) -> dict[str, object]:
    """A failed loop's frames have left the stack, and live on in the traceback."""
    variables: dict[str, object] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if not is_library_file(frame.f_code.co_filename):
            variables = {**locals_of(frame), **variables}
    return variables


def forget_locals() -> None:
    """Empty the copies that tracing has left, which would keep this step's tensors alive."""
    for frame in calling_frames():
        locals_of(frame)


def may_keep_its_locals(code: CodeType) -> bool:
    """Whether the function may have kept the result of `locals()`, which reading its variables would change."""
    return _COPIES_LOCALS and "locals" in code.co_names


def _is_ours(frame: FrameType) -> bool:
    return is_own_module(frame.f_globals.get("__name__"))


def _is_safe_in_other_thread(frame: FrameType) -> bool:
    """After each call of a trace or profile function, Python writes the copy back to the variables."""
    is_traced = frame.f_trace is not None or getattr(threading, "_profile_hook", None) is not None
    return not (_COPIES_LOCALS and is_traced) and not may_keep_its_locals(frame.f_code)


def _copy_of_locals(frame: FrameType, earlier: dict[str, object] | None) -> dict[str, object]:
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        return {}
    stored = frame.f_locals
    found = dict(stored)
    if not _COPIES_LOCALS:
        return found
    # The references are the frame's, this function's and the call's. A fourth is the user's.
    if sys.getrefcount(stored) <= 3:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            stored.pop(name, None)
    elif earlier is not None:
        for name in found.keys() - earlier.keys():
            del stored[name]
        stored.update(earlier)
    return found


def _stored_locals(frame: FrameType) -> dict[str, object] | None:
    """A copy of the frame's dict as it is, if it has one. Python has no call that shows it without renewing it."""
    address: int | None = id(frame)
    if sys.version_info >= (3, 11):
        # The frame object has its caller, and then a pointer to the interpreter's own record.
        address = (ctypes.c_void_p * 2).from_address(id(frame) + object.__basicsize__)[1]
    fields = (ctypes.c_void_p * 8).from_address(address or id(frame))
    # In every release up to 3.12, the dict follows the globals and the builtins.
    for index in range(len(fields) - 2):
        if {fields[index], fields[index + 1]} == {id(frame.f_globals), id(frame.f_builtins)}:
            if not fields[index + 2]:
                return None
            stored: Any = ctypes.py_object.from_address(
                ctypes.addressof(fields) + (index + 2) * ctypes.sizeof(ctypes.c_void_p)
            )
            return dict(stored.value) if type(stored.value) is dict else None
    return None
