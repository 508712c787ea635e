"""Adds up the memory behind a set of objects, each object and each storage once."""

from __future__ import annotations

import io
import mmap
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.faults import reraise_if_signal
from gradleak.heap import objects
from gradleak.heap.objects import SCALARS, Category, Shape, Shapes

MOST_OBJECTS = 150_000
SAMPLED_ITEMS = 256
_OLDEST_ITEMS = 64
_LEAST_ITEM_BYTES = 256
_LEAST_PER_HOLDER, _MOST_PER_HOLDER = 64, 12_000
# The Python object, the TensorImpl, the StorageImpl and the allocator's alignment.
BYTES_PER_TENSOR = 512
# The least that torch's CUDA allocator hands out, and the unit that it rounds up to.
CUDA_BLOCK = 512


@dataclass
class Size:
    python_bytes: float = 0.0
    cpu_bytes: float = 0.0
    gpu_bytes: float = 0.0
    tensors: float = 0.0
    graphs: float = 0.0
    """Tensors that keep autograd nodes alive."""
    natives: float = 0.0
    """Objects of C extensions, whose true size cannot be seen."""
    shared_bytes: float = 0.0
    """The part of `cpu_bytes` that is in shared memory, in whole pages."""
    descriptors: float = 0.0
    threads: float = 0.0
    """Those that are running."""
    weight_bytes: float = 0.0
    """The part of `cpu_bytes` and `gpu_bytes` that is in parameters."""

    def add(self, other: Size, times: float = 1.0) -> None:
        self.python_bytes += other.python_bytes * times
        self.cpu_bytes += other.cpu_bytes * times
        self.gpu_bytes += other.gpu_bytes * times
        self.tensors += other.tensors * times
        self.graphs += other.graphs * times
        self.natives += other.natives * times
        self.shared_bytes += other.shared_bytes * times
        self.descriptors += other.descriptors * times
        self.threads += other.threads * times
        self.weight_bytes += other.weight_bytes * times

    def times(self, factor: float) -> Size:
        product = Size()
        product.add(self, factor)
        return product

    def on(self, gpu: bool) -> float:
        return self.gpu_bytes if gpu else self.host_bytes

    @property
    def host_bytes(self) -> float:
        return self.python_bytes + self.cpu_bytes + self.tensors * BYTES_PER_TENSOR

    @property
    def bytes(self) -> float:
        return self.host_bytes + self.gpu_bytes


class Holding:
    """What one holder was seen to hold."""

    __slots__ = ("is_partial", "is_tree", "items", "model", "newest", "oldest", "per_item", "size", "tensors")

    def __init__(self) -> None:
        self.size = Size()
        self.tensors: list[Tensor] = []
        """Those that were looked at, newest first."""
        self.items = 0
        self.newest: Any = None
        self.model: str | None = None
        """The class of the first module that was met in it."""
        self.per_item: Size | None = None
        """Set where the size was estimated from a sample of the items."""
        self.oldest: dict[int, Size] | None = None
        """If it is a dict that was sampled: its first items, by their keys' identity."""
        self.is_partial = False
        """Whether the size is a lower bound."""
        self.is_tree = False
        """Whether it is a node of a tree or a linked list, in which no container stands for the whole."""


