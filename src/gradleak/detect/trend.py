"""Sustained growth in a series, told apart from noise, a sawtooth, a single step up and a plateau."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

SHORTEST_SPAN = 5
_BLOCKS = 5
_MOST_POINTS = 1024
# Old points are kept this share of their age apart, which is also the error that dropping the rest can cause.
_SPACING = 0.02
# Noise that is spread evenly over a band falls by a sixth of that band per sample.
_BAND_PER_MEAN_DROP = 6
_NOISE_MEMORY = 50


class Growth(NamedTuple):
    rate: float
    """Per step."""
    total: float
    """Since it began, without single stairs."""
    since: int
    span: int
    """The shortest window in which it shows."""
    until: int = 0
    """The step of the last sample."""


class Floor:
    """What a series has never given back: for each step, the least value from then on. Its size is bounded."""

    def __init__(self) -> None:
        self._steps = array("q")
        self._values = array("d")
        self._first = 0
        self._mean_drop = 0.0

    def add(self, step: int, value: float) -> None:
        steps, values = self._steps, self._values
        if not steps:
            self._first = step
        else:
            drop = values[-1] - value
            self._mean_drop += ((drop if drop > 0 else 0.0) - self._mean_drop) / _NOISE_MEMORY
            if len(steps) >= _MOST_POINTS and drop < 0:
                self._thin(step)
        self._replace_from(bisect_left(values, value), [step], [value])

    def _replace_from(self, start: int, steps: list[int], values: list[float]) -> None:
        new_steps, new_values = array("q", steps), array("d", values)
        # A signal handler may raise after any call, so none comes between these two.
        self._steps[start:] = new_steps
        self._values[start:] = new_values

    def bridge(self, step: int, value: float) -> None:
        """Spread the gain up to this value over the steps before it, no faster than the series rose until then."""
        last, level = self.last_step, self.at(step)
        if self._steps and value > level:
            rate = min((value - level) / (step - last), self.mean_rate(last // 2)[0])
            for between in range(last + 1, step):
                self.add(between, level + rate * (between - last))

    def hold(self, steps: int) -> None:
        """The last value has stood for so many more steps."""
        self._steps[-1] += steps
        self._mean_drop *= (1 - 1 / _NOISE_MEMORY) ** steps

    def _thin(self, now: int) -> None:
        kept = [0]
        for index, step in enumerate(self._steps):
            if step - self._steps[kept[-1]] > _SPACING * (now - step):
                kept.append(index)
        self._replace_from(0, [self._steps[index] for index in kept], [self._values[index] for index in kept])

    def at(self, step: int) -> float:
        return self._values[min(bisect_left(self._steps, step), len(self._values) - 1)] if self._values else 0.0

    def mean_rate(self, since: int) -> tuple[float, int]:
        """The gain per step since `since`, or since the series began, and how many steps that is."""
        steps = self.last_step - max(since, self._first)
        return ((self._values[-1] - self.at(since)) / steps, steps) if self._steps and steps > 0 else (0.0, 0)

    @property
    def last_step(self) -> int:
        return self._steps[-1] if self._steps else 0

    def growth(self, shortest: int, least_rate: float = 0.0) -> Growth | None:
        """Growth over `shortest` steps, or any doubling of that: a leak every Nth step needs a longer look."""
        rising = []
        for span in self._spans(shortest):
            least = max(least_rate * _reach(span), _BAND_PER_MEAN_DROP * self._mean_drop)
            # No window has gained more than the whole series, and a longer one would need more still.
            if self._values[-1] - self._values[0] <= least:
                break
            if (total := self._rise(span, least)) is not None:
                rising.append((span, total))
        if not rising:
            return None
        span, total = rising[0]
        longest, longest_total = rising[-1]
        since, earlier = self._trace_back(self._steps[-1] - longest, longest_total / _reach(longest), longest)
        latest = self._values[-1] - self.at(self._steps[-1] - longest + _reach(longest))
        rate = total / _reach(span)
        total = longest_total + earlier + min(latest, rate * (longest - _reach(longest)))
        return Growth(rate, total, since, span, self._steps[-1])

    def _spans(self, shortest: int) -> Iterator[int]:
        span = max(shortest, SHORTEST_SPAN)
        while self._steps and span <= self._steps[-1] - self._first:
            yield span
            span *= 2

    def _rise(self, span: int, least: float) -> float | None:
        """The gain over the last `span` steps, if it is more than `least` and every fifth of them has its share."""
        start = self._steps[-1] - span
        if self._values[-1] - self.at(start) <= least:
            return None
        levels = [self.at(start + block * span // _BLOCKS) for block in range(_BLOCKS)]
        levels.append(self.at(start + _reach(span)))
        gains = sorted(after - before for before, after in zip(levels, levels[1:]))
        typical = gains[_BLOCKS // 2]
        if gains[0] <= 0 or gains[0] < 0.2 * typical:
            return None
        total = sum(gain if gain <= 2.5 * typical else typical for gain in gains)
        return total if total > least else None

    def _trace_back(self, start: int, rate: float, stride: int) -> tuple[int, float]:
        """Follow the same slope backwards from `start`: where it began, and what it had gained by `start`."""
        gained = 0.0
        while stride:
            gain = self.at(start) - self.at(start - stride)
            if start - stride >= self._first and 0.7 <= gain / (rate * stride) <= 1.3:
                start, gained = start - stride, gained + gain
            else:
                stride //= 2
        return start, gained


def _reach(span: int) -> int:
    """The newest samples have had no chance to fall back, so a window ends just short of them."""
    return span - span // 25
