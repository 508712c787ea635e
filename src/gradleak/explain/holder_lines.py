"""What to watch in a holder, and the lines that fill it or empty it."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import CodeType

from torch import Tensor

from gradleak import torch_private
from gradleak.explain.holder import Holder
from gradleak.heap import objects
from gradleak.heap.objects import Category, Link, Shapes
from gradleak.heap.reach import Route, objects_in, tensors_in
from gradleak.heap.sizes import SAMPLED_ITEMS
from gradleak.heap.snapshot import Place, Snapshot
from gradleak.trace import by_name
from gradleak.trace.lines import Line, Origin, users_line_above
from gradleak.trace.probe import Probe
from gradleak.trace.record import Store, Trace

_MOST_INSIDE = 3
_ITEMS_LOOKED_INTO = 64
_RELEASING_WORDS = ("reset", "clear", "empty", "zero")


def probes_for(holder: Holder, place: Place, shapes: Shapes) -> list[Probe]:
    routes = [route for _, route in growing_parts(holder, place, shapes)]
    return [Probe(place, route, shapes, watches_slots=holder.has_graph) for route in ((), *routes)]


def growing_parts(holder: Holder, place: Place, shapes: Shapes) -> list[tuple[object, Route]]:
    """What is likely to grow inside a holder that gains no items: its longest containers, or its tensors' graphs."""
    category = shapes.of(place.obj).category
    is_filled = holder.gains_items and (category is Category.CONTAINER or objects.is_lru_cache(place.obj))
    if holder.culprit.endswith("*") or category is Category.TENSOR or (is_filled and not holder.is_chain):
        return []

    def is_data(obj: object) -> bool:
        return obj is place.obj or shapes.of(obj).category is not Category.MODULE

    inside = [(obj, route) for obj, route in objects_in(place.obj, shapes, is_data, _ITEMS_LOOKED_INTO) if route]
    if holder.is_chain:
        graphs = [part for part in inside if issubclass(type(part[0]), Tensor) and torch_private.has_graph(part[0])]
        return graphs[-_MOST_INSIDE:]
    containers = [part for part in inside if shapes.of(part[0]).container]
    return sorted(containers, key=lambda part: -objects.length(part[0], shapes.of(part[0])))[:_MOST_INSIDE]


def attribute_with_graph(holder: Holder, shapes: Shapes) -> str | None:
    """For a container that stays as long as it was, while one item after another is given a graph."""
    place = holder.places[0]
    if not (holder.has_graph and shapes.of(place.obj).container) or holder.gains_items:
        return None
    for _, item in objects.newest_items(place.obj, shapes.of(place.obj), SAMPLED_ITEMS):
        for tensor, route in tensors_in(item, shapes, lambda obj: shapes.of(obj).category is not Category.MODULE):
            if torch_private.has_graph(tensor):
                return next((hop.key for hop in reversed(route) if hop.link is Link.ATTRIBUTE), None)
    return None


def credible_stores(holder: Holder, stores: Sequence[Store]) -> list[Store]:
    """Another thread's store shows after whichever traced line was running. Then that line must name the holder."""
    certain = [store for store in stores if store.origin.is_certain]
    names = set(_names_of(holder.places[0]))
    naming = [store for store in certain if not store.had_other_threads or _mention_of(store).words & names]
    if len(naming) == len(certain):
        return certain
    # Another thread does store there, and so a line that only takes items out seems to as well.
    return [store for store in naming if by_name.may_store(_mention_of(store))]


def _mention_of(store: Store) -> by_name.Mention:
    code, line = store.functions[0], store.origin.line
    found = (mention for mention in by_name.lines_of(code) if mention.line == line)
    return next(found, by_name.Mention(code, line, set(), set()))


