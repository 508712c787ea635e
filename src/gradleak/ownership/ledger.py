"""Charges every storage that Python can see to one owner, or to garbage, or to C++.

A snapshot names the owners, but looks at only a sample of a long container. The collector's list of tensors shows
whether it has missed any. Only then is the rest of the heap marked, as the collector would mark it.
"""

from __future__ import annotations

import bisect
import sys
import weakref
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.cost import BYTES_PER_NODE
from gradleak.heap import objects
from gradleak.heap.collector import (
    garbage_among,
    garbage_outside,
    has_frozen_objects,
    instances_of,
    kept_alive_by,
    untracked_below,
    with_subclasses,
    young_garbage,
)
from gradleak.heap.frames import running_functions
from gradleak.heap.gradients import grad_of
from gradleak.heap.sizes import BYTES_PER_TENSOR, storages_of
from gradleak.heap.snapshot import Place, Snapshot
from gradleak.ownership.graphs import GraphReader
from gradleak.ownership.headings import headings, path_of, weights_of
from gradleak.ownership.starting_points import all_scopes, session_roots, variables_in
from gradleak.sensors.host import Heap

# Less than this is worth neither a pass over the heap nor a mention.
LEAST_BYTES = 64 * 1024
# With torch, Lightning and transformers imported, malloc has given out 160 MiB that no variable holds.
_MOST_HEAP_OF_LIBRARIES = 256 * 1024**2
_UNTRACKED = (dict, tuple, np.ndarray, bytes, bytearray, str)


@dataclass
class Account:
    """What one owner holds. It refers to the user's objects, so it must not outlive the ledger."""

    path: str
    obj: object = None
    tensors: list[Tensor] = field(default_factory=list)
    saved: list[Tensor] = field(default_factory=list)
    """What the graphs of its tensors hold."""
    models: list[object] = field(default_factory=list)
    """The outermost modules in it, largest first. Those in a long container may be missing."""
    model_class: str = ""
    """That of the first."""
    python_bytes: float = 0.0
    nodes: int = 0
    own_bytes: Counter[str] = field(default_factory=Counter)
    """By device, as `saved_bytes` is."""
    saved_bytes: Counter[str] = field(default_factory=Counter)
    tensors_read: int = 0
    """How many of `tensors` have had their graphs read."""

    @property
    def by_device(self) -> Counter[str]:
        total = self.own_bytes + self.saved_bytes
        objects_bytes = int(self.python_bytes) + len(self.tensors) * BYTES_PER_TENSOR + self.nodes * BYTES_PER_NODE
        if objects_bytes >= LEAST_BYTES:
            total["cpu"] += objects_bytes
        return total


