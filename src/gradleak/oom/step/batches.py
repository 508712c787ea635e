"""The shapes of a run's batches, and the variable in which its loop keeps the current one."""

from __future__ import annotations

import inspect
import math
from collections import UserDict
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.frames import locals_of
from gradleak.heap.objects import SCALARS, Category, Shapes, is_exactly
from gradleak.heap.user_code import is_library_file
from gradleak.oom.step.storages import shape_of

Batch = dict[str, tuple[int, ...]]
"""The shape of each tensor, by its place in the batch, such as `['input_ids']`."""

BATCH_NAMES = ("batch", "inputs")
"""What frameworks call the batch."""
_MOST_TENSORS = 64
_MOST_ITEMS = 1024
_DEEPEST = 3
_CONTAINERS = (dict, list, tuple)
# Every one of the first batches is looked at, and later ones ever more seldom.
_GAP_SHARE = 0.2


def shapes_of(batch: object) -> Batch:
    found: Batch = {}
    for label, tensor in _tensors(batch, "", _DEEPEST, Shapes()):
        found[label] = shape_of(tensor)
        if len(found) == _MOST_TENSORS:
            break
    return found


def arguments_of(variables: Mapping[str, Any]) -> object:
    """The inputs of a module, from the variables of its call."""
    args = variables.get("args", ())
    kwargs = variables.get("kwargs", {})
    return args[0] if len(args) == 1 and not kwargs else {**dict(enumerate(args)), **kwargs}


def elements(batch: Batch) -> int:
    return sum(map(math.prod, batch.values()))


def batch_size(batch: Batch) -> int | None:
    """The first axis, if all tensors agree on it."""
    sizes = {shape[0] for shape in batch.values() if shape}
    return sizes.pop() if len(sizes) == 1 else None


def tensors_among(variables: Mapping[str, Any]) -> Iterator[Tensor]:
    """Those that the variables hold themselves, or in a dict, a list or a tuple."""
    for value in variables.values():
        if issubclass(type(value), dict):
            value = list(dict.values(value))
        items = value[-_MOST_ITEMS:] if is_exactly(value, list, tuple) else (value,)
        for item in items:
            if issubclass(type(item), Tensor):
                yield item


def variables_of(frame: FrameType) -> dict[str, object]:
    return locals_of(frame) if frame.f_code.co_flags & inspect.CO_OPTIMIZED else dict(frame.f_globals)


def frames_above(frame: FrameType | None) -> list[FrameType]:
    """This frame and its callers, outermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def _tensors(value: object, label: str, depth: int, shapes: Shapes) -> Iterator[tuple[str, Tensor]]:
    if issubclass(type(value), Tensor):
        yield label, value  # type: ignore[misc]
    elif depth and id(type(value)) not in SCALARS:
        shape = shapes.of(value)
        if _is_user_dict(value):
            yield from _tensors(objects.attributes(value, shape).get("data"), label, depth, shapes)
        elif shape.category in (Category.CONTAINER, Category.OBJECT):
            is_container = shape.category is Category.CONTAINER
            edges = objects.item_edges(value, shape, _MOST_TENSORS) if is_container else objects.edges(value, shape)
            for link, key, child in edges[:_MOST_TENSORS]:
                yield from _tensors(child, label + objects.spell(link, key), depth - 1, shapes)


class Batches:
    """A sample of the batches that fitted."""

    def __init__(self) -> None:
        self.seen: list[Batch] = []
        self.due = 1
        self.last_seen_at = 0
        self._variable: tuple[CodeType, str] | None = None

    @property
    def name(self) -> str:
        return self._variable[1] if self._variable else "batch"

    def see(self, step: int, batch: object) -> Batch:
        """Call it from the loop, at the end of a step. Without `batch`, the loop's variable is read."""
        self.due = step + math.ceil(_GAP_SHARE * step)
        found = self.current(frames_above(inspect.currentframe())[:-1]) if batch is None else shapes_of(batch)
        if found:
            self.seen.append(found)
            self.last_seen_at = step
        return found

    def current(self, frames: Iterable[FrameType]) -> Batch:
        code, name = self._variable or (None, "")
        return next((shapes_of(variables_of(frame).get(name)) for frame in frames if frame.f_code is code), {})

    def find_variable(self, batch: object, model_inputs: Batch) -> None:
        """It is the outermost that holds `batch`. Or else the smallest with a tensor shaped like the model's input."""
        wanted = max(model_inputs.values(), key=math.prod, default=None)
        least = (math.inf, True)
        for frame in frames_above(inspect.currentframe())[:-1]:
            if str(frame.f_globals.get("__name__")).startswith("gradleak."):
                continue
            is_library = is_library_file(frame.f_code.co_filename)
            for name, value in variables_of(frame).items():
                if batch is not None and value is batch:
                    self._variable = frame.f_code, name
                    return
                if batch is None and (name in BATCH_NAMES or not is_library) and _may_be_batch(value):
                    found = shapes_of(value)
                    if wanted in found.values() and (rank := (len(found), name not in BATCH_NAMES)) < least:
                        self._variable = (frame.f_code, name)
                        least = rank


def _may_be_batch(value: Any) -> bool:
    if issubclass(type(value), Tensor):
        return not issubclass(type(value), torch.nn.Parameter) and not torch_private.has_graph(value)
    return (issubclass(type(value), _CONTAINERS) or _is_user_dict(value)) and not objects.is_namespace(value)


def _is_user_dict(value: object) -> bool:
    """`issubclass` with an abstract class would hash the value's class, and so run its metaclass's code."""
    return type.__subclasscheck__(UserDict, type(value))
