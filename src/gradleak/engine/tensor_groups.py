"""The live tensors that a snapshot has not reached, by their sort."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import Parameter

from gradleak import torch_private
from gradleak.autograd.cost import graph_cost
from gradleak.autograd.timeline import Timeline
from gradleak.detect.rise import Rise
from gradleak.explain.cpp_holders import sort_of
from gradleak.explain.leak import Leak
from gradleak.heap import objects
from gradleak.heap.collector import all_tensors
from gradleak.heap.sizes import Size, Sizer, bytes_of
from gradleak.heap.snapshot import Snapshot

_MOST_SORTED = 5_000
_SAMPLE = 128
_MANY_TENSORS = 4


@dataclass
class Attempt:
    """The last one to find a group's cause."""

    evidence: object = None
    sample_size: int = 0
    """Of the sample that the backward search took its start from."""
    is_unfinished: bool = False
    """Whether that search ran out of time."""


@dataclass
class TensorGroup:
    """The unreachable tensors of one sort."""

    size: Size = field(default_factory=Size)
    sample: list[weakref.ref[Tensor]] = field(default_factory=list)
    """With the one to search from first."""
    gpu: str | None = None
    rise: Rise | None = None
    per_byte: Size = field(default_factory=Size)
    """What its last gain was made of."""
    leak: Leak | None = None
    attempt: Attempt = field(default_factory=Attempt)
    size_beside_graphs: float = 0.0
    """Its bytes when a holder of graphs last grew, whose saved tensors are unreachable too."""

    @property
    def rate(self) -> Size:
        return self.per_byte.times(self.rise.rate if self.rise else 0)


class Sorter:
    def __init__(self) -> None:
        self._at_first_scan: frozenset[int] | None = None

    def groups_outside(self, snapshot: Snapshot) -> dict[str, TensorGroup]:
        reached = _items_of_long_containers(snapshot)
        tensors = all_tensors()
        reached.update(_bases_without_graphs(tensors))
        tensors = [tensor for tensor in tensors if id(tensor) not in snapshot.sizer.seen and id(tensor) not in reached]
        if self._at_first_scan is None:
            self._at_first_scan = frozenset(map(id, tensors[-_MOST_SORTED:]))
        stride = math.ceil(len(tensors) / _MOST_SORTED) or 1
        by_sort: dict[str, list[Tensor]] = defaultdict(list)
        for tensor in tensors[::stride]:
            by_sort["parameter" if type(tensor) is Parameter else sort_of(tensor)].append(tensor)
        sizer = Sizer()
        sizer.storages = set(snapshot.sizer.storages)
        return {sort: self._group(members, stride, sizer) for sort, members in by_sort.items()}

    def _group(self, tensors: list[Tensor], stride: int, sizer: Sizer) -> TensorGroup:
        size, sizer.gpu = Size(), None
        for tensor in tensors:
            sizer.add_tensor(tensor, size)
        # What the first scan saw may be left from an earlier run, and says nothing about this one.
        new = [tensor for tensor in tensors if id(tensor) not in (self._at_first_scan or ())] or tensors
        sample = new[:_SAMPLE]
        by_size = sorted(sample, key=bytes_of)
        # A few tensors that grow are the largest. Of many that pile up, any in the middle will do.
        first = by_size[-1] if 4 * bytes_of(by_size[-1]) > size.bytes else sample[len(sample) // 2]
        return TensorGroup(size.times(stride), list(map(weakref.ref, (first, *sample))), sizer.gpu)


def start_of_search(group: TensorGroup, snapshot: Snapshot, timeline: Timeline) -> weakref.ref[Tensor] | None:
    """What a graph has saved comes last. It leads only to C++, and says nothing about who holds that graph."""
    alive = [tensor for ref in group.sample if (tensor := ref()) is not None]
    unreached = [tensor for tensor in alive if id(tensor) not in snapshot.sizer.seen]
    only_in_python = [tensor for tensor in unreached if not torch_private.has_native_owner(tensor)]
    starts = only_in_python
    if len(only_in_python) < _MANY_TENSORS:
        # A few may be the last step's own, such as its loss, unless one is a running total.
        with_graphs = filter(torch_private.has_graph, only_in_python)
        starts = [tensor for tensor in with_graphs if graph_cost([tensor], timeline).spans_steps] or unreached
    return weakref.ref(starts[0]) if starts else None


def _bases_without_graphs(tensors: list[Tensor]) -> set[int]:
    """C++ keeps a view's base, so only the view can lead to whoever holds the two."""
    bases = (base for base in map(torch_private.base_of, tensors) if base is not None)
    return {id(base) for base in bases if not torch_private.requires_grad(base)}


def _items_of_long_containers(snapshot: Snapshot) -> set[int]:
    """A snapshot looks at only the newest items of a long container. The others are reached all the same."""
    found: set[int] = set()
    for place in snapshot.places.values():
        shape = snapshot.sizer.shapes.of(place.obj)
        if place.per_item and place.per_item.tensors and shape.container:
            found.update(map(id, objects.values_of(place.obj, shape)))
    return found
