"""Looks at one holder after every line, to tell whether that line made it grow."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import islice
from types import CodeType, FrameType
from typing import Any, Callable, NamedTuple

from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.walk import SIZING_CAP, walk
from gradleak.faults import reraise_if_signal
from gradleak.heap import objects
from gradleak.heap.frames import may_keep_its_locals
from gradleak.heap.objects import Category, Link, Shapes
from gradleak.heap.reach import Hop, Route, tensors_in
from gradleak.heap.sizes import size_of
from gradleak.heap.snapshot import Place

_MOST_NEW_ITEMS = 8
_MOST_NEW_NODES = 200
_MOST_SLOTS = 2_048
_Step = Callable[[Any], Any]


class Gain(NamedTuple):
    """What one line added."""

    nodes: int
    bytes: float
    heads: list[Tensor]
    """The tensors with graphs among it."""
    item: object = None
    """The newest thing that was stored."""


class Probe:
    """Follows the holder's path anew each time, so it keeps no holder alive and notices one that is replaced.

    Args:
        below: The way on from `place`, where what grows is inside it.
        watches_slots: Also notice an item that takes the place of another.
    """

    def __init__(self, place: Place, below: Route, shapes: Shapes, watches_slots: bool = False) -> None:
        places = list(place.ancestry())[::-1]
        hops = [Hop(above.obj, inner.link, inner.key, inner.obj) for above, inner in zip(places, places[1:])]
        self._start: Any = None
        self._frame_code: CodeType | None = None
        self._steps: list[_Step] = []
        self._shapes = shapes
        self._state: tuple[int, int] = (0, 0)
        self._nodes = 0
        self._watches_slots = watches_slots
        self._slots: list[int] = []
        self._begin_at(places[0])
        for hop in (*hops, *below):
            if (step := _step(hop, shapes)) is None:
                # No name leads through an object of C's, so the path starts again behind it.
                self._start, self._steps, self._frame_code = hop.child, [], None
            else:
                self._steps.append(step)

    def _begin_at(self, root: Place) -> None:
        scope, name = root.scope, root.name
        self._frame_code = scope if type(scope) is CodeType else None
        self._variable = name
        if scope is None:
            self._start = root.obj
        elif self._frame_code is not None:
            self._remember(root.obj)
        elif issubclass(type(scope), type):
            self._start, self._steps = scope, [lambda kind: objects.member(kind, name)]
        else:
            self._start, self._steps = scope, [lambda variables: variables.get(name)]

    @property
    def reads_locals(self) -> bool:
        return self._frame_code is not None

    def look(self, frame: FrameType | None, step_began: int) -> Gain | None:
        """What the holder has gained since the last look. `step_began` is the number of the step's first node."""
        holder = self._holder(frame)
        before, self._state = self._state, self._state_of(holder)
        replaced = self._new_in_slots(holder)
        if holder is None or (before == self._state and not replaced):
            return None
        with torch_private.no_overrides():
            if before == self._state:
                return self._gain_of_items(replaced[-_MOST_NEW_ITEMS:], added=0)
            return self._gain(holder, before, step_began)

    def step_ended(self) -> None:
        self._nodes = 0

    def _remember(self, value: object) -> None:
        """What a local variable has can also grow while its function is not running. A tensor is only replaced."""
        self._start = None if issubclass(type(value), Tensor) else value

    def _root(self, frame: FrameType | None) -> Any:
        if self._frame_code is not None and not may_keep_its_locals(self._frame_code):
            while frame is not None and frame.f_code is not self._frame_code:
                frame = frame.f_back
            if frame is not None:
                value = frame.f_locals.get(str(self._variable))
                self._remember(value)
                return value
        if sys.getrefcount(self._start) <= 2:
            self._start = None  # Its owner has let go, and only this probe is left.
        return self._start

    def _holder(self, frame: FrameType | None) -> Any:
        found = self._root(frame)
        try:
            for step in self._steps:
                found = step(found)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reraise_if_signal(error)
            return None  # The path has been cut.
        return found

    def _state_of(self, holder: Any) -> tuple[int, int]:
        shape = self._shapes.of(holder)
        if shape.category is Category.TENSOR:
            return id(holder), torch_private.version_of(holder)
        return id(holder), objects.extent(holder, shape)

    def _gain(self, holder: Any, before: tuple[int, int], step_began: int) -> Gain | None:
        shape, added = self._shapes.of(holder), self._state[1] - before[1]
        if shape.category is Category.TENSOR and torch_private.has_graph(holder):
            # Of several lines that add to one total, the one that brings the step's graph along is the leak.
            reached = len(walk([holder], cap=SIZING_CAP, oldest=step_began, most=_MOST_NEW_NODES).nodes)
            nodes = max(1, reached - self._nodes) if reached else 0
            self._nodes = reached
            return Gain(nodes, 0, [holder], holder)
        if shape.category is Category.CONTAINER:
            newest = objects.newest_items(holder, shape, min(max(added, 1), _MOST_NEW_ITEMS))
            return self._gain_of_items([item for _, item in newest], added)
        if added > 0 or before[0] != id(holder):
            return Gain(0, max(1, added), [], holder)
        return None

    def _gain_of_items(self, items: list[object], added: int) -> Gain | None:
        inside = tensors_in(items, self._shapes, self._is_data)
        heads = [tensor for tensor, _ in inside if torch_private.has_graph(tensor)]
        # A slot that is overwritten, or a window that is rebuilt, adds no item and may still add a graph.
        if not items or added < 0 or not (added or heads):
            return None
        return Gain(len(heads), size_of(items) * added / len(items), heads, items[0])

    def _new_in_slots(self, holder: object) -> list[object]:
        shape = self._shapes.of(holder)
        if not self._watches_slots or not shape.container or objects.length(holder, shape) > _MOST_SLOTS:
            return []
        items = objects.values_of(holder, shape)
        before, self._slots = self._slots, list(map(id, items))
        if before == self._slots:
            return []
        return [item for item, earlier in zip(items, before) if id(item) != earlier]

    def _is_data(self, obj: object) -> bool:
        return self._shapes.of(obj).category is not Category.MODULE


def _step(hop: Hop, shapes: Shapes) -> _Step | None:
    """Takes the hop without running any code of the user's. None if it cannot be repeated."""
    shape, key = shapes.of(hop.holder), hop.key
    if hop.link is Link.ATTRIBUTE:
        return lambda obj: objects.attribute(obj, shapes.of(obj), key)
    if hop.link is Link.ITEM and shape.container is not dict:
        return lambda obj: shape.container.__getitem__(obj, key)
    if hop.link in (Link.CELL, Link.DEFAULT):
        return lambda obj: next((found for _, name, found in objects.function_edges(obj) if name == key), None)
    values: Sequence[int] = list(map(id, dict.values(hop.holder))) if shape.container is dict else ()
    if id(hop.child) not in values:
        return None
    position = values.index(id(hop.child))

    def value_in(obj: Any) -> object:
        # Hashing any other key could run the user's code. And a hook gets a new key each time that it is registered.
        if hop.link is Link.ITEM and dict.__contains__(obj, key):
            return dict.get(obj, key)
        return next(islice(dict.values(obj), position, None), None)

    return value_in
