"""The shape of one holder's growth over its whole streak: dying away, or going on at a lower pace."""

from __future__ import annotations

import math

import numpy as np

_MOST_POINTS = 64
# Growth like a square root, which has no bound, gains a third as much in its last third as in its first.
_FADED_SHARE = 0.25
# Fewer gains than this, in a third of the streak, can fall away by chance.
_LEAST_GAINS = 8
_STEADY_SHARE = 0.7
_STEADY_RISES = 4


class Curve:
    def __init__(self, step: int, level: float) -> None:
        self._steps, self._levels = [step], [level]
        self._smallest_gain = math.inf
        self._rises_in_a_row = 0

    def add(self, step: int, level: float) -> None:
        gain = level - self._levels[-1]
        if gain > 0:
            self._smallest_gain = min(self._smallest_gain, gain)
        if step == self._steps[-1]:
            self._levels[-1] = level
            return
        self._rises_in_a_row = self._rises_in_a_row + 1 if gain > 0 else 0
        if len(self._steps) >= _MOST_POINTS:
            gaps = np.subtract(self._steps[2:], self._steps[:-2])
            densest = 1 + int(gaps.argmin())
            del self._steps[densest], self._levels[densest]
        self._steps.append(step)
        self._levels.append(level)

    @property
    def has_faded(self) -> bool:
        """A cache that is all but full gains at ever longer intervals, which one by one look like a rare leak."""
        first, _, last = self._gains(self._steps[0], parts=3)
        return first >= _LEAST_GAINS * self._smallest_gain and last < _FADED_SHARE * first

    def is_steady_since(self, step: int) -> bool:
        """Whether it has gained evenly since `step`, for at least as long as it had grown before."""
        rises = min(self._rises_in_a_row, sum(at > step for at in self._steps))
        if rises < _STEADY_RISES or self._steps[-1] - step < step - self._steps[0]:
            return False
        earlier, later = self._gains(step, parts=2)
        return later >= _STEADY_SHARE * earlier

    def _gains(self, since: int, parts: int) -> list[float]:
        levels = np.interp(np.linspace(since, self._steps[-1], parts + 1), self._steps, self._levels)
        return [float(gain) for gain in np.diff(levels)]
