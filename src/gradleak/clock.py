"""Time, as an argument. The monitor paces its costly work by it, so a test gives it a clock of its own."""

from __future__ import annotations

import time


class Clock:
    def now(self) -> float:
        return time.perf_counter()

    def cpu(self) -> float:
        """The seconds that this thread has run. Being pre-empted on a busy machine does not look like cost."""
        return time.thread_time()