class Ledger:
    """Make it with the collector paused, and under `no_overrides`. It must not outlive the call that made it.

    Args:
        seeks_only_models: Look beyond the snapshot only if it has missed weights. That takes less memory.
    """

    def __init__(self, snapshot: Snapshot, seeks_only_models: bool = False) -> None:
        self.accounts: dict[str, Account] = {}
        self.garbage = Account("garbage")
        self.native = Account("native")
        """Tensors that only C++ holds."""
        self.model_paths: dict[int, str] = {}
        """By identity, for the models that the snapshot has named."""
        self.graphs = GraphReader()
        self.is_complete = True
        """False if there was too little memory to look beyond the snapshot."""
        self._snapshot = snapshot
        self._tensor_types = with_subclasses(Tensor)
        self._tensor_type_ids = set(map(id, self._tensor_types))
        self._storages: dict[int, list[tuple[int, int, str]]] = {}
        """Of each tensor that has an account, by its identity."""
        self._entered: set[int] = set()
        self._nodes: dict[int, object] = {}
        self._account_of: dict[Place, Account] = {}
        self._missed: list[weakref.ref[Tensor]] = []
        """Weakly, or garbage would count as alive."""

        self._enter_snapshot()
        try:
            self._enter_missed(seeks_only_models)
        except MemoryError:
            self.is_complete = False
        self._enter(self.native, self._unowned())
        self._charge()

    def _account(self, path: str, obj: object) -> Account:
        if path not in self.accounts:
            self.accounts[path] = Account(path, obj)
        return self.accounts[path]

    def _enter_snapshot(self) -> None:
        models = []
        for place, heading in headings(self._snapshot).items():
            account = self._account_of[place] = self._account(path_of(heading), heading.obj)
            account.python_bytes += place.size.python_bytes
            if not _is_module(place.obj):
                account.model_class = account.model_class or place.model or ""
            elif not (place.parent and _is_module(place.parent.obj)):
                self.model_paths[id(place.obj)] = place.path
                models.append((place.obj, weights_of(place.obj), account))
        # The shortest path to a weight is often through its optimizer, or through a name for one layer.
        for model, weights, account in sorted(models, key=lambda entry: -len(entry[1])):
            if not self._entered.issuperset(map(id, weights)):
                account.models.append(model)
                account.model_class = objects.name_of(type(account.models[0]))
                self._enter(account, with_gradients(weights))
        for place, account in self._account_of.items():
            self._enter(account, place.tensors)
        self._read_graphs(self.accounts.values())

    def _enter_missed(self, seeks_only_models: bool) -> None:
        kinds = [torch.nn.Parameter] if seeks_only_models else self._tensor_types
        self._missed = [weakref.ref(tensor) for tensor in instances_of(kinds) if id(tensor) not in self._storages]
        may_lack_arrays = not seeks_only_models and self._unexplained_heap() > _MOST_HEAP_OF_LIBRARIES
        may_lack_frozen = not seeks_only_models and has_frozen_objects()
        # Young garbage is quick to find, and may be all that is missing.
        young = young_garbage()
        if not (may_lack_arrays or may_lack_frozen or self._lacks_tensors(besides=young)):
            self._enter_garbage(young)
            return
        young.clear()
        marked = self._enter_the_rest()
        if may_lack_arrays or self._lacks_tensors():
            # These two are long, and need no counting.
            marked.update({id(marked): None, id(self._snapshot.sizer.seen): None})
            self._enter_garbage(garbage_outside(marked))
        else:
            self._enter_garbage(young_garbage())

    def _unexplained_heap(self) -> float:
        """Arrays are in no listing, so only malloc's total shows that some were missed."""
        return (Heap().read() or 0) - sum(place.size.host_bytes for place in self._account_of)

    def _enter_garbage(self, garbage: dict[int, object]) -> None:
        """It empties `garbage`, whose references would spoil the count."""
        found = list(garbage.values())
        garbage.clear()
        found += untracked_below(found, _UNTRACKED)
        found = list(garbage_among(found).values())
        shapes = self._snapshot.sizer.shapes
        self.garbage.python_bytes += sum(objects.own_bytes(obj, shapes.of(obj)) for obj in found if _is_data(obj))
        self._enter_objects(self.garbage, found)
        self._read_graphs([self.garbage])

    def _enter_the_rest(self) -> dict[int, object]:
        """Returns by identity all that it has found alive."""
        # Leads from a class or a module go to the whole program, so they are marked now and followed last.
        scopes = all_scopes()
        session = session_roots()
        barriers = [*scopes, *sys.modules.values(), *session.values(), *(place.obj for place in self._account_of)]
        marked = dict(zip(map(id, barriers), barriers))
        for place, account in self._account_of.items():
            if self._snapshot.sizer.shapes.of(place.obj).category is not objects.Category.DEAD_END:
                self._enter_objects(account, kept_alive_by([place.obj], marked))
        for path, root in session.items():
            self._enter_objects(self._account(path, root), kept_alive_by([root], marked))
        self._enter_variables(_variables_of_libraries(), marked)
        self._read_graphs(self.accounts.values())
        if self._lacks_tensors():
            self._enter_scopes(scopes, marked)
        return marked

    def _enter_scopes(self, scopes: list[Any], marked: dict[int, object]) -> None:
        """There are too many globals to take one by one, so that is done only in a scope that leads to a tensor."""
        for scope in scopes:
            found = kept_alive_by([scope], marked)
            if self._new_tensors(found):
                for obj in found:
                    del marked[id(obj)]
                self._enter_variables(variables_in(scope).items(), marked)
                marked.update(zip(map(id, found), found))
        self._read_graphs(self.accounts.values())

    def _enter_variables(self, variables: Iterable[tuple[str, object]], marked: dict[int, object]) -> None:
        for path, value in variables:
            if found := kept_alive_by([[value]], marked):
                self._enter_objects(self._account(path, value), found)

    def _new_tensors(self, found: list[Any]) -> list[Tensor]:
        is_tensor = map(self._tensor_type_ids.__contains__, map(id, map(type, found)))
        return [tensor for tensor in compress(found, is_tensor) if id(tensor) not in self._entered]

    def _enter_objects(self, account: Account, found: list[Any]) -> None:
        if tensors := self._new_tensors(found):
            self._enter(account, with_gradients(tensors))
            account.models = _outermost_modules([*account.models, *found])
            if account.models:
                account.model_class = objects.name_of(type(account.models[0]))

    def _enter(self, account: Account, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._entered:
                self._entered.add(id(tensor))
                self._note_storages(tensor)
                account.tensors.append(tensor)

    def _note_storages(self, tensor: Tensor) -> None:
        if id(tensor) not in self._storages:
            self._storages[id(tensor)] = storages_of(tensor)

    def _read_graphs(self, accounts: Iterable[Account]) -> None:
        for account in accounts:
            if account.tensors_read == len(account.tensors):
                continue
            nodes, saved, _ = self.graphs.read(account.tensors[account.tensors_read :])
            account.tensors_read = len(account.tensors)
            known = len(self._nodes)
            self._nodes.update(zip(map(id, nodes), nodes))
            account.nodes += len(self._nodes) - known
            for tensor in with_gradients(saved):
                self._note_storages(tensor)
                account.saved.append(tensor)

    def _unowned(self) -> list[Tensor]:
        tensors = (reference() for reference in self._missed)
        return [tensor for tensor in tensors if tensor is not None and id(tensor) not in self._storages]

    def _lacks_tensors(self, besides: Container[int] = ()) -> bool:
        known = {identity for storages in self._storages.values() for identity, _, _ in storages}
        missing = 0
        for tensor in self._unowned():
            if id(tensor) in besides:
                continue
            sizes = [size for identity, size, _ in storages_of(tensor) if identity not in known]
            missing += sum(sizes) + BYTES_PER_TENSOR * len(sizes)
            if missing >= LEAST_BYTES or (sizes and torch_private.has_graph(tensor)):
                return True
        return False

    def _charge(self) -> None:
        """A storage goes to the first that has it. So a graph is charged only for what has no name of its own."""
        # A state dict shares the storages of its model or optimizer.
        accounts = sorted(self.accounts.values(), key=lambda account: not _is_model_or_optimizer(account))
        charges = [(account.tensors, account.own_bytes) for account in accounts]
        charges += [(account.saved, account.saved_bytes) for account in accounts]
        charges += [(self.garbage.tensors + self.garbage.saved, self.garbage.own_bytes)]
        charges += [(self.native.tensors, self.native.own_bytes)]
        charged: set[int] = set()
        arrays = _ArrayMemory(list(self._snapshot.sizer.seen.values()))
        for tensors, by_device in charges:
            for tensor in tensors:
                for identity, size, device in self._storages[id(tensor)]:
                    if identity not in charged and not (device == "cpu" and arrays.has(tensor)):
                        charged.add(identity)
                        by_device[device] += size


class _ArrayMemory:
    """The data of NumPy arrays, which the snapshot has counted, and which `torch.from_numpy` does not copy."""

    def __init__(self, seen: list[Any]) -> None:
        arrays = [obj for obj in seen if type(obj) is np.ndarray and obj.flags.owndata]
        self._spans = sorted((array.ctypes.data, array.nbytes) for array in arrays)

    def has(self, tensor: Tensor) -> bool:
        if not self._spans or torch_private.read(tensor, "layout") is not torch.strided:
            return False
        address = torch_private.read(tensor, "untyped_storage")().data_ptr()
        start, length = self._spans[bisect.bisect(self._spans, (address, sys.maxsize)) - 1]
        return bool(start <= address < start + length)


def with_gradients(tensors: list[Tensor]) -> Iterator[Tensor]:
    for tensor in tensors:
        yield tensor
        if torch_private.is_leaf(tensor) and (gradient := grad_of(tensor)) is not None:
            yield gradient


def _is_model_or_optimizer(account: Account) -> bool:
    return bool(account.models) or issubclass(type(account.obj), torch.optim.Optimizer)


def _is_data(obj: object) -> bool:
    return objects.is_exactly(obj, list, set, *_UNTRACKED)


def _is_module(obj: object) -> bool:
    return issubclass(type(obj), torch.nn.Module)


def _outermost_modules(found: list[Any]) -> list[object]:
    kinds = set(map(id, with_subclasses(torch.nn.Module)))
    is_module = map(kinds.__contains__, map(id, map(type, found)))
    modules = {id(module): module for module in compress(found, is_module)}.values()
    children = {id(child) for module in modules for child in list(torch_private.module_registries(module)[0].values())}
    outermost = [module for module in modules if id(module) not in children]
    return sorted(outermost, key=lambda module: -len(weights_of(module)))


def _variables_of_libraries() -> Iterator[tuple[str, object]]:
    """Those of running functions, such as the batch that a Trainer has fetched."""
    for function in running_functions(with_libraries=True):
        for name, value in function.variables.items():
            yield f"{function.code.co_name}().{name}", value