def origins_of(
    holder: Holder, stores: Sequence[Store], all_stores: Sequence[Store], snapshot: Snapshot
) -> list[Origin]:
    """Every line that stores into the holder, as fixing one of two fixes nothing. Those that were seen come first."""
    place = holder.places[0]
    if place.root.path in snapshot.roots.gathered:
        line = users_line_above(inspect.currentframe())
        return [Origin(line)] if line else []
    if not stores:
        if guess := _guess(holder, snapshot):
            return [guess]
        seen = all_stores[0].origin.users_line if all_stores else None
        return [Origin(seen, is_certain=False)] if seen else []
    origins: list[Origin] = []
    for store in stores:
        if all(store.origin.line != origin.line for origin in origins):
            origins.append(store.origin)
    # A store on another branch of the same function may not have run yet.
    if place.nearest_name and stores[0].origin.line.is_users and not holder.is_chain:
        known = {origin.line for origin in origins}
        for mention in by_name.adding_lines(stores[0].functions[:1], place.nearest_name):
            if mention.line not in known and mention.line.number not in stores[0].lines_run:
                origins.append(Origin(mention.line, is_certain=False))
    return origins


def _guess(holder: Holder, snapshot: Snapshot) -> Origin | None:
    place = holder.places[0]
    if objects.is_lru_cache(place.obj) and (function := objects.plain_function(place.obj)):
        return Origin(Line(function.__code__.co_filename, function.__code__.co_firstlineno))
    nearest = code_near(holder, snapshot)
    attribute = attribute_with_graph(holder, snapshot.sizer.shapes)
    for name in filter(None, (attribute, *_names_of(place))):
        for codes in (nearest, snapshot.code.values()):
            if origin := by_name.storing_line(codes, name):
                return origin
    return None


def _names_of(place: Place) -> list[str]:
    """Those that the user's code has for the place and its owners. A framework's name for a root is none."""
    return [above.name for above in place.ancestry() if above.name and (above.parent or above.scope is not None)]


def code_near(holder: Holder, snapshot: Snapshot) -> list[CodeType]:
    """The methods of the holder's owners, and the running functions."""
    kinds = (kind for place in holder.places[0].ancestry() for kind in objects.lineage(type(place.obj)))
    methods = (method for kind in filter(snapshot.is_owned, kinds) for method in objects.methods_of(kind).values())
    return [*(method.__code__ for method in methods), *(function.code for function in snapshot.roots.running)]


def releasing_line(holder: Holder, snapshot: Snapshot, store: Line | None) -> Line | None:
    """The one line that empties or replaces the holder, if its name shows only one."""
    if (name := holder.places[0].nearest_name) is None:
        return None
    for codes in (code_near(holder, snapshot), snapshot.code.values()):
        if found := {mention.line for mention in by_name.releasing_lines(codes, name)} - {store}:
            return found.pop() if len(found) == 1 else None
    return None


def release_call(holder: Holder, trace: Trace | None) -> str | None:
    """A call of an owner's public method that releases the holder. One that ran while it grew does not."""
    for place in holder.places[0].ancestry():
        if place.parent is None or place.link is not Link.ATTRIBUTE or place.name is None:
            continue
        bases = objects.lineage(type(place.parent.obj))
        methods = {name: method for base in reversed(bases) for name, method in objects.methods_of(base).items()}
        idle = {name: method for name, method in methods.items() if not (trace and method.__code__ in trace.lines_run)}
        direct = {name for name, method in idle.items() if by_name.releasing_lines([method.__code__], place.name)}
        found = []
        for name, method in idle.items():
            is_public = not name.startswith(("_", "on_")) and any(word in name for word in _RELEASING_WORDS)
            takes_nothing = method.__code__.co_argcount - len(method.__defaults__ or ()) == 1
            if is_public and takes_nothing and (name in direct or not direct.isdisjoint(method.__code__.co_names)):
                found.append(name)
        if found:
            return f"{place.parent.path}.{min(found, key=lambda name: name not in direct)}()"
    return None


def is_read_back(holder: Holder, origin: Origin, trace: Trace) -> bool:
    """Whether a traced line that uses the holder's name builds a part of the loss, or hands on what it has read."""
    if (name := holder.places[0].nearest_name) is None:
        return True
    with_nodes = {line for made in trace.node_origins if made for line in (made.line, *made.above)}
    for mention in by_name.mentions(trace.lines_run, name):
        if trace.has_run(mention) and mention.line != origin.line and name not in mention.assigned:
            hands_on = bool(mention.assigned or mention.words & {"return", "for"}) and "len" not in mention.words
            if mention.line in trace.lines_on_loss or (hands_on and mention.line not in with_nodes):
                return True
    return False
