"""Roots that no variable leads to, as only the interpreter or C code holds them."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Container, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np

from gradleak.heap import objects
from gradleak.heap.collector import recent_lists, referrers, with_identity
from gradleak.heap.objects import Category, Shapes

LONG_CONTAINER = 8
_SHORTEST_LIST = 2
_MOST_LISTS = 8


class Unnamed(NamedTuple):
    """Such as the data set in `for batch in DataLoader(Photos())`, or the list that a comprehension is filling."""

    path: str
    reference: Callable[[], Any]
    """Gives None once the object has died."""


class _ContainerReference:
    """Lists and dicts take no weak reference, so this finds one again by its identity."""

    def __init__(self, container: object) -> None:
        self._kind = type(container)
        self._identity = id(container)
        self._first_item = _first_item(container)

    def __call__(self) -> object:
        found = with_identity(self._identity, self._kind)
        # Another container may have taken the identity.
        return found if found is not None and _first_item(found) == self._first_item else None


class ListLengths:
    """Finds a list that grows whatever its items are. A backward search needs a tensor to start from."""

    def __init__(self) -> None:
        self._identities = self._lengths = np.empty(0, dtype=np.int64)

    def longer_without_referrer(self, seen: Container[int]) -> list[list[Any]]:
        """Those that have grown since the last call and that only a running function holds, the fastest first."""
        grown = self._longer(seen)
        held = set(map(id, gc.get_referents(*referrers(grown)))) if grown else set()
        return [found for found in grown if id(found) not in held]

    def _longer(self, seen: Container[int]) -> list[Any]:
        lists = recent_lists()
        try:
            identities = np.fromiter(map(id, lists), np.int64, len(lists))
            lengths = np.fromiter(map(len, lists), np.int64, len(lists))
            _, now, before = np.intersect1d(identities, self._identities, assume_unique=True, return_indices=True)
            added = lengths[now] - self._lengths[before]
            is_long = lengths >= _SHORTEST_LIST
            self._identities, self._lengths = identities[is_long], lengths[is_long]
            grown = [lists[index] for index in now[np.argsort(-added)[: np.count_nonzero(added > 0)]]]
            return [found for found in grown if id(found) not in seen and found is not lists][:_MOST_LISTS]
        finally:
            lists.clear()


def unnamed(obj: object) -> Unnamed:
    """Of a plain container that `can_be_found_again`, or an object that takes a weak reference."""
    if is_plain_container(obj):
        return Unnamed(f"<unnamed {type(obj).__name__}>", _ContainerReference(obj))
    return Unnamed(f"<{objects.name_of(type(obj))}>", weakref.ref(obj))


def can_be_found_again(container: object) -> bool:
    return is_plain_container(container) and bool(_first_item(container))


def is_plain_container(obj: object) -> bool:
    return objects.is_exactly(obj, list, dict)


def owner_in(chain: Sequence[Any]) -> object:
    """What stands for a chain that only C code holds: its start if that is a container, or else an object in it."""
    if can_be_found_again(chain[0]) and len(chain[0]) > 1:
        return chain[0]
    return object_above_container(chain)


def object_above_container(chain: Sequence[Any]) -> object:
    """The nearest one above the chain's longest container, if that is long."""
    shapes = Shapes()
    lengths = [objects.length(obj, shapes.of(obj)) if shapes.of(obj).container else 0 for obj in chain]
    if max(lengths) < LONG_CONTAINER:
        return None
    for obj in reversed(chain[: lengths.index(max(lengths))]):
        if shapes.of(obj).category is Category.OBJECT and objects.takes_weak_references(obj):
            return obj
    return None


def _first_item(container: Any) -> tuple[int, ...] | None:
    """Its identity. None for a list that C code has made with empty slots, as reading one of those is a crash."""
    if not 0 < len(container) <= len(gc.get_referents(container)):
        return None
    return objects.identities_at(container, Shapes().of(container), (0,))