class Sizer:
    """
    Args:
        every_graph: Look at every item of a container that holds graphs, and not at a sample.
    """

    def __init__(self, every_graph: bool = False) -> None:
        self.shapes = Shapes()
        # Holds what it has seen, so that no identity is reused by a temporary.
        self.seen: dict[int, object] = {}
        self.storages: set[int] = set()
        self.graph_tensors: list[Tensor] = []
        self.gpu: str | None = None
        self.visited = 0
        self._every_graph = every_graph

    @property
    def is_exhausted(self) -> bool:
        return self.visited >= MOST_OBJECTS

    def add_object(self, obj: Any, shape: Shape, holding: Holding, size: Size) -> None:
        """Count `obj` itself, and nothing that it refers to."""
        self.visited += 1
        if shape.category is Category.TENSOR:
            holding.tensors.append(obj)
            self.add_tensor(obj, size)
            return
        size.python_bytes += objects.own_bytes(obj, shape)
        if shape.category is Category.MODULE:
            holding.model = holding.model or objects.name_of(type(obj))
        elif shape.category is Category.OBJECT:
            size.natives += shape.is_native
            size.descriptors += type(obj) is io.FileIO and not obj.closed
            size.threads += issubclass(type(obj), threading.Thread) and _is_running(obj)

    def add_tensor(self, tensor: Tensor, size: Size) -> None:
        size.tensors += 1
        if torch_private.has_graph(tensor):
            size.graphs += 1
            self.graph_tensors.append(tensor)
        for identity, length, device in storages_of(tensor):
            if identity in self.storages:
                continue
            self.storages.add(identity)
            if issubclass(type(tensor), torch.nn.Parameter):
                size.weight_bytes += length
            if device != "cpu":
                size.gpu_bytes += length
                self.gpu = device
                continue
            size.cpu_bytes += length
            if torch_private.is_shared(tensor):
                size.shared_bytes += _rounded(length, mmap.PAGESIZE)
                size.descriptors += torch.multiprocessing.get_sharing_strategy() == "file_descriptor"

    def add_holders(self, holders: Sequence[tuple[object, Holding]]) -> None:
        """Count each object, which the caller has already put in `seen`, and all behind it.

        They share the bound, so that a data set cannot use it up. A share is a power of two, and so seldom changes
        between snapshots: an estimate from another sample would look like a gain or a loss.
        """
        large = sum(id(type(obj)) not in SCALARS for obj, _ in holders)
        share = max(_LEAST_PER_HOLDER, min(_MOST_PER_HOLDER, MOST_OBJECTS // 2 >> large.bit_length()))
        for obj, holding in holders:
            del self.seen[id(obj)]
            allowance = _MOST_PER_HOLDER if self._every_graph else share
            self._add_all([obj], holding, holding.size, allowance, outermost=not holding.is_tree)

    def _add_all(self, stack: list[Any], holding: Holding, size: Size, allowance: int, outermost: bool = False) -> None:
        end = self.visited + allowance
        heaviest = -1.0
        while stack:
            if self.visited >= end or self.is_exhausted:
                holding.is_partial = True
                return
            obj = stack.pop()
            if id(obj) in self.seen:
                continue
            self.seen[id(obj)] = obj
            if id(type(obj)) in SCALARS:
                self.visited += 1
                size.python_bytes += sys.getsizeof(obj)
                continue
            shape = self.shapes.of(obj)
            if shape.category is Category.DEAD_END or objects.is_namespace(obj):
                continue
            self.add_object(obj, shape, holding, size)
            stack += [child for _, _, child in objects.edges(obj, shape)]
            if shape.category is not Category.CONTAINER:
                continue
            count = objects.length(obj, shape)
            if count > 8 and (outermost or count > SAMPLED_ITEMS):
                bytes_before = size.bytes
                per_item = self._add_sample(obj, shape, holding, size, (end - self.visited) * 3 // 4)
                # The longest container may be mere bookkeeping, such as a table's list of weak references.
                if outermost and size.bytes - bytes_before > heaviest:
                    heaviest = size.bytes - bytes_before
                    holding.items, holding.per_item = count, per_item
                    holding.newest = objects.newest_item(obj, shape)
                    is_table = shape.container is dict and per_item and per_item.bytes >= _LEAST_ITEM_BYTES
                    holding.oldest = self._measure_oldest(obj, allowance // 2) if is_table else None
            else:
                for item in reversed(objects.newest_items(obj, shape, count)):
                    stack += item if shape.container is dict else item[1:]

    def _measure_oldest(self, table: object, allowance: int) -> dict[int, Size]:
        """The newest items do not show that the others grow, as each user's history does. These count in no total."""
        sizes, end = {}, self.visited + allowance
        for key, item in objects.oldest_items(table, _OLDEST_ITEMS):
            if id(item) not in self.seen and self.visited < end:
                scratch = Holding()
                self._add_all([item], scratch, scratch.size, allowance // 16)
                sizes[id(key)] = scratch.size
        return sizes

    def _add_sample(self, obj: object, shape: Shape, holding: Holding, size: Size, allowance: int) -> Size | None:
        """Measure the newest items, and scale up. Returns the mean item if any were left out."""
        start = 0 if shape.container is dict else 1
        if not (items := objects.newest_items(obj, shape, SAMPLED_ITEMS)):
            return None  # Another thread has just emptied it.
        count, end = max(len(items), objects.length(obj, shape)), self.visited + allowance
        # The first item takes whatever all of them share, and so is not scaled.
        self._add_all(list(items[0][start:]), holding, size, allowance // 4)
        sample, measured = Size(), 0
        for item in items[1:]:
            self._add_all(list(item[start:]), holding, sample, allowance // 4)
            measured += 1
            if self.visited >= end:
                break
        if self._every_graph and sample.graphs:
            rest = objects.newest_items(obj, shape, MOST_OBJECTS)
            self._add_all([part for item in rest for part in item[start:]], holding, Size(), MOST_OBJECTS)
        size.add(sample, (count - 1) / max(measured, 1))
        if measured == count - 1:
            return None
        return sample.times(1 / max(measured, 1))


def size_of(items: Sequence[object]) -> float:
    return estimate(items).bytes


def estimate(items: Sequence[object], is_thorough: bool = False) -> Size:
    """From a few dozen objects, or from a few thousand."""
    sizer, holding = Sizer(), Holding()
    sizer._add_all(list(items), holding, holding.size, _MOST_PER_HOLDER if is_thorough else _LEAST_PER_HOLDER)
    return holding.size


def storages_of(tensor: Tensor) -> list[tuple[int, int, str]]:
    try:
        found = torch_private.storages_of(tensor)
    except (RuntimeError, NotImplementedError) as error:
        reraise_if_signal(error)
        return []  # Batched, functional and MKL-DNN tensors have no storage to show.
    if len(found) == 1 and found[0][2] == "cpu":
        return found
    return [(key, _rounded(size, CUDA_BLOCK) if "cuda" in device else size, device) for key, size, device in found]


def bytes_of(tensor: Tensor) -> int:
    return sum(size for _, size, _ in storages_of(tensor))


def _is_running(thread: threading.Thread) -> bool:
    """A subclass may override `is_alive`."""
    return id(thread) in map(id, list(vars(threading)["_active"].values()))


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
