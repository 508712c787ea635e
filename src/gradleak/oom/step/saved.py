"""The storages that a graph keeps for backward."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.walk import SIZING_CAP, Walk, walk
from gradleak.heap.objects import Shapes
from gradleak.heap.reach import context_attributes, tensors_in
from gradleak.heap.sizes import storages_of
from gradleak.oom.step.backward import square_key
from gradleak.oom.step.storages import Tally, own_bytes, plain_tensors, shape_of
from gradleak.torch_private import Node

_MOST_NODES = 50_000


class Saved(NamedTuple):
    """One storage, as the first node to save it saw it. It keeps neither the node nor the data alive."""

    identity: int
    bytes: int
    device: str
    number: int
    """The node's sequence number."""
    operation: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    slice_bytes: int | None
    """Set if the tensor is a part of its storage and has no history, as a batch that is cut from a data set is."""
    is_freed: Callable[[], bool]
    """While this lives, no other storage can take the identity."""
    has_graph: bool = False


class Graph(NamedTuple):
    saved: list[Saved]
    leaves: list[tuple[int, Tensor]]
    """Each after the sequence number of the newest node that uses it."""
    is_whole: bool
    walked: Walk
    has_packed_tensors: bool
    """Whether a hook stands for some of what it saved, as under a checkpoint."""


def look_into(heads: Iterable[Tensor]) -> Graph:
    """What `heads` keep for backward, oldest first, without their parameters. It runs none of the user's code."""
    found = walk(heads, cap=SIZING_CAP, most=_MOST_NODES, mark_whole=False)
    leaves = [(number, leaf.variable) for number, leaf in found.leaves]
    weights = Tally()
    shapes = Shapes()
    saved = []
    weights.add(leaf for _, leaf in leaves if issubclass(type(leaf), torch.nn.Parameter))
    seen = weights.seen
    unpack_hooks: list[object] = []
    savers = set(filter(torch_private.can_save, found.kinds))
    for node, number in zip(reversed(found.nodes), reversed(found.numbers)):
        if type(node) not in savers:
            continue
        for kept in _kept_by(node, shapes, unpack_hooks):
            for tensor in plain_tensors(kept):
                for identity, size, device in storages_of(tensor):
                    if identity not in seen:
                        seen.add(identity)
                        saved.append(_describe(tensor, identity, size, device, number, type(node).__name__))
    is_whole = torch_private.shows_saved_tensors() and not (found.capped or found.stopped)
    return Graph(saved, leaves, is_whole, found, bool(unpack_hooks))


def describe_held(tensors: Iterable[Tensor]) -> list[Saved]:
    """The same record for tensors that no node has saved, one for each storage."""
    found: dict[int, Saved] = {}
    for tensor in tensors:
        for plain in plain_tensors(tensor):
            for identity, size, device in storages_of(plain):
                if identity not in found:
                    described = _describe(plain, identity, size, device, 0, "")
                    found[identity] = described._replace(has_graph=torch_private.has_graph(tensor))
    return list(found.values())


def squares_in(saved: Iterable[Saved]) -> set[tuple[int, int]]:
    """The keys of the attention weights. A width may happen to equal the length, so only a softmax counts."""
    keys = (square_key(storage.shape) for storage in saved if storage.operation.startswith(("Softmax", "SafeSoftmax")))
    return set(filter(None, keys))


def _kept_by(node: Node, shapes: Shapes, unpack_hooks: list[object]) -> list[Tensor]:
    tensors: list[Tensor] = []
    others: list[Any] = []
    for data, unpack_hook in torch_private.saved_by(node):
        if issubclass(type(data), Tensor):
            tensors.append(data)
        else:
            others.append(data)
        if unpack_hook is not None:
            unpack_hooks.append(unpack_hook)
            others += torch_private.checkpoint_inputs(unpack_hook)
    if torch_private.is_context(node):
        others += context_attributes(node, shapes).values()
    for other in others:
        tensors += (other,) if issubclass(type(other), Tensor) else _tensors_behind(other, shapes)
    return tensors


def _tensors_behind(value: object, shapes: Shapes) -> Iterator[Tensor]:
    """A module on a `ctx` is there anyway, and so are a parameter's gradient and hooks."""
    for tensor, route in tensors_in(value, shapes, lambda obj: not issubclass(type(obj), torch.nn.Module)):
        if not any(issubclass(type(hop.holder), Tensor) for hop in route):
            yield tensor


def _describe(tensor: Tensor, identity: int, size: int, device: str, number: int, operation: str) -> Saved:
    is_dense = torch_private.read(tensor, "layout") is torch.strided
    is_slice = is_dense and not torch_private.requires_grad(tensor) and own_bytes(tensor) < size
    return Saved(
        identity,
        size,
        device,
        number,
        operation,
        shape_of(tensor),
        torch_private.read(tensor, "dtype"),
        own_bytes(tensor) if is_slice else None,
        torch_private.storage_is_freed(tensor) if is_dense else lambda: True,
    )
