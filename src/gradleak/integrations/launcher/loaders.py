"""Tells the command how each DataLoader with workers is set up, and when a worker has died."""

from __future__ import annotations

import contextlib
import re
import signal
import sys
import time
import weakref
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from torch.utils.data._utils import signal_handling

from gradleak.faults import Faults
from gradleak.heap.frames import locals_of
from gradleak.heap.sizes import size_of
from gradleak.integrations.launcher.settings import Settings

_KILLED = re.compile(r"DataLoader worker \(pid (\d+)\) is killed by signal: (Killed|Bus error)")
_NO_SHARED_MEMORY = re.compile(r"unable to (allocate shared memory|write to file </torch_).*No space left")
_MOST_CHAINED = 8
_SECONDS_TO_DIE = 1.0

_workers: weakref.WeakSet[BaseProcess] = weakref.WeakSet()


class KilledWorker(NamedTuple):
    pid: int
    signal: str


def watch_loaders(settings: Settings) -> None:
    """A loader's iterator calls this function of torch's once, when it has started its workers."""
    original = getattr(signal_handling, "_set_worker_pids", None)
    if original is None:
        return
    faults = Faults()

    def set_worker_pids(key: int, pids: tuple[int, ...]) -> None:
        original(key, pids)
        faults.run("watching the loader's workers", _describe, settings, sys._getframe(1), pids)

    setattr(signal_handling, "_set_worker_pids", set_worker_pids)  # noqa: B010


def report_worker_failure(settings: Settings, error: BaseException) -> None:
    messages = _messages(error)
    if killed := _KILLED.search(messages):
        name = "SIGKILL" if killed[2] == "Killed" else "SIGBUS"
        settings.tell(worker_failure={"pid": int(killed[1]), "signal": name})
    elif _NO_SHARED_MEMORY.search(messages):
        settings.tell(worker_failure={"pid": None, "signal": None})
    elif (worker := killed_worker()) is not None:
        settings.tell(worker_failure=worker._asdict())


def wait_for_a_dying_worker(error: BaseException | None) -> None:
    """Call it when the script has ended. A killed worker's sockets close a moment before it has ended."""
    if not isinstance(error, (EOFError, ConnectionError)):
        return
    deadline = time.monotonic() + _SECONDS_TO_DIE
    # Torch's SIGCHLD handler raises this once the worker has ended.
    with contextlib.suppress(RuntimeError):
        while _workers and killed_worker() is None and time.monotonic() < deadline:
            time.sleep(0.01)


def killed_worker() -> KilledWorker | None:
    """A loader whose worker dies while it hands over a batch fails with an error that does not mention it."""
    child: Any
    for child in list(_workers):
        # `exitcode` raises for a process that has been closed.
        status = child._popen.poll() if child._popen else None
        for member in signal.Signals:
            # SIGTERM is how a parent ends its workers.
            if status == -member and member != signal.SIGTERM:
                return KilledWorker(child.pid, member.name)
    return None


def _messages(error: BaseException | None) -> str:
    """Those of the error and its causes. `str()` could run the script's code."""
    texts: list[str] = []
    for _ in range(_MOST_CHAINED):
        if error is None:
            break
        texts += [argument for argument in error.args if type(argument) is str]
        error = error.__cause__ or error.__context__
    return "\n".join(texts)


def _describe(settings: Settings, caller: Any, pids: tuple[int, ...]) -> None:
    variables = locals_of(caller)
    if "self" not in variables or "loader" not in variables:
        return
    iterator: Any = variables["self"]
    _workers.update(iterator._workers)
    loader = vars(variables["loader"])
    batch_size = loader.get("batch_size") or getattr(loader.get("batch_sampler"), "__dict__", {}).get("batch_size")
    facts = {
        "pids": list(pids),
        "prefetch_factor": int(iterator._prefetch_factor),
        "batch_size": batch_size if type(batch_size) is int else None,
    }
    settings.tell(loader=facts)
    if hasattr(iterator, "_process_data"):
        _measure_first_batch(settings, iterator, facts)


def _measure_first_batch(settings: Settings, iterator: Any, facts: dict[str, object]) -> None:
    """Hides one method of this iterator for one call, so later batches pay nothing."""
    reference = weakref.ref(iterator)

    def tell_size(batch: object) -> None:
        settings.tell(loader={**facts, "batch_bytes": int(size_of([batch]))})

    def process_data(batch: object, *args: object) -> object:
        owner: Any = reference()
        vars(owner).pop("_process_data", None)
        processed = owner._process_data(batch, *args)
        Faults().run("measuring a batch", tell_size, processed)
        return processed

    iterator._process_data = process_data
