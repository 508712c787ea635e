"""Reads a sensor as often as its cost allows."""

from __future__ import annotations

import math
import sys
from typing import Callable, Generic, TypeVar

from gradleak.clock import Clock

_T = TypeVar("_T")

_SECONDS_PER_STEP = 2e-6
_SHARE_OF_STEP = 0.0002
_CHEAP_SECONDS = 300e-6
# Spent once, so that a sensor of middling cost still shows a trend early in the run.
_CREDIT_SECONDS = 0.04
_AFFORDABLE_SECONDS = _CREDIT_SECONDS / 10


class Paced(Generic[_T]):
    """mallinfo2 takes 5 microseconds on a tidy heap and 40 milliseconds on a fragmented one.

    The cost is the lesser of the last two readings'. One alone may be slow because it starts a library, or because
    the machine stalls, or the clock is coarse.
    """

    def __init__(self, read: Callable[[], _T], longest_cheap_wait: int, clock: Clock) -> None:
        self._read = read
        self._clock = clock
        self.longest_cheap_wait = longest_cheap_wait
        self._longest_wait = sys.maxsize
        self._wait = 0
        self._is_cheap = True
        self._credit = _CREDIT_SECONDS
        self._cost = self._last_spent = 0.0

    def is_due(self, steps: int, wanted: bool) -> bool:
        """`steps` have passed since the last call. A reading that is `wanted` is taken early if it is cheap."""
        self._wait -= steps
        return self._wait <= 0 or (wanted and self._is_cheap)

    @property
    def is_affordable(self) -> bool:
        return self._cost < _AFFORDABLE_SECONDS

    @property
    def steps_until_due(self) -> int:
        return self._wait

    def hurry(self, steps: int = 0) -> None:
        self._wait = min(self._wait, steps)

    def limit_wait(self, steps: int = sys.maxsize) -> None:
        """From now on it is due every `steps` at the latest, whatever it costs."""
        self._longest_wait = steps
        self.hurry(steps)

    def read(self, step_seconds: float) -> _T:
        start = self._clock.cpu()
        value = self._read()
        spent = self._clock.cpu() - start
        cost = self._cost = min(spent, self._last_spent)
        self._last_spent = spent
        self._wait = math.ceil(cost / max(_SECONDS_PER_STEP, _SHARE_OF_STEP * step_seconds))
        self._is_cheap = cost < _CHEAP_SECONDS
        if not self._is_cheap and cost < min(_AFFORDABLE_SECONDS, self._credit):
            self._credit -= cost
            self._is_cheap = True
        if self._is_cheap:
            self.hurry(self.longest_cheap_wait)
        self.hurry(self._longest_wait)
        return value
