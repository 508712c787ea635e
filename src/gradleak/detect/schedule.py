"""When to look at the heap: when memory has risen, when a trend starts or stops, and else at doubling intervals."""

from __future__ import annotations

import math
from collections.abc import Mapping

from gradleak.detect.trend import Growth

_FIRST_LOOK = 4
# Both in multiples of `patience`.
_LONGEST_GAP = 32
_LONGEST_COOLDOWN = 8

# How far each measure must pass its level at the last look: by this much, and by a share of its rise so far.
# So the number of such looks grows with the logarithm of the memory, and a sawtooth gets them only once.
_LEAST_RISE = {"anonymous": 8 * 1024**2, "host_heap": 8 * 1024**2, "gpu_allocated": 8 * 1024**2, "tensors": 8}
_SHARE_OF_RISE = {"anonymous": 0.3, "host_heap": 0.3, "gpu_allocated": 0.3, "tensors": 1.0}
_RISES_FOR_GROWTH = 3


class Schedule:
    def __init__(self, patience: int) -> None:
        self._patience = patience
        self.short_gap = self._cooldown = math.ceil(patience / 4)
        self._gap = self.short_gap / 2
        self.due = min(_FIRST_LOOK, self.short_gap + 1)
        self._rates: dict[str, float] = {}
        self._fastest: dict[str, float] = {}
        self._quiet_until = 0
        self._start: dict[str, float] = {}
        self._thresholds: dict[str, float] = {}
        self._rises: dict[str, list[tuple[int, float]]] = {}
        """For each measure, the step and the level each time that it passed its threshold."""

    def look_taken(self, step: int, is_following: bool) -> None:
        """`is_following` is for growth that the next look should follow up."""
        self._gap = self.short_gap if is_following else min(2 * self._gap, _LONGEST_GAP * self._patience)
        self.due = step + math.ceil(self._gap)

    def hurry(self, step: float) -> None:
        if step < self.due:
            self.due = math.ceil(step)

    def has_risen(self, levels: Mapping[str, float]) -> bool:
        """Whether memory has risen by enough for a look. It is on the path of every step that moves memory."""
        for name, threshold in self._thresholds.items():  # noqa: SIM110
            if levels.get(name, 0) >= threshold:
                return True
        return False

    def start_from(self, step: int, levels: Mapping[str, float]) -> None:
        """The next rise is measured from here."""
        for name in _LEAST_RISE.keys() & levels.keys():
            level = levels[name]
            if name != "tensors" and level >= self._thresholds.get(name, math.inf):
                self._rises.setdefault(name, []).append((step, level))
            start = self._start[name] = min(level, self._start.get(name, level))
            threshold = level + max(_LEAST_RISE[name], _SHARE_OF_RISE[name] * (level - start))
            self._thresholds[name] = max(threshold, self._thresholds.get(name, 0))

    def fast_growth(self, step: int) -> dict[str, Growth]:
        """The measures that keep passing their thresholds. In a short run, that shows long before a trend does."""
        found = {}
        for name, rises in self._rises.items():
            (since, first), (until, last) = rises[0], rises[-1]
            is_recent = 2 * (step - until) <= until - since
            if len(rises) >= _RISES_FOR_GROWTH and is_recent:
                found[name] = Growth((last - first) / (until - since), last - first, since, until - since, until)
        return found

    def steps_without_a_sample(self, step: int, is_steady: bool) -> int:
        """Until the next whole sample. In a steady run not one page of memory is added, so that can wait longer."""
        is_early = step < 2 * self._patience
        period = 2 * self.short_gap if is_steady and not is_early else self.short_gap
        gap = math.ceil(self._patience / 10) if is_early and not is_steady else period
        return min(self.due - step, gap, period - step % period) - 1

    def see_trends(self, step: int, rising: Mapping[str, Growth], has_leaks: bool) -> None:
        rates = {name: growth.rate for name, growth in rising.items()}
        has_started = any(rate > 2 * self._rates.get(name, 0.0) for name, rate in rates.items())
        has_stopped = has_leaks and any(name not in rates for name in self._rates)
        is_fastest = any(rate > 4 * self._fastest.get(name, 0.0) for name, rate in rates.items())
        # A sawtooth starts and stops for ever, so each reaction waits longer than the last.
        if not (is_fastest or ((has_started or has_stopped) and step >= self._quiet_until)):
            return
        self._rates = rates
        for name, rate in rates.items():
            self._fastest[name] = max(rate, self._fastest.get(name, 0.0))
        self._quiet_until = step + self._cooldown
        self._cooldown = min(2 * self._cooldown, _LONGEST_COOLDOWN * self._patience)
        self._gap = self.short_gap / 2
        self.hurry(step)
