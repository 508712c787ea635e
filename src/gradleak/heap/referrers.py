"""The backward search: from an object to whatever keeps it alive.

It ends at a root, in a cycle that waits for the collector, or at an object that only C code holds.
"""

from __future__ import annotations

import gc
import operator
import time
import types
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from itertools import compress, repeat
from typing import Any, Callable

from gradleak.heap import objects
from gradleak.heap.collector import garbage_among, held_from_outside, referrers

# One pass over the heap compares every reference with each object of its batch.
_MOST_PER_PASS = 64
_MOST_PASSES = 40
_MOST_NESTED_TUPLES = 3


@dataclass
class Referrers:
    """Holds the user's objects, so it must not outlive the call that asked for it."""

    chains: list[list[Any]] = field(default_factory=list)
    """Each leads from a root to the target. A root is a named object, a module's globals or a class."""
    garbage: dict[int, object] = field(default_factory=dict)
    """By identity: the target and its referrers, if they only wait for the collector."""
    held_by_c: list[list[Any]] = field(default_factory=list)
    """Each leads to the target from an object with a reference that no Python object accounts for."""
    unfinished: list[Any] = field(default_factory=list)
    """If the search ended at its bound: the chain to the target from the farthest object that it had found."""


def find_referrers(target: list[object], named: Mapping[int, object], seconds: float) -> Referrers:
    """Search as far as the nearest roots.

    Args:
        target: A list of one object, which is emptied. The caller must have no other reference to that object.
        named: By identity, the objects that have a name already. The search ends at those.
        seconds: Of this thread's CPU time. It starts no pass over the heap that looks like taking it past them.
    """
    search = Search([target.pop()], named)
    started = time.thread_time()
    for passes in range(_MOST_PASSES):
        spent = time.thread_time() - started
        if search.is_done or search.roots or spent + spent / max(1, passes) > seconds:
            break
        search.expand()
    result = Referrers(chains=[[root, *search.chain_from(child)] for root, child in search.roots])
    if search.roots:
        return result
    if not search.is_done:
        result.unfinished = search.chain_from(id(search.found[-1]))
    else:
        result.garbage = garbage_among(search.found)
        if id(search.found[0]) not in result.garbage:
            result.garbage = {}
            result.held_by_c = [search.chain_from(id(obj)) for obj in held_from_outside(search.found)]
    return result


class Search:
    """Holds the user's objects, so it must not outlive the call that made it.

    Args:
        targets: Becomes `found`.
        named: The identities at which the search ends.
        skips: Says which referrers to leave out. By default, gradleak's own.
        is_root: Says where else it ends. By default, at any module's globals and at any class.
    """

    def __init__(
        self,
        targets: list[Any],
        named: Container[int],
        skips: Callable[[object], bool] | None = None,
        is_root: Callable[[object], bool] | None = None,
    ) -> None:
        self.found = targets
        """The targets, and then their referrers, nearest first."""
        self.roots: list[tuple[object, int]] = []
        """Each with the identity of what it refers to."""
        self.parents: dict[int, list[int]] = {identity: [] for identity in map(id, targets)}
        """By identity, the referrers of each that was found, but for roots."""
        self._named = named
        self._skips = skips or _is_ours
        self._is_root = is_root or _is_scope
        self._child_of: dict[int, int | None] = dict.fromkeys(self.parents)
        self._inner_tuples: set[int] = set()
        self._expanded = 0

    @property
    def is_done(self) -> bool:
        return self._expanded == len(self.found)

    def expand(self) -> None:
        """One pass over the heap."""
        batch = self.found[self._expanded : self._expanded + _MOST_PER_PASS]
        self._expanded += len(batch)
        # The referrers of a tuple on the way were found along with it.
        batch = [obj for obj in batch if id(obj) not in self._inner_tuples]
        if not batch:
            return
        wanted = set(map(id, batch))
        for parent in {id(parent): parent for parent in referrers(batch)}.values():
            if parent is not self.found and parent is not self._named and not self._skips(parent):
                for child in self._children_of(parent, wanted, _MOST_NESTED_TUPLES):
                    self.add(parent, child)

    def add(self, parent: object, child: int) -> None:
        """Note that `parent` refers to the object with the identity `child`, which has been found."""
        if id(parent) in self._named or self._is_root(parent):
            self.roots.append((parent, child))
            return
        self.parents[child].append(id(parent))
        if id(parent) not in self.parents:
            self.parents[id(parent)] = []
            self._child_of[id(parent)] = child
            self.found.append(parent)

    def chain_from(self, identity: int | None) -> list[object]:
        """A shortest chain from something that was found to a target."""
        by_identity = dict(zip(map(id, self.found), self.found))
        chain = []
        while identity is not None:
            chain.append(by_identity[identity])
            identity = self._child_of[identity]
        return chain

    def _children_of(self, parent: object, wanted: set[int], depth: int) -> set[int]:
        """The identities of what `parent` refers to on the way to the `wanted`. Tuples on the way are added."""
        referents = gc.get_referents(parent)
        children = wanted.intersection(map(id, referents))
        if not depth:
            return children
        is_tuple = map(operator.is_, map(type, referents), repeat(tuple))
        for referent in filter(gc.is_tracked, compress(referents, is_tuple)):
            for child in self._children_of(referent, wanted, depth - 1):
                if id(referent) not in self.parents:
                    self._inner_tuples.add(id(referent))
                self.add(referent, child)
                children.add(id(referent))
        return children


def _is_scope(obj: object) -> bool:
    return objects.is_namespace(obj) or issubclass(type(obj), type)


def _is_ours(obj: Any) -> bool:
    """Before Python 3.11 a running frame is a referrer too."""
    if type(obj) is types.FrameType:
        return objects.is_own_module(obj.f_globals.get("__name__"))
    return objects.is_own_module(objects.module_of(type(obj)))
