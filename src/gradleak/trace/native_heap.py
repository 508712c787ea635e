"""Reads the C heap after every traced line, and notes the change that no variable or tensor accounts for."""

from __future__ import annotations

import io
import threading
import weakref
from collections import defaultdict
from functools import partial
from types import FrameType
from typing import Callable, NamedTuple

import numpy as np

from gradleak import torch_private
from gradleak.clock import Clock
from gradleak.heap.collector import all_tensors
from gradleak.heap.frames import forget_locals
from gradleak.heap.objects import is_exactly
from gradleak.heap.sizes import BYTES_PER_TENSOR, storages_of
from gradleak.heap.user_code import is_library_file
from gradleak.trace.heap_changes import HeapChanges
from gradleak.trace.lines import Line
from gradleak.trace.tracer import LineTracer

_SECONDS_PER_STEP = 0.5
_SECONDS_IN_ALL = 1.5
# mallinfo2 takes 5 microseconds on a tidy heap and 40 milliseconds on a fragmented one.
_SLOW_SECONDS = 0.0005
_YOUNGEST = 50
_MOST_STORAGES = 500
# Python takes smaller objects from pools of its own.
_LEAST_BYTES = 512
_BUFFERS = (np.ndarray, bytes, bytearray, str, list, io.BytesIO)
_WAITS = ("wait", "join")


class _Buffer(NamedTuple):
    bytes: int
    made_at: tuple[Line, ...]
    array: weakref.ref[np.ndarray] | None


