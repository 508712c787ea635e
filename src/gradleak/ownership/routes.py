"""Every route from a root to some objects: the backward search, run to its end, with what the collector cannot see."""

from __future__ import annotations

import gc
import operator
import time
import types
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterator
from enum import Enum, auto
from functools import partial
from itertools import compress, count, repeat
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.collector import (
    has_frozen_objects,
    instances_of,
    kept_alive_by,
    references_from_outside,
    untracked_below,
    with_subclasses,
)
from gradleak.heap.frames import running_frames, running_functions
from gradleak.heap.gradients import grad_of
from gradleak.heap.referrers import Search
from gradleak.ownership.graphs import GraphReader
from gradleak.ownership.starting_points import (
    LAST_ERROR_PATHS,
    has_a_name,
    mark_all_reachable,
    session_roots,
    variables_in,
)

_MOST_SECONDS = 10.0
_MOST_FOUND = 20_000
_CHUNK = 512
_SEARCH_MODULES = (__name__, Search.__module__, kept_alive_by.__module__)


class RootKind(Enum):
    GLOBAL = auto()
    """Of a module or a class."""
    LOCAL = auto()
    SESSION = auto()
    LOOP = auto()
    NATIVE = auto()


class Root(NamedTuple):
    kind: RootKind
    name: str
    """The expression that gives the first object of the route."""
    module: str = ""
    place: str = ""
    """For a local variable: its function's file and line."""
    is_in_other_thread: bool = False
    is_argument: bool = False


class Route(NamedTuple):
    root: Root
    chain: list[Any]
    """From the root's value to the target."""


