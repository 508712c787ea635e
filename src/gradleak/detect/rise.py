"""One holder's growth from look to look. The looks come at uneven intervals."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

_GAINS_FOR_A_TREND = 3
# A cache that saturates still gains a little. Below this share of its own pace, it has levelled off.
_SLOWEST_SHARE = 0.3
_JUMP_TIMES = 8

_MOST_POINTS = 64
# Growth like a square root, which has no bound, gains a third as much in its last third as in its first.
_FADED_SHARE = 0.25
# Fewer gains than this, in a third of the rise, can fall away by chance.
_LEAST_GAINS = 8
_STEADY_SHARE = 0.7
_STEADY_GAINS = 4


@dataclass(frozen=True)
class Interval:
    """The steps between two looks."""

    start: int
    end: int
    validations: int = 0
    """Validation runs inside it. With `start == end` it holds nothing else."""

    @property
    def steps(self) -> int:
        return self.end - self.start


class Ending(Enum):
    LEVELLED_OFF = auto()
    FREED = auto()
    MERGED = auto()
    """Another path answers for its holder from now on, such as the container above it."""


class Rise:
    """Begins with a gain, and lasts until its holder lets go."""

    def __init__(self, interval: Interval, gain: float, patience: int) -> None:
        self._patience = patience
        # The growth may have begun anywhere in a long interval, so only its end is trusted.
        self.since = max(interval.start, interval.end - math.ceil(patience / 4))
        self.first_seen = self.last_gain_at = self._now = interval.end
        self.gains = 1
        """The intervals in which it has gained."""
        self.ending = Ending.LEVELLED_OFF
        """It has a meaning only once the rise has ended."""
        self.gained = self.last_gain = self._first_gain = self._largest_gain = gain
        self._was_jump = False
        self._first_steps = self._shortest_interval = interval.steps or patience
        self._longest_pause = 0
        self._idle_validations = 0
        self._by_phase = {"training": 0.0, "validation": 0.0}
        self._credit_phase(interval, gain)

    def observe(self, interval: Interval, gain: float) -> None:
        gain = self._without_jump(interval, gain)
        pace = self.rate if self.gains > 1 and self.phase == "training" else 0.0
        has_gained = gain > 0 and gain >= _SLOWEST_SHARE * pace * interval.steps
        self._now = interval.end
        self.gained += gain
        self.last_gain = gain if has_gained else 0.0
        self._credit_phase(interval, gain)
        if not has_gained:
            self._idle_validations += interval.validations
            return
        self.gains += 1
        self._longest_pause = max(self._longest_pause, interval.start - self.last_gain_at)
        self._shortest_interval = min(self._shortest_interval, interval.steps or self._shortest_interval)
        self.last_gain_at = interval.end
        self._idle_validations = 0

    @property
    def rate(self) -> float:
        """Gain per step. The first interval is used only until there is another, as it may hold start-up."""
        gained = self.gained - self._first_gain if self.is_past_first else self.gained
        return gained / self.measured_steps

    @property
    def is_past_first(self) -> bool:
        return self.last_gain_at > self.first_seen

    @property
    def measured_steps(self) -> int:
        return self.last_gain_at - self.first_seen or self._first_steps

    @property
    def span(self) -> int:
        return self.last_gain_at - self.since

    @property
    def phase(self) -> str:
        return "validation" if self._by_phase["validation"] > 2 * max(0.0, self._by_phase["training"]) else "training"

    @property
    def is_young(self) -> bool:
        return self.gains < _GAINS_FOR_A_TREND

    @property
    def pause_allowed(self) -> int:
        """A leak every Nth step rests in between. A longer rest than it has ever taken is a plateau."""
        return max(math.ceil(self._patience / 2), 2 * self._longest_pause + 1, self._shortest_interval)

    @property
    def is_active(self) -> bool:
        if self.phase == "validation":
            return self._idle_validations == 0
        return self._now - self.last_gain_at < self.pause_allowed

    @property
    def is_on_pace(self) -> bool:
        """Stricter than `is_active`, for a rise that is shorter than `patience`."""
        usual_gap = max(self._longest_pause, self._shortest_interval)
        return self.is_active and self._now - self.last_gain_at <= 2 * usual_gap

    def has_lasted(self, steps: float) -> bool:
        return self.is_active and not self.is_young and self.span >= steps

    def _without_jump(self, interval: Interval, gain: float) -> float:
        """One jump far above the pace counts as an ordinary gain. A second in a row is the new pace."""
        usual = max(self._largest_gain, self.rate * interval.steps)
        self._was_jump = gain > _JUMP_TIMES * usual and not self._was_jump
        if self._was_jump:
            return usual
        self._largest_gain = max(self._largest_gain, gain)
        return gain

    def _credit_phase(self, interval: Interval, gain: float) -> None:
        if not interval.validations:
            self._by_phase["training"] += gain
        elif not interval.steps:
            self._by_phase["validation"] += gain


class Levels:
    """A holder's size over its whole rise, which shows whether it is dying away or going on at a lower pace."""

    def __init__(self, step: int, level: float) -> None:
        self._steps = [step]
        self._levels = [level]
        self._smallest_gain = math.inf
        self._gains_in_a_row = 0

    def add(self, step: int, level: float) -> None:
        gain = level - self._levels[-1]
        if gain > 0:
            self._smallest_gain = min(self._smallest_gain, gain)
        if step == self._steps[-1]:
            self._levels[-1] = level
            return
        self._gains_in_a_row = self._gains_in_a_row + 1 if gain > 0 else 0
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
        gains = min(self._gains_in_a_row, sum(at > step for at in self._steps))
        if gains < _STEADY_GAINS or self._steps[-1] - step < step - self._steps[0]:
            return False
        earlier, later = self._gains(step, parts=2)
        return later >= _STEADY_SHARE * earlier

    def _gains(self, since: int, parts: int) -> list[float]:
        levels = np.interp(np.linspace(since, self._steps[-1], parts + 1), self._steps, self._levels)
        return [float(gain) for gain in np.diff(levels)]
