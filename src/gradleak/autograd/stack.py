"""The smallest C stack of any thread, which decides how long a chain of touched nodes is safe to free.

Any thread may be the one that drops the last reference to a graph.
"""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import threading
from itertools import chain, filterfalse, starmap
from typing import Any

if sys.platform != "win32":
    import resource

_USUAL_BYTES = 8 * 1024**2
_WINDOWS_BYTES = 1024**2
_MOST_THREADS = 1024
_ATTRIBUTES_BYTES = 128


class _Known:
    threads: frozenset[int | None] = frozenset()
    smallest = _USUAL_BYTES


def stack_share() -> float:
    """As a share of the usual 8 MiB, and 1 at most."""
    threads = frozenset((threading.get_ident(), *vars(threading)["_active"]))
    if threads != _Known.threads:
        _Known.threads = threads
        _Known.smallest = min(_stack_sizes(), default=_USUAL_BYTES)
    # `threading.stack_size()` would also reset the size that later threads get.
    for_new_threads = _size_for_new_threads()() or _USUAL_BYTES
    return float(min(_Known.smallest, for_new_threads, _USUAL_BYTES) / _USUAL_BYTES)


@functools.cache
def _size_for_new_threads() -> Any:
    return ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_get_stacksize", ctypes.pythonapi))


def _stack_sizes() -> list[int]:
    if sys.platform == "win32":
        return [_WINDOWS_BYTES]
    # Asking about a thread that has ended is a crash. None can end within one call into C that keeps the GIL.
    libc = ctypes.PyDLL(None)
    threads = chain.from_iterable(starmap(sys._current_frames, [()]))
    if sys.platform == "darwin":
        libc.pthread_get_stacksize_np.restype = ctypes.c_size_t
        return list(map(libc.pthread_get_stacksize_np, map(ctypes.c_void_p, threads)))
    # For the process's first thread, glibc would read all of /proc/self/maps, only to give its limit.
    known = _first_threads_limit()
    buffers = [
        ctypes.create_string_buffer(_ATTRIBUTES_BYTES) for _ in range(min(len(_Known.threads) + 8, _MOST_THREADS))
    ]
    others = map(ctypes.c_void_p, filterfalse(known.__contains__, threads))
    failures = list(map(libc.pthread_getattr_np, others, buffers))
    sizes = list(known.values())
    for attributes, has_failed in zip(buffers, failures):
        if not has_failed:
            size = ctypes.c_size_t()
            libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
            libc.pthread_attr_destroy(attributes)
            sizes.append(size.value)
    return sizes


def _first_threads_limit() -> dict[int | None, int]:
    """By its identity. Empty in a process that another thread has forked, which runs on that thread's stack."""
    main = threading.main_thread()
    if type(main) is not vars(threading)["_MainThread"] or main.native_id != os.getpid():
        return {}
    limit, _ = resource.getrlimit(resource.RLIMIT_STACK)
    return {main.ident: _USUAL_BYTES if limit == resource.RLIM_INFINITY else limit}
