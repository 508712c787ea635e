"""Python's cycle collector: pausing it, and listing what it tracks without disturbing other threads.

The collector also tracks a tuple that another thread is still filling from a generator. CPython raises SystemError in
that thread if the tuple has a second reference when it is resized. So a listing is filtered, and dropped, within one
call into C, during which the GIL cannot change hands.
"""

from __future__ import annotations

import gc
import operator
import sys
from collections import Counter, deque
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, compress, filterfalse, islice, repeat, starmap
from typing import Any, Callable

from torch import Tensor
from torch.nn import Parameter

_MOST_YOUNG_OBJECTS = 20_000
_MOST_RECENT_OBJECTS = 200_000
# The search for one object ends where it is found, and reads this many only once it has died.
_MOST_FOR_ONE_OBJECT = 2_000_000
_MOST_ITEMS = 1_000
_CONTAINERS: tuple[Any, ...] = (list, dict, tuple, set, deque)
_MOST_NESTED_TUPLES = 3
_FROZEN_BY_PYTHON = 2_000

tensor_count: Callable[[], int] = partial(sys.getrefcount, Tensor)
"""Moves with the number of plain tensors that have a Python object, as each refers to its class."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """The monitor's own temporaries must not set off a collection, which would erase a leak and cost time."""
    was_collecting = gc.isenabled()
    try:
        # If another thread has paused it, that one may resume it at any moment.
        if was_collecting:
            gc.disable()
        yield
    finally:
        if was_collecting:
            gc.enable()


def has_frozen_objects() -> bool:
    """Whether `gc.freeze()` has hidden objects from every listing. Python 3.12 freezes a few hundred of its own."""
    return gc.get_freeze_count() > _FROZEN_BY_PYTHON


def instances_of(kinds: Collection[type], generation: int | None = None) -> list[Any]:
    """The objects whose type is exactly one of `kinds`, in one generation or in all."""
    if generation is None and len(kinds) <= 4:
        # An instance refers to its class. Unlike a list of all objects, this copies no page that a fork shares.
        listing = _lazily(gc.get_referrers, list(kinds))
    else:
        listing = _lazily(gc.get_objects, [generation])
    wanted = set(map(id, kinds))
    listed: list[object] = []
    found: list[object] = []
    is_wanted = map(wanted.__contains__, map(id, map(type, listed)))
    _call_at_once([partial(listed.extend, listing), partial(found.extend, compress(listed, is_wanted)), listed.clear])
    return found


def with_identity(identity: int, kind: type) -> object:
    """The object of exactly this type and identity, if it is among the newest."""
    listings: list[list[object]] = []
    is_it = map(identity.__eq__, map(id, islice(_newest_first(listings), _MOST_FOR_ONE_OBJECT)))
    found = _read_listings(listings, islice(compress(_newest_first(listings), is_it), 1), kind)
    return found.pop() if found else None


def recent_lists() -> list[list[Any]]:
    """The plain lists among the newest objects. The caller must empty the result, which may contain itself."""
    listings: list[list[object]] = []
    return _read_listings(listings, islice(_newest_first(listings), _MOST_RECENT_OBJECTS), list)


def all_tensors(generation: int | None = None) -> list[Tensor]:
    """The plain tensors and parameters that have a Python object, whoever holds them."""
    return instances_of((Tensor, Parameter), generation)


def with_subclasses(kind: type) -> list[type]:
    kinds = [kind]
    for known in kinds:
        kinds += type.__subclasses__(known)
    return kinds


def referrers(targets: list[object]) -> list[object]:
    """What refers to `targets`, directly or through tuples. It never returns a tuple."""
    listed: list[object] = []
    tuples: list[object] = []
    found: list[object] = []
    calls: list[Callable[[], object]] = []
    for source in (targets, *repeat(tuples, _MOST_NESTED_TUPLES)):
        calls += [
            partial(listed.extend, _lazily(gc.get_referrers, source)),
            tuples.clear,
            partial(tuples.extend, _by_type(listed, operator.is_, tuple)),
            partial(found.extend, _by_type(listed, operator.is_not, tuple)),
            listed.clear,
        ]
    _call_at_once([*calls, tuples.clear])
    return [obj for obj in found if obj is not tuples and obj is not targets]


def young_garbage() -> dict[int, object]:
    """By identity, the young objects that a collection would free. Call it with the collector paused."""
    return _newest_garbage((1, 0))


def share_of_old_garbage() -> float:
    """Of the objects that last reached the oldest generation, those that only a full collection would free."""
    return len(_newest_garbage((2,))) / _MOST_YOUNG_OBJECTS


def full_collections() -> int:
    return int(gc.get_stats()[-1]["collections"])


def _newest_garbage(generations: Sequence[int]) -> dict[int, object]:
    listed: list[object] = []
    young: list[object] = []
    calls = [partial(listed.extend, _lazily(gc.get_objects, [generation])) for generation in generations]
    older = slice(-_MOST_YOUNG_OBJECTS)
    _call_at_once(
        [
            *calls,
            partial(listed.__delitem__, older),
            partial(young.extend, _by_type(listed, operator.is_not, tuple)),
            listed.clear,
        ]
    )
    # The listing has the objects that made it, and they refer to `young`. So that must end up empty.
    found = [obj for obj in young if obj is not young and not _is_long(obj)]
    young.clear()
    # A tuple that one of them refers to is finished, and so is safe to hold.
    found += {id(obj): obj for obj in gc.get_referents(*found) if type(obj) is tuple and not _is_long(obj)}.values()
    return garbage_among(found)


