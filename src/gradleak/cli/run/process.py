"""The target's process. It shares the command's terminal and process group, and gets each signal once."""

from __future__ import annotations

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import psutil

from gradleak.cli.errors import BadInput

_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_POLL_SECONDS = 0.05
_SECONDS_FOR_A_SIGNAL = 0.25
# It waits on a pipe that closes only if the command is killed outright, and then kills the target likewise.
_SENTINEL = """
import os, resource, signal, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
os.read(0, 1)
os.kill(int(sys.argv[1]), signal.SIGKILL)
"""


class TargetProcess:
    """A signal for the command alone is passed on. One for the whole group, as Ctrl-C is, has reached the target.

    A handler cannot tell the two apart, so a small idle process in the group does: only the second kind ends it.
    """

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command, self._environment = command, environment
        self._sentinel: subprocess.Popen[bytes] | None = None
        self._handlers: dict[int, Any] = {}
        self._received: list[int] = []
        self._terminated: set[int] = set()

    def __enter__(self) -> TargetProcess:
        for number in (getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)):
            # Under nohup a signal is ignored, and the target must inherit that.
            if signal.getsignal(number) is not signal.SIG_IGN:
                self._handlers[number] = signal.signal(number, lambda number, _: self._received.append(number))
        try:
            self._process = subprocess.Popen(self._command, env=self._environment, close_fds=False)
        except OSError as error:
            self.__exit__()
            raise BadInput(f"cannot start {self._command[0]}: {error.strerror}") from None
        self.pid = self._process.pid
        self._replace_sentinel()
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._end_sentinel()

    def wait(self, seconds: float) -> int | None:
        """The exit status, which is negative for a signal. None if the target is still running."""
        end = time.monotonic() + seconds
        while (status := self._process.poll()) is None and time.monotonic() < end:
            self._pass_signals_on()
            time.sleep(_POLL_SECONDS)
        return status

    def end_descendants(self, pids: Collection[int]) -> None:
        """The first call sends SIGTERM, and the next SIGKILL. A number that is not the target's is left alone."""
        with contextlib.suppress(psutil.NoSuchProcess):
            target = psutil.Process(self.pid)
            for process in [target, *target.children(recursive=True)] if pids else ():
                if process.pid in pids:
                    (process.kill if process.pid in self._terminated else process.terminate)()
                    self._terminated.add(process.pid)

    def _pass_signals_on(self) -> None:
        # On Windows there is no sentinel, and the console sends Ctrl-C to every process.
        if not self._received or self._sentinel is None:
            return
        try:
            self._sentinel.wait(_SECONDS_FOR_A_SIGNAL)
        except subprocess.TimeoutExpired:
            self._process.send_signal(self._received.pop(0))
        else:
            self._received.clear()
            self._replace_sentinel()

    def _replace_sentinel(self) -> None:
        self._end_sentinel()
        if sys.platform != "win32":
            command = [sys.executable, "-I", "-S", "-c", _SENTINEL, str(self.pid)]
            quiet = subprocess.DEVNULL
            self._sentinel = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet)

    def _end_sentinel(self) -> None:
        sentinel, self._sentinel = self._sentinel, None
        if sentinel is not None:
            sentinel.kill()
            sentinel.communicate()