class Routes:
    """Make it with the collector paused. It holds the user's objects, so it must not outlive the call that made it.

    Args:
        targets: The caller must have no other reference to these.
    """

    def __init__(self, targets: list[Any]) -> None:
        self.hidden_links: dict[tuple[int, int], str] = {}
        """The references that torch and NumPy do not show to the collector, by the identities of parent and child."""
        self._graphs = GraphReader()
        self._deadline = time.thread_time() + _MOST_SECONDS
        self._locals, self._cells = _local_variables()
        # The last error is found through `sys`, like any other global.
        self._session = {id(root): path for path, root in session_roots().items() if path not in LAST_ERROR_PATHS}
        self._reachable: dict[int, object] = {}
        """All that is alive. It is filled only where the collector's listing falls short."""
        skips = partial(_is_own, {id(self._reachable), *map(id, running_frames())})
        self._search = Search(targets, self._session, skips, has_a_name)
        self._outside: dict[int, int] = {}
        self._run()
        self._objects = dict(zip(map(id, targets), targets))
        self._roots = self._roots_by_value()

    @property
    def left_out(self) -> str | None:
        if not self._search.is_done:
            return f"The search stopped after {len(self._search.found):,} referrers, so longer paths were left out."
        if not self._graphs.is_complete:
            return "A graph was too large to read whole, so a tensor that holds it that way may have been left out."
        return None

    @property
    def is_complete(self) -> bool:
        return self._search.is_done

    def to(self, target: int, avoided: Container[int] = ()) -> Iterator[Route]:
        """From each root, a shortest route through each object that refers to the target directly."""
        for root in self._roots.get(target, ()):
            yield Route(root, [self._objects[target]])
        for parent in dict.fromkeys(self._search.parents[target]):
            if parent == target or parent in avoided:
                continue
            child_of = self._above(parent, target, avoided)
            for identity in child_of:
                for root in self._roots.get(identity, ()):
                    yield Route(root, self._chain(identity, child_of))

    def held_by_c(self, target: int, with_explained: bool) -> Iterator[Route]:
        """The routes from objects that have references which no Python object and no variable accounts for."""
        explained = {child for _, child in self.hidden_links}
        child_of = self._above(target, None, ())
        for identity in filter(self._outside.__contains__, child_of):
            chain = self._chain(identity, child_of)
            is_explained = identity in explained or (explained and torch_private.is_checkpoint_hook(chain[0]))
            if _is_iterator(chain[0]):
                yield Route(Root(RootKind.LOOP, "<a running loop>"), chain)
            elif with_explained or not (is_explained or self._is_of_a_call(chain)):
                yield Route(Root(RootKind.NATIVE, "<C++>"), chain)

    def references_from_c(self, target: int) -> int:
        return self._outside.get(target, 0)

    def has_referrer(self, target: int) -> bool:
        return bool(self._search.parents[target])

    def is_in_cycle(self, target: int) -> bool:
        """Whether something that it refers to refers back to it."""
        above = self._above(target, None, ())
        return any(target in self._search.parents[identity] for identity in above)

    def _is_of_a_call(self, chain: list[Any]) -> bool:
        """While a call runs, the interpreter holds what was called and its arguments. Their variables are listed."""
        if type(chain[0]) is types.FunctionType:
            return id(chain[0].__code__) in {id(frame.f_code) for frame in running_frames()}
        if len(chain) > 1 and objects.is_exactly(chain[0], tuple, dict, types.MethodType):
            return any(root.is_argument for root in self._locals.get(id(chain[1]), ()))
        return any(root.name.endswith("().self") for root in self._locals.get(id(chain[0]), ()))

    def _above(self, start: int, child: int | None, avoided: Container[int]) -> dict[int, int | None]:
        """All that leads to `start`, nearest first, each with its next step."""
        child_of = {start: child}
        queue = deque([start])
        while queue:
            identity = queue.popleft()
            for parent in self._search.parents[identity]:
                if parent not in child_of and parent != child and parent not in avoided:
                    child_of[parent] = identity
                    queue.append(parent)
        return child_of

    def _chain(self, identity: int | None, child_of: dict[int, int | None]) -> list[Any]:
        chain = []
        while identity is not None:
            chain.append(self._objects[identity])
            identity = child_of.get(identity)
        return chain

    def _run(self) -> None:
        search = self._search
        tried: set[int] = set()
        while True:
            while not search.is_done:
                if time.thread_time() > self._deadline or len(search.found) > _MOST_FOUND:
                    return
                search.expand()
            self._outside = self._count_outside()
            unexplained = self._outside.keys() - tried
            if not unexplained:
                return
            tried |= unexplained
            self._link_through_torch(unexplained)
            self._link_unlisted(unexplained - {child for _, child in self.hidden_links})

    def _count_outside(self) -> dict[int, int]:
        """By identity, those with references that neither the search nor a variable accounts for."""
        search = self._search
        roots = {id(root): root for root, _ in search.roots}
        known = Counter(map(id, gc.get_referents(*roots.values())))
        counts = references_from_outside(search.found)
        outside = {}
        for obj, references in zip(search.found, counts):
            references -= known[id(obj)] + len(self._locals.get(id(obj), ())) + (id(obj) in self._reachable)
            if issubclass(type(obj), Tensor) and torch_private.has_native_owner(obj):
                references = max(references, 1)
            if references > 0 and not self._is_cell_of_variable(obj):
                outside[id(obj)] = references
        return outside

    def _is_cell_of_variable(self, obj: Any) -> bool:
        return type(obj) is types.CellType and not self._cells.isdisjoint(map(id, gc.get_referents(obj)))

    def _link_through_torch(self, wanted: set[int]) -> None:
        """A view holds its base, a leaf its gradient, and a tensor with a graph all that the graph has saved."""
        tensors = instances_of(with_subclasses(Tensor))
        for tensor in tensors:
            self._link(tensor, "._base", wanted & {id(torch_private.base_of(tensor))})
            if torch_private.is_leaf(tensor):
                self._link(tensor, ".grad", wanted & {id(grad_of(tensor))})
        heads = list(filter(torch_private.has_graph, tensors))
        if self._in_graphs(heads, wanted):
            for head in heads:
                self._link(head, ".grad_fn", self._in_graphs([head], wanted) - {id(head)})

    def _link_unlisted(self, wanted: set[int]) -> None:
        """The collector lists nothing that `gc.freeze()` has frozen, no array, and no dict or tuple of only arrays."""
        if not wanted:
            return
        if not self._reachable:
            mark_all_reachable(self._reachable)
            self._add_untracked()
        candidates = list(self._reachable.values())
        array: Any
        for array in compress(candidates, map(operator.is_, map(type, candidates), repeat(np.ndarray))):
            self._link(array, ".base", wanted & {id(array.base)})
            if array.dtype.kind == "O" and array.flags.owndata:
                for index in compress(count(), map(wanted.__contains__, map(id, array.flat))):
                    self._link(array, f".flat[{index}]", {id(array.flat[index])})
        if all(gc.is_tracked(obj) for obj in self._search.found if id(obj) in wanted) and not has_frozen_objects():
            return
        for start in range(0, len(candidates), _CHUNK):
            chunk = candidates[start : start + _CHUNK]
            if wanted.isdisjoint(map(id, gc.get_referents(*chunk))):
                continue
            for parent in chunk:
                for child in wanted.intersection(map(id, gc.get_referents(parent))):
                    self._search.add(parent, child)

    def _add_untracked(self) -> None:
        untracked = untracked_below(list(self._reachable.values()), (dict, tuple, np.ndarray))
        self._reachable.update(zip(map(id, untracked), untracked))

    def _in_graphs(self, heads: list[Tensor], wanted: set[int]) -> set[int]:
        contents = self._graphs.read(heads)
        return wanted.intersection(map(id, (*contents.nodes, *contents.tensors, *contents.unpack_hooks)))

    def _link(self, parent: object, label: str, children: set[int]) -> None:
        for child in children:
            self.hidden_links[id(parent), child] = label
            self._search.add(parent, child)

    def _roots_by_value(self) -> dict[int, list[Root]]:
        roots: dict[int, list[Root]] = defaultdict(list)
        for identity in self._objects.keys() & self._locals.keys():
            roots[identity] += self._locals[identity]
        scopes: dict[int, Any] = {id(scope): scope for scope, _ in self._search.roots}
        for scope, child in self._search.roots:
            if id(scope) in self._session:
                self._add_session_root(scope, child, roots)
        for owner in scopes.values():
            if id(owner) not in self._session:
                is_class = issubclass(type(owner), type)
                module = objects.module_of(owner) if is_class else owner["__name__"]
                for name, value in variables_in(owner).items():
                    if id(value) in self._objects:
                        roots[id(value)].append(Root(RootKind.GLOBAL, name, module if type(module) is str else ""))
        return roots

    def _add_session_root(self, root: object, child: int, roots: dict[int, list[Root]]) -> None:
        """It joins the chain, so that the path can show the key or attribute that it holds the child by."""
        self._objects[id(root)] = root
        self._search.parents.setdefault(id(root), [])
        self._search.parents[child].append(id(root))
        roots[id(root)] = [Root(RootKind.SESSION, self._session[id(root)])]


def _local_variables() -> tuple[dict[int, list[Root]], set[int]]:
    """The variables of running functions by the identity of their values, and which of those values are in cells."""
    found: dict[int, list[Root]] = defaultdict(list)
    in_cells = set()
    for function in running_functions(with_libraries=True):
        code = function.code
        place = f"{code.co_filename}:{function.line}"
        for name, value in function.variables.items():
            path = f"{code.co_name}().{name}"
            is_argument = name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            found[id(value)].append(Root(RootKind.LOCAL, path, "", place, function.is_other_thread, is_argument))
            if name in code.co_cellvars or name in code.co_freevars:
                in_cells.add(id(value))
    return dict(found), in_cells


def _is_iterator(obj: object) -> bool:
    return any(objects.member(base, "__next__") for base in objects.lineage(type(obj)))


def _is_own(known: set[int], obj: object) -> bool:
    """Before Python 3.11 a running frame is a referrer too. Its variables are known already."""
    return id(obj) in known or (type(obj) is types.FrameType and obj.f_globals.get("__name__") in _SEARCH_MODULES)
