"""Adds up tensors by their storages, so that views and tied weights count once."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.gradients import grads_of
from gradleak.heap.objects import Shapes
from gradleak.heap.sizes import storages_of


def plain_tensors(tensor: Tensor) -> list[Tensor]:
    """The tensor itself, or those that a wrapper keeps its data in, such as this rank's shard of a DTensor."""
    if not torch_private.is_wrapper(type(tensor)):
        return [tensor]
    found = []
    for _, name, inner in objects.edges(tensor, Shapes().of(tensor)):
        if issubclass(type(inner), Tensor) and name != "grad" and inner is not tensor:
            found += plain_tensors(inner)
    return found


def gradients_of(tensors: Iterable[Tensor]) -> dict[int, Tensor]:
    """By the identity of each tensor that has one."""
    leaves = list(filter(torch_private.is_leaf, tensors))
    return {id(leaf): gradient for leaf, gradient in zip(leaves, grads_of(leaves)) if gradient is not None}


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """A nested tensor has no shape, and is given as flat."""
    is_nested = torch_private.read(tensor, "is_nested")
    sizes = (torch_private.read(tensor, "numel")(),) if is_nested else torch_private.read(tensor, "shape")
    return tuple(map(_known, sizes))


def own_bytes(tensor: Tensor) -> int:
    """Those of its elements, which for a view can be far fewer than its storage has."""
    return _known(torch_private.read(tensor, "numel")()) * _known(torch_private.read(tensor, "element_size")())


def _known(size: object) -> int:
    """To ask for the value of a symbolic size would fix it in the graph that is being exported."""
    return size if type(size) is int else 0


class Tally:
    """Counts a storage the first time that it is added. The tensors must outlive it, as identities are reused."""

    def __init__(self, device: str | None = None) -> None:
        self.seen: set[int] = set()
        self._device = device

    def copy(self) -> Tally:
        tally = Tally(self._device)
        tally.seen.update(self.seen)
        return tally

    def add(self, tensors: Iterable[Tensor | None]) -> int:
        """The bytes on the device that no earlier tensor has brought."""
        total = 0
        for tensor in tensors:
            if tensor is None:
                continue
            for plain in plain_tensors(tensor):
                for identity, size, device in storages_of(plain):
                    if identity not in self.seen and self._device in (None, device):
                        self.seen.add(identity)
                        total += size
        return total
