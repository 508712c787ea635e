"""Follows the memory of loader workers, and names the part of the data set that they copy or fill."""

from __future__ import annotations

from functools import partial
from types import CodeType
from typing import Callable

from torch.utils.data import Dataset

from gradleak.detect.streak import Interval, Streak
from gradleak.diagnose.suspect import Diagnosis, Suspect
from gradleak.heap import objects
from gradleak.heap.census import Census, Place
from gradleak.locate import by_name
from gradleak.locate.lines import Origin, located
from gradleak.measure.workers import Workers
from gradleak.report import units
from gradleak.report.finding import Finding

# Bytes per step. A worker's own collector copies a few pages now and then.
_LEAST_RATE = 24 * 1024
# A worker also copies pages as it allocates from the heap that it inherited.
_LEAST_WITH_A_GUESS, _LEAST_UNNAMED = 16 * 1024**2, 64 * 1024**2
_READERS = ("__getitem__", "__getitems__", "__iter__", "__next__")


class WorkerWatch:
    def __init__(self, patience: int, read: Callable[[], Workers | None]) -> None:
        self._patience, self._read = patience, read
        self._last: Workers | None = None
        self._read_at = 0
        self._streak: Streak | None = None
        self._longest_released = -1

    def skip_to_now(self) -> None:
        """A search touches every object here, which leaves the workers sole owners of the old pages."""
        self._last = self._last and (self._read() or self._last)

    def suspects(self, census: Census, step: int, may_read: bool) -> list[Suspect]:
        if may_read and step > self._read_at and (now := self._read()):
            self._observe(now, Interval(self._read_at, step))
        streak = self._streak
        if streak is None or not streak.is_active:
            return []
        describe = partial(_describe, census, streak)
        return [
            Suspect(
                "workers", streak, streak.rate, 0, describe, is_in_workers=True, longest_released=self._longest_released
            )
        ]

    def _observe(self, now: Workers, interval: Interval) -> None:
        if self._last is not None and now.pids & self._last.pids:
            # Pages also turn private when the parent copies them, and then the worker has no fault to show for it.
            gain = min(now.private_bytes - self._last.private_bytes, now.faulted_bytes - self._last.faulted_bytes)
            gain = gain if gain >= _LEAST_RATE * interval.steps else 0
            if self._streak:
                self._streak.observe(interval, gain)
            elif gain:
                self._streak = Streak(interval, gain, self._patience)
        elif self._streak:
            # New workers: the old ones took their memory with them.
            self._longest_released, self._streak = max(self._longest_released, self._streak.span), None
        self._last, self._read_at = now, interval.end


def _describe(census: Census, streak: Streak) -> Diagnosis | None:
    in_data = [place for place in census.places.values() if place.name and _data_set_of(place) is not None]
    largest = max((place for place in in_data if place.items), key=lambda one: one.size.python_bytes, default=None)
    cost = f"The workers' private memory grows by {units.size(streak.rate)} a step. The main process does not show it."
    if largest is not None and largest.size.python_bytes >= streak.gained / 8:
        assert largest.name is not None
        origin = by_name.chosen(
            [
                one
                for one in by_name.mentions(_code_of(_data_set_of(largest)), largest.name)
                if largest.name in one.assigned
            ]
        )
        culprit, summary = largest.path, f"Loader workers copy {largest.path} as they read it"
        why = (
            f"It holds {largest.items:,} Python objects ({units.size(largest.size.python_bytes)}). Reading one "
            "changes its reference count, which copies its page into the worker, until each worker has them all."
        )
        fix = "keep the records in one NumPy array, tensor or Arrow table, and not in a list of Python objects."
    else:
        origin, name = _filled_by_reading(census)
        if streak.gained < (_LEAST_WITH_A_GUESS if name else _LEAST_UNNAMED):
            return None
        culprit, summary = name or "loader workers", f"{name or 'Memory'} grows inside the loader workers"
        why = "The census cannot look into a worker: run with num_workers=0 to have the holder measured."
        fix = "bound or remove what the data set or collate_fn keeps from one item to the next."
    return Diagnosis(
        located(
            Finding(
                kind="host_growth",
                culprit=culprit,
                summary=summary,
                bytes_per_step=streak.rate,
                notes=(cost, why),
                fix=fix,
            ),
            origin,
        )
    )


def _code_of(data_set: object) -> list[CodeType]:
    return [one.__code__ for kind in objects.lineage(type(data_set)) for one in objects.methods_of(kind).values()]


def _data_set_of(place: Place) -> object | None:
    return next((one.obj for one in place.ancestry() if one is not place and issubclass(type(one.obj), Dataset)), None)


def _filled_by_reading(census: Census) -> tuple[Origin | None, str | None]:
    """A container of a data set that its reading methods add to. It is empty here, as only the workers call them."""
    for place in census.places.values():
        if issubclass(type(place.obj), Dataset):
            shapes = census.sizer.shapes
            reading = [code for code in _code_of(place.obj) if code.co_name in _READERS]
            for name, value in objects.attributes(place.obj, shapes.of(place.obj)).items():
                if shapes.of(value).container and (origin := by_name.storing_line(reading, name)):
                    return origin, f"{place.path}.{name}"
    return None, None