def _is_long(obj: Any) -> bool:
    """Reading a data set's items changes their reference counts, and so copies the pages shared with its workers."""
    if not issubclass(type(obj), _CONTAINERS):
        return False
    base = next(kind for kind in _CONTAINERS if issubclass(type(obj), kind))
    return bool(base.__len__(obj) > _MOST_ITEMS)


def garbage_outside(alive: Container[int]) -> dict[int, object]:
    """By identity, all that a collection would free. What is known to be `alive` is left out of the count."""
    listed: list[object] = []
    rest: list[object] = []
    others = compress(listed, map(operator.not_, map(alive.__contains__, map(id, listed))))
    _call_at_once(
        [
            partial(listed.extend, _lazily(gc.get_objects, [None])),
            partial(rest.extend, others),
            listed.clear,
            partial(listed.extend, _by_type(rest, operator.is_not, tuple)),
            rest.clear,
        ]
    )
    found = {id(obj): obj for obj in listed if obj is not listed}
    listed.clear()
    level = list(found.values())
    while level:
        level = list(_by_type(gc.get_referents(*level), operator.is_, tuple))
        level = list({id(obj): obj for obj in level if id(obj) not in found and id(obj) not in alive}.values())
        found.update(zip(map(id, level), level))
    level = list(found.values())
    found.clear()
    return garbage_among(level)


def kept_alive_by(holders: list[Any], marked: dict[int, object]) -> list[Any]:
    """The collector's marking: what `holders` lead to, without passing what is `marked`. It marks that too."""
    found: list[object] = []
    while holders:
        referents = list(filter(gc.is_tracked, gc.get_referents(*holders)))
        known = len(marked)
        marked.update(zip(map(id, referents), referents))
        # A dict keeps its order, so the new ones are its last.
        holders = list(islice(reversed(marked.values()), len(marked) - known))[::-1]
        found += holders
    return found


def untracked_below(holders: list[Any], kinds: Collection[type]) -> list[Any]:
    """What `holders` refer to that no listing has: arrays, text, and dicts and tuples of only those."""
    wanted = set(map(id, kinds))
    found: dict[int, object] = {}
    while holders:
        referents = list(filterfalse(gc.is_tracked, gc.get_referents(*holders)))
        is_wanted = map(wanted.__contains__, map(id, map(type, referents)))
        new = {id(obj): obj for obj in compress(referents, is_wanted) if id(obj) not in found}
        found.update(new)
        holders = list(new.values())
    return list(found.values())


def held_from_outside(objects: list[object]) -> list[object]:
    """Those that have more references than the others give them. The list must be the caller's only reference."""
    counts = references_from_outside(objects)
    return [obj for obj, count in zip(objects, counts) if count > 0]


def references_from_outside(objects: list[object]) -> list[int]:
    """For each, the references that the others do not give it."""
    objects.append([])  # It shows how many references the counting itself adds.
    counts = list(map(sys.getrefcount, objects))
    objects.pop()
    inside = Counter(map(id, gc.get_referents(*objects)))
    return [count - counts[-1] - inside.get(identity, 0) for identity, count in zip(map(id, objects), counts)]


def garbage_among(objects: list[object]) -> dict[int, object]:
    """The collector's own method: what is held from outside lives, with all that it leads to."""
    alive = held_from_outside(objects)
    garbage = dict(zip(map(id, objects), objects))
    while alive:
        for identity in map(id, alive):
            garbage.pop(identity, None)
        alive = [garbage[identity] for identity in garbage.keys() & map(id, gc.get_referents(*alive))]
    return garbage


def _newest_first(listings: list[list[object]]) -> Iterator[object]:
    return chain.from_iterable(map(reversed, listings))


def _read_listings(listings: list[list[object]], reader: Iterator[object], kind: type) -> list[Any]:
    """Fills `listings` with one for each generation, and returns the objects of type `kind` that `reader` picks."""
    picked: list[object] = []
    found: list[Any] = []
    _call_at_once(
        [
            partial(listings.extend, map(gc.get_objects, (0, 1, 2))),
            partial(picked.extend, reader),
            # A listing has the iterator that reads it. Left whole, the two would be a cycle that holds every object.
            partial(deque, map(list.clear, listings), 0),
            partial(found.extend, _by_type(picked, operator.is_, kind)),
            picked.clear,
        ]
    )
    return found


def _lazily(function: Callable[..., Iterable[object]], arguments: Sequence[object]) -> Iterator[object]:
    """The items of `function(*arguments)`. It is called when the first is asked for, unless there are no arguments."""
    return chain.from_iterable(starmap(function, filter(None, [arguments])))


def _by_type(objects: list[object], compare: Callable[[object, object], bool], kind: type) -> Iterator[object]:
    return compress(objects, map(compare, map(type, objects), repeat(kind)))


def _call_at_once(calls: Sequence[Callable[[], object]]) -> None:
    """Each call must be to a C function, so that no bytecode runs from the first to the last."""
    # A collection could run a finalizer, which is bytecode too.
    with collector_paused():
        deque(map(operator.methodcaller("__call__"), calls), maxlen=0)
