"""Follows the memory of loader workers, and has one of them look for the cause when it grows."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Callable

from torch.utils.data import Dataset

from gradleak.detect.rise import Ending, Interval, Rise
from gradleak.engine.look import Candidate, Look
from gradleak.engine.workers.loader_private import running_worker
from gradleak.engine.workers.messages import Answer, Question
from gradleak.engine.workers.request import Request
from gradleak.explain.leak import Cause, HolderFacts, Leak, MeasureFacts, at_lines
from gradleak.heap import objects
from gradleak.heap.snapshot import Place, Snapshot
from gradleak.sensors.workers import Workers
from gradleak.trace import by_name

_MIB = 1024**2
# Bytes per step. A worker's own collector copies a few pages now and then.
_LEAST_RATE = 16 * 1024
_LEAST_FOR_A_LOOK = _MIB
# A worker also copies pages as it allocates from the heap that it inherited, so less evidence needs more growth.
_LEAST_NAMED = 2 * _MIB
_LEAST_COPIED = 8 * _MIB
_LEAST_UNNAMED = 64 * _MIB
_COPIED_SHARE = 1 / 4
_MOST_LOOKS = 4
_LEAST_BATCHES = 3
# A look delays one batch by up to a second, which a loader's timeout must be able to bear.
_LEAST_TIMEOUT = 10


class WorkerWatch:
    def __init__(self, patience: int, read: Callable[[], Workers | None], modules: tuple[str, ...]) -> None:
        self._patience = patience
        self._read = read
        self._modules = modules
        self._last: Workers | None = None
        self._read_at = 0
        self._rise: Rise | None = None
        self._growing: set[int] = set()
        self._paces: dict[int, float] = {}
        self._longest_released = -1
        self._request: Request | None = None
        self._answer: Answer | None = None
        self._answered_at = self._asked_at = self._looks = 0
        self._is_forked = True

    def leave_out_copies(self, has_searched: bool) -> None:
        """A search touches many objects here, which leaves the workers sole owners of the old pages."""
        if has_searched and self._last is not None:
            self._last = self._read() or self._last

    def observe(self, snapshot: Snapshot, look: Look) -> list[Candidate]:
        step, may_read = look.step, not look.progress.ended
        if may_read and step > self._read_at and (now := self._read()):
            self._compare(now, Interval(self._read_at, step))
        self._collect(step)
        rise = self._rise
        if rise is None or not rise.is_active:
            return []
        if may_read and self._wants_look(rise, step):
            self._ask(snapshot, rise, step)
        candidate = Candidate("workers", rise, rise.rate, 0, partial(self._describe, snapshot, rise), in_workers=True)
        return [
            replace(
                candidate,
                longest_released=self._longest_released,
                steps_to_full=self._steps_to_full(step),
                evidence=self._answered_at,
            )
        ]

    def _describe(self, snapshot: Snapshot, rise: Rise) -> Leak | None:
        leak = self._cause(snapshot, rise.gained)
        if leak is None:
            return None
        return replace(
            leak, kind="host_growth", device="cpu", bytes_per_step=rise.rate, other_rates={}, in_workers=True
        )

    def _cause(self, snapshot: Snapshot, gained: float) -> Leak | None:
        answer = self._answer or Answer(has_failed=True)
        if answer.leak:
            return answer.leak if gained >= _LEAST_NAMED else None
        # Until the worker has answered, a large list may only stand beside the true cause.
        may_copy = self._is_forked and (self._answer is not None or self._request is None)
        if may_copy and gained >= _LEAST_COPIED and (leak := _copied_pages(snapshot, gained)):
            return leak
        origin = answer.native.origin if answer.native else None
        if origin and origin.is_certain and gained >= _LEAST_NAMED:
            return Leak(Cause.NATIVE_LINE, "host_growth", "native memory", **at_lines(origin))
        if gained < _LEAST_UNNAMED:
            return None
        facts = MeasureFacts(was_searched=not answer.has_failed)
        return Leak(Cause.NO_HOLDER, "host_growth", "loader workers", measures=facts, **at_lines(origin))

    def _compare(self, now: Workers, interval: Interval) -> None:
        if self._rise and self._growing.isdisjoint(now.pids):
            # The workers that grew have ended, and took their memory with them.
            if self._rise.is_active:
                self._rise.ending = Ending.FREED
            self._longest_released = max(self._longest_released, self._rise.span)
            self._rise = None
        gains = self._gains(now, interval)
        gain = sum(gains.values()) * len(now.pids) / len(now.sample)
        if gain >= _LEAST_RATE * interval.steps:
            self._growing = {pid for pid, gained in gains.items() if gained >= max(gains.values()) / 2}
        else:
            gain = 0
        # A small leak may outlast the faster copying of a new worker's first pages.
        if self._rise and gains and (self._rise.is_active or not gain):
            self._rise.observe(interval, gain)
        elif gain:
            self._rise = Rise(interval, gain, self._patience)
        self._last = now
        self._read_at = interval.end

    def _gains(self, now: Workers, interval: Interval) -> dict[int, float]:
        gains = {}
        for pid, worker in now.sample.items():
            if self._last and (last := self._last.sample.get(pid)):
                # Pages also turn private when the parent copies them, and then the worker has no fault to show for it.
                gains[pid] = min(worker.private_bytes - last.private_bytes, worker.faulted_bytes - last.faulted_bytes)
        if self._request is not None and (pid := self._request.pid) in gains:
            # The look itself copies pages, so for its length that worker counts no faster than before.
            gains[pid] = min(gains[pid], self._paces.get(pid, math.inf) * interval.steps)
        elif gains:
            self._paces = {pid: gain / interval.steps for pid, gain in gains.items()}
        return gains

    def _wants_look(self, rise: Rise, step: int) -> bool:
        """A new worker copies pages for its first few batches, so one gain is no reason."""
        if self._request is not None or self._looks >= _MOST_LOOKS or not rise.last_gain or rise.gains < 2:
            return False
        is_known = self._answer is not None and (self._answer.leak or self._answer.native)
        # Growth that goes on after its holder is full has another cause.
        is_open = not is_known or self._steps_to_full(step) == 0
        is_due = not self._looks or step >= self._asked_at + self._patience * 2 ** (self._looks - 1)
        return is_open and is_due and rise.rate * rise.measured_steps >= _LEAST_FOR_A_LOOK

    def _ask(self, snapshot: Snapshot, rise: Rise, step: int) -> None:
        self._looks += 1
        self._asked_at = step
        if (worker := running_worker(self._growing, snapshot.sizer.seen.values())) is None:
            return
        self._is_forked = worker.is_forked
        if 0 < worker.timeout < _LEAST_TIMEOUT:
            return
        paths = {id(place.obj): path for path, place in snapshot.places.items()}
        batches = max(_LEAST_BATCHES, math.ceil(self._patience / 10 / worker.num_workers))
        question = Question(
            rise.rate,
            # Each look is longer than the last, for a holder that gains only now and then.
            batches * 2 ** (self._looks - 1),
            paths.get(id(worker.dataset), "dataset"),
            paths.get(id(worker.collate_fn), "collate_fn"),
            self._modules,
            is_thorough=self._looks > 1,
        )
        self._request = Request(worker, question)

    def _collect(self, step: int) -> None:
        if self._request is None:
            return
        if (answer := self._request.answer()) is not None:
            self._request.close()
            self._request = None
            self._answer = answer
            self._answered_at = step
        elif self._last is not None and self._request.pid not in self._last.pids:
            self._request = None

    def _steps_to_full(self, step: int) -> float:
        """The workers take turns, so each makes only its share of the batches."""
        if self._answer is None or self._last is None:
            return math.inf
        return max(0.0, self._answer.batches_to_full * len(self._last.pids) - (step - self._answered_at))


def _copied_pages(snapshot: Snapshot, gained: float) -> Leak | None:
    """The container of Python objects that a data set reads, if it is large enough to explain the growth."""
    data_sets = [place.obj for place in snapshot.places.values() if issubclass(type(place.obj), Dataset)]
    names_read = {name for data_set in data_sets for code in _code_of(data_set) for name in code.co_names}
    containers = [place for place in snapshot.places.values() if place.items and place.name]
    read = [
        place for place in containers if _data_set_of(place) is not None or (place.scope and place.name in names_read)
    ]
    largest = max(read, key=lambda place: place.size.python_bytes, default=None)
    if largest is None or largest.name is None or largest.size.python_bytes < _COPIED_SHARE * gained:
        return None
    owner = _data_set_of(largest)
    found = by_name.mentions(snapshot.code.values() if owner is None else _code_of(owner), largest.name)
    origin = by_name.chosen([line for line in found if largest.name in line.assigned], found)
    facts = HolderFacts(items=largest.items)
    return Leak(Cause.COPIED_PAGES, "host_growth", largest.path, holder=facts, **at_lines(origin))


def _code_of(data_set: object) -> list[CodeType]:
    return [method.__code__ for kind in objects.lineage(type(data_set)) for method in objects.methods_of(kind).values()]


def _data_set_of(place: Place) -> object | None:
    owners = (above.obj for above in place.ancestry() if above is not place)
    return next((owner for owner in owners if issubclass(type(owner), Dataset)), None)