class HeapRecorder:
    def __init__(self, read_heap: Callable[[], int | None], clock: Clock) -> None:
        self.changes = HeapChanges()
        self.tracer = LineTracer(self)
        self._read_heap = read_heap
        self._clock = clock
        self._storages: dict[int, tuple[int, Callable[[], bool]]] = {}
        """For each that was seen: the bytes that were put down to it, and whether it has been freed."""
        self._buffers: dict[int, _Buffer] = {}
        """By identity, the arrays and strings that the running functions' variables hold."""
        self._escaped: dict[int, _Buffer] = {}
        """Likewise, the arrays that have outlived their variables."""
        self._freed: dict[int, object] = {}
        """Those of them that have died since the last line."""
        self._seconds = defaultdict[int, float](float)
        """What the readings have cost, by step."""
        self._quickest = float("inf")
        self._heap = self._next_node = 0
        self._has_waited = False
        self._levels: list[int] = []
        """Of the heap, at the end of each step."""

    def resume(self) -> None:
        """What was allocated while it was paused counts for no line."""
        self._tensors_change(0)
        self._credit_freed_arrays()
        self._heap = self._read_heap() or 0
        self._next_node = torch_private.next_sequence_number()
        self.tracer.resume()

    def step_ended(self) -> None:
        if not self.tracer.is_stopped:
            self.changes.steps += 1
            self._levels.append(self._read_heap() or 0)

    def grows_often(self, rate: float) -> bool:
        """Whether the heap has gained in a third of the steps. If not, the leak may be one of every Nth step."""
        gains = sum(after - before > rate / 2 for before, after in zip(self._levels, self._levels[1:]))
        return 3 * gains >= len(self._levels)

    def close(self) -> None:
        self.tracer.stop()
        self._storages = {}
        self._escaped = {}
        forget_locals()

    def line_began(self, frame: FrameType) -> None:
        """Only the end of a line matters."""

    def called(self, frame: FrameType) -> None:
        self._has_waited |= frame.f_code.co_name in _WAITS and frame.f_code.co_filename == threading.__file__

    def line_ended(self, frame: FrameType | None) -> None:
        is_slow = self._quickest > _SLOW_SECONDS
        if is_slow and self._seconds and self._is_in_library(frame):
            return  # It counts for the user's calling line, which saves most of the readings.
        if self._note_change(frame) and not is_slow:
            # The notes have taken memory too. Their temporaries are gone by now, and so count for no line.
            self._heap = self._read_heap() or 0

    def _note_change(self, frame: FrameType | None) -> bool:
        """Returns whether the heap has changed."""
        # First, as it renews Python's copy of the variables, which frees their old values.
        in_buffers = self._buffers_change(frame)
        start = self._clock.cpu()
        heap = self._read_heap() or 0
        self._spend(self._clock.cpu() - start)
        change = heap - self._heap - in_buffers
        next_node = torch_private.next_sequence_number()
        # Backward will free what a graph has saved, and what another thread allocates is not this line's.
        is_doubtful = next_node != self._next_node or self._has_waited
        self._heap = heap
        self._next_node = next_node
        self._has_waited = False
        if not change:
            return False
        if abs(change) >= _LEAST_BYTES // 2:
            change -= self._tensors_change(change)
        if frame is not None:
            self.changes.add(self.tracer.lines(frame), change, is_doubtful)
        return True

    def _is_in_library(self, frame: FrameType | None) -> bool:
        innermost = next(self.tracer.stack(frame), None)
        return innermost is not None and is_library_file(innermost[0].f_code.co_filename)

    def _spend(self, seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        self._seconds[self.changes.steps] += seconds
        if self._seconds[self.changes.steps] > _SECONDS_PER_STEP or sum(self._seconds.values()) > _SECONDS_IN_ALL:
            self.tracer.stop()

    def _buffers_change(self, frame: FrameType | None) -> int:
        """The bytes of the buffers that the variables have gained, less those that they have lost."""
        values = [value for running, _ in self.tracer.stack(frame) for value in list(running.f_locals.values())]
        before = self._buffers
        change = -sum(buffer.bytes for buffer in before.values()) - self._credit_freed_arrays()
        self._buffers = {}
        for value in values:
            if not is_exactly(value, *_BUFFERS) or value.__sizeof__() <= _LEAST_BYTES:
                continue
            identity = id(value)
            if identity in self._escaped:
                change -= self._credit(identity)
            made_at = before[identity].made_at if identity in before else self.tracer.lines(frame)
            array = weakref.ref(value) if type(value) is np.ndarray else None
            self._buffers[identity] = _Buffer(value.__sizeof__(), made_at, array)
        for identity, buffer in before.items():
            if identity not in self._buffers and buffer.array and (survivor := buffer.array()) is not None:
                # It has outlived its variable, so it counts for the line that made it, for as long as it lives.
                self.changes.add(buffer.made_at, buffer.bytes, is_doubtful=False)
                reference = weakref.ref(survivor, partial(self._freed.__setitem__, identity))
                self._escaped[identity] = buffer._replace(array=reference)
                change += buffer.bytes
        return change + sum(buffer.bytes for buffer in self._buffers.values())

    def _credit_freed_arrays(self) -> int:
        freed = 0
        while self._freed:
            identity, _ = self._freed.popitem()
            freed += self._credit(identity)
        return freed

    def _credit(self, identity: int) -> int:
        """Takes an array that outlived its variable off the line that made it, and returns its bytes."""
        buffer = self._escaped.pop(identity)
        self.changes.add(buffer.made_at, -buffer.bytes, is_doubtful=False)
        return buffer.bytes

    def _tensors_change(self, room: int) -> int:
        """The bytes of the storages that are new, less those that have died. A new one must fit in `room`."""
        dead = [identity for identity, (_, is_freed) in self._storages.items() if is_freed()]
        change = -sum(self._storages.pop(identity)[0] for identity in dead)
        # What was made last stands at the end of the collector's youngest generation.
        young = all_tensors(generation=0)[-_YOUNGEST:]
        self.tracer.events_left -= len(young) + len(self._storages) // 8
        with torch_private.no_overrides():
            for tensor in young:
                for identity, size, device in storages_of(tensor)[:1]:
                    if identity in self._storages or len(self._storages) >= _MOST_STORAGES:
                        continue
                    # One that does not fit is a view of an older storage, or its bytes are an array's.
                    is_new = device == "cpu" and change + size <= room + BYTES_PER_TENSOR
                    counted = size if is_new else 0
                    self._storages[identity] = counted, torch_private.storage_is_freed(tensor)
                    change += counted
        return change
