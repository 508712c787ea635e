"""The objects and tensors that one value holds, with the route to each."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.objects import SCALARS, Category, Link, Shapes
from gradleak.torch_private import Node

_MOST_OBJECTS = 2_000
_MOST_ITEMS = 256


class Hop(NamedTuple):
    holder: Any
    link: Link
    key: Any
    child: Any


Route = tuple[Hop, ...]


def tensors_in(
    value: object, shapes: Shapes, may_enter: Callable[[object], bool] = lambda _: True
) -> Iterator[tuple[Tensor, Route]]:
    """Nearest first, within a bound."""
    return (found for found in objects_in(value, shapes, may_enter) if issubclass(type(found[0]), Tensor))


def objects_in(
    value: object, shapes: Shapes, may_enter: Callable[[object], bool] = lambda _: True, most_items: int = _MOST_ITEMS
) -> Iterator[tuple[Any, Route]]:
    """`value` and all that it leads to, but for scalars. Nearest first, within a bound."""
    queue: deque[tuple[Any, Route]] = deque([(value, ())])
    seen = {id(value): value}
    while queue:
        obj, route = queue.popleft()
        if id(type(obj)) in SCALARS or torch_private.is_context(obj) or objects.is_namespace(obj):
            continue
        shape = shapes.of(obj)
        if shape.category is not Category.TENSOR and (shape.category is Category.DEAD_END or not may_enter(obj)):
            continue
        yield obj, route
        if len(seen) >= _MOST_OBJECTS:
            continue
        found = objects.edges(obj, shape)
        if shape.category is Category.CONTAINER:
            found += objects.item_edges(obj, shape, most_items)
        for link, key, child in found:
            if id(child) not in seen:
                seen[id(child)] = child
                queue.append((child, (*route, Hop(obj, link, key, child))))


def context_attributes(ctx: Node, shapes: Shapes) -> dict[str, Any]:
    return dict(objects.attributes(ctx, shapes.of(ctx)))


def held_by_node(node: Node, shapes: Shapes) -> Iterator[tuple[Tensor, str | None]]:
    """What a node keeps for backward: each tensor, and the `ctx` attribute that holds it if one does."""
    for saved, _ in torch_private.saved_by(node):
        for tensor, _ in tensors_in(saved, shapes):
            yield tensor, None
    if torch_private.is_context(node):
        for name, value in context_attributes(node, shapes).items():
            for tensor, _ in tensors_in(value, shapes, _is_not_module):
                yield tensor, name


def _is_not_module(obj: object) -> bool:
    """A module on a `ctx` is there anyway, so its weights are no cost of the graph."""
    return not issubclass(type(obj), torch.nn.Module)
