"""A run's figures, step by step, in a fixed amount of memory."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator, Mapping
from itertools import filterfalse

from gradleak.report import tags

_HISTORY_ROWS = 512
_RECENT_ROWS = 128
_MOST_PENDING = 32

Columns = dict[str, list["float | None"]]


class _Table:
    """Allocated whole, so that filling it does not look like the growth that the monitor is looking for."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self.columns: dict[str, array[float]] = {}

    def put(self, index: int, row: Mapping[str, float], times: int = 1) -> None:
        columns = self.columns
        if not row.keys() <= columns.keys():
            columns.update({name: array("d", [math.nan]) * self._rows for name in row if name not in columns})
        for name, column in columns.items():
            if times == 1:
                column[index] = row.get(name, math.nan)
            else:
                column[index : index + times] = array("d", [row.get(name, math.nan)]) * times

    def get(self, index: int) -> dict[str, float]:
        return {name: column[index] for name, column in self.columns.items() if not math.isnan(column[index])}


class History:
    """Every one of the last steps, and evenly spaced ones from the whole run."""

    def __init__(self) -> None:
        self._spaced = _Table(_HISTORY_ROWS)
        self._recent = _Table(_RECENT_ROWS)
        self._positions = array("q", [0]) * _RECENT_ROWS
        self._stride = 1
        self._pending: list[tuple[Mapping[str, float], list[int]]] = []
        self.steps = 0

    def add(self, sample: Mapping[str, float], position: int) -> None:
        """Samples are stored several at a time, as the CPU's caches are cold after each training step.

        A flat run gives the same object again and again. `position` is the step's place on the charts' axis.
        """
        pending = self._pending
        # The rows of one entry never run past the end of a table.
        if pending and pending[-1][0] is sample and self.steps % _RECENT_ROWS:
            pending[-1][1].append(position)
        else:
            pending.append((sample, [position]))
        self.steps += 1
        if len(pending) >= _MOST_PENDING:
            self._store_pending()

    def _store_pending(self) -> None:
        pending = self._pending
        self._pending = []
        index = self.steps - sum(len(positions) for _, positions in pending)
        for sample, positions in pending:
            row = index % _RECENT_ROWS
            times = len(positions)
            self._recent.put(row, sample, times)
            self._positions[row : row + times] = array("q", positions)
            while index + times > self._stride * _HISTORY_ROWS:
                self._stride *= 2
                for column in self._spaced.columns.values():
                    column[: _HISTORY_ROWS // 2] = column[::2]
            if spaced := range(index, index + times)[-index % self._stride :: self._stride]:
                self._spaced.put(spaced[0] // self._stride, sample, len(spaced))
            index += times

    def recent(self, after: int) -> Iterator[tuple[int, dict[str, float]]]:
        """The positions and samples of the steps past `after`, as far back as they are kept."""
        self._store_pending()
        for index in range(max(after, self.steps - _RECENT_ROWS), self.steps):
            yield self._positions[index % _RECENT_ROWS], self._recent.get(index % _RECENT_ROWS)

    def columns(self) -> Columns:
        self._store_pending()
        first_recent = max(0, self.steps - _RECENT_ROWS)
        spaced = range(0, first_recent, self._stride)
        recent = range(first_recent, self.steps)
        columns: Columns = {"step": [index + 1 for index in (*spaced, *recent)]}
        for measure, late in self._recent.columns.items():
            if found := tags.tag_of(measure):
                tag, divisor = found
                early = self._spaced.columns.get(measure, [math.nan] * _HISTORY_ROWS)
                values = [*early[: len(spaced)], *(late[index % _RECENT_ROWS] for index in recent)]
                # Rounding is slow, and a flat run has few different values. NaN is no key, and so gives None.
                rounded = {value: round(value / divisor, 4) for value in set(filterfalse(math.isnan, values))}
                columns[tag] = list(map(rounded.get, values))
        return columns


def worst_of(by_rank: list[Columns]) -> Columns:
    """The largest figure that any rank has for each step."""
    steps = sorted({step for columns in by_rank for step in columns.get("step", []) if step is not None})
    steps = steps[-(_HISTORY_ROWS + _RECENT_ROWS) :]
    worst: dict[str, dict[float | None, float]] = {}
    for columns in by_rank:
        for tag, column in columns.items():
            values = worst.setdefault(tag, {})
            for step, value in zip(columns["step"], column):
                if value is not None:
                    values[step] = max(value, values.get(step, value))
    return {tag: [values.get(step) for step in steps] for tag, values in worst.items()}
