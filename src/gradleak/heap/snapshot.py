"""The snapshot: every path that leads out from the user's objects, and the memory at the end of each."""

from __future__ import annotations

import heapq
import itertools
import types
from collections import OrderedDict, deque
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.objects import SCALARS, Category, Edge, Link, Shape
from gradleak.heap.roots import Roots, Running
from gradleak.heap.sizes import Holding, Size, Sizer
from gradleak.heap.user_code import UserCode

# Items of a longer container get no path of their own: the container is their holder.
_NAMED_ITEMS = 32
_NAMED_LIBRARY_OBJECTS = 2
_MOST_PLACES = 12_000
_DEEPEST_PATH = 14
_LONG_TEXT = 1024
_EMPTIES = frozenset(map(id, (dict, list, tuple, set, deque, OrderedDict)))


class Place(Holding):
    """An object that has a path. Its size leaves out what has a longer path of its own."""

    __slots__ = ("depth", "is_item", "item_depth", "key", "link", "name", "obj", "parent", "path", "scope")

    def __init__(self, path: str, obj: object, parent: Place | None, link: Link = Link.HIDDEN, key: Any = None) -> None:
        super().__init__()
        self.path, self.obj, self.parent, self.link, self.key = path, obj, parent, link, key
        self.name = objects.variable_name(link, key)
        self.is_item = link is Link.ITEM or (type(key) is str and key.isdigit())
        self.depth: int = parent.depth + 1 if parent else 0
        is_data = self.is_item and parent is not None and not issubclass(type(parent.obj), torch.nn.Module)
        self.item_depth: int = parent.item_depth + is_data if parent else 0
        self.scope: Any = None
        """For a root that is a variable: its globals, its class, or the code whose local it is."""

    def is_in(self, places: Container[Place]) -> bool:
        return any(place in places for place in self.ancestry())

    @property
    def root(self) -> Place:
        return self.parent.root if self.parent else self

    @property
    def nearest_name(self) -> str | None:
        """The variable or attribute by which code would mention it."""
        return next((place.name for place in self.ancestry() if place.name), None)

    def ancestry(self) -> Iterator[Place]:
        """This place, and then each one above it."""
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent


class Snapshot:
    """Holds the user's objects, so it must not outlive the look that took it."""

    def __init__(
        self,
        roots: Roots,
        user_code: UserCode,
        every_graph: bool = False,
        is_light: bool = False,
        known: Iterable[object] = (),
    ) -> None:
        """It leaves out what the caller has `known` already, and a light one `roots.internals` too."""
        self.places: dict[str, Place] = {}
        """Parents come before their children."""
        self.code = {id(function.code): function.code for function in roots.running}
        """The user's functions that were met on the way."""
        self.namespaces: dict[int, dict[str, Any]] = {}
        """The globals of the user's modules."""
        self.roots = roots
        self.sizer = Sizer(every_graph)
        self.sizer.seen.update((id(obj), obj) for obj in known)
        self._user_code = user_code
        self._queue: deque[Place] = deque()
        self._library_internals: deque[Place] = deque()
        self._unnamed: list[tuple[object, Place]] = []
        self._roots: dict[int, Place] = {}
        self._nodes: list[tuple[str, object, object]] = []
        self._owned: dict[int, bool] = {}
        self._classes: list[type] = []
        self._globals: list[dict[str, Any]] = []
        with torch_private.no_overrides():
            self._take(roots, is_light)

    @property
    def is_complete(self) -> bool:
        return not self.sizer.is_exhausted

    def is_local(self, place: Place) -> bool:
        """Whether its root is a variable that goes when some running function returns."""
        root = place.root
        return type(root.scope) is types.CodeType and any(running.has_made(root.obj) for running in self.roots.running)

    def _take(self, roots: Roots, is_light: bool) -> None:
        """An object with several paths gets the first, so the roots with the best and steadiest names come first."""
        for name, obj in (*roots.own.items(), *roots.gathered.items()):
            self._add_root(name, obj, self._queue)
        last: deque[Place] = deque()
        for name, obj in roots.framework.items():
            self._add_root(name, obj, last)
        for name, obj in roots.internals.items():
            if is_light:
                self.sizer.seen[id(obj)] = obj
            else:
                self._add_root(name, obj, last)
        self._drain(self._queue)

        self._globals += self._user_code.namespaces()
        self._add_classes_and_globals()
        self._add_variables(function for function in roots.running if not function.is_other_thread)
        self._drain_users_objects()
        # Another thread is somewhere else each time, and its variables would take the paths of lasting objects.
        self._add_variables(function for function in roots.running if function.is_other_thread)
        self._drain_users_objects()
        # So is a variable that walks a tree, which would take a different branch away from that tree each time.
        for path, node, scope in self._nodes:
            self._add_root(path, node, self._queue, scope)
            self._drain_users_objects()

        for name, obj in (*roots.library.items(), *roots.unnamed.items()):
            self._add_root(name, obj, last)
        self._library_internals = self._queue = last
        self._drain(last)
        self._measure_unnamed()

    def _drain_users_objects(self) -> None:
        while (self._queue or self._classes or self._globals or self._library_internals) and self.is_complete:
            self._drain(self._queue)
            self._add_classes_and_globals()
            self._drain(self._queue)
            self._queue, self._library_internals = self._library_internals, deque()
        self._measure_unnamed()

    def _add_variables(self, functions: Iterable[Running]) -> None:
        for function in functions:
            for name, obj in function.variables.items():
                is_taken = name in self.places or any(name == path for path, _, _ in self._nodes)
                self._add_variable(f"{function.code.co_name}().{name}" if is_taken else name, obj, function.code)

    def _add_variable(self, path: str, obj: object, scope: object) -> None:
        shape = self.sizer.shapes.of(obj)
        items = [item for _, item in objects.newest_items(obj, shape, 2)] if shape.container else [obj]
        if any(map(self._is_node, items)):
            self._nodes.append((path, obj, scope))
        else:
            self._add_root(path, obj, self._queue, scope)

    def _is_node(self, obj: object) -> bool:
        """Whether it is of a class of the user's, and has another of that class in an attribute or its container."""
        shapes = self.sizer.shapes
        if id(type(obj)) in SCALARS or shapes.of(obj).category is not Category.OBJECT or not self.is_owned(type(obj)):
            return False
        for _, _, value in objects.edges(obj, shapes.of(obj)):
            inner = objects.newest_item(value, shapes.of(value)) if shapes.of(value).container else value
            if type(inner) is type(obj):
                return True
        return False

    def _add_root(self, path: str, obj: object, queue: deque[Place], scope: object = None) -> None:
        is_scalar = id(type(obj)) in SCALARS and not (scope and obj.__sizeof__() > _LONG_TEXT)
        name = path.rpartition(".")[2]
        if not is_scalar and id(obj) not in self.sizer.seen and path not in self.places:
            self.sizer.seen[id(obj)] = obj
            place = self.places[path] = self._roots[id(obj)] = Place(path, obj, None)
            place.name, place.scope = name if name.isidentifier() else None, scope
            queue.append(place)
        elif scope is not None and (known := self._roots.get(id(obj))) and known.scope is None and _is_data(obj):
            # The user has given it a name of their own choice, and the code knows it by this one.
            known.name, known.scope = name, scope

    def _add_classes_and_globals(self) -> None:
        while self._globals or self._classes:
            if self._classes:
                kind = self._classes.pop()
                self._add_scope(kind, f"{objects.name_of(kind)}.", objects.members(kind))
            elif id(variables := self._globals.pop()) not in self.namespaces:
                self.namespaces[id(variables)] = variables
                module = variables.get("__name__")
                # In a spawned process, the script's module goes by the second name.
                prefix = "" if module in ("__main__", "__mp_main__") else f"{module}."
                self._add_scope(variables, prefix, variables)

    def _add_scope(self, scope: object, prefix: str, variables: dict[str, Any]) -> None:
        for name, value in list(variables.items()):
            if type(name) is not str or (name.startswith("__") and type(value) is not types.FunctionType):
                continue
            if type(value) is types.FunctionType:
                # Most functions have nothing that could hold anything, and need no path.
                if self._meet(value) and objects.holds_anything(value):
                    self._add_root(prefix + name, value, self._queue, scope)
            elif issubclass(type(value), type):
                self.is_owned(value)
            elif objects.is_exactly(value, staticmethod, classmethod):
                self._add_root(prefix + name, value.__func__, self._queue)
            elif type(value) is not types.ModuleType:
                self._add_variable(prefix + name, value, scope)

    def _meet(self, function: types.FunctionType) -> bool:
        """Whether the function is the user's. If so, its code is noted and its globals join the search."""
        if is_owned := self._user_code.owns_function(function):
            self.code[id(function.__code__)] = function.__code__
            if id(function.__globals__) not in self.namespaces:
                self._globals.append(function.__globals__)
        return is_owned

    def is_owned(self, kind: type) -> bool:
        """Whether the class is the user's. The first time, its attributes join the search."""
        if id(kind) not in self._owned:
            self._owned[id(kind)] = self._user_code.owns_class(kind)
            if self._owned[id(kind)]:
                self._classes.append(kind)
                for function in objects.methods_of(kind).values():
                    # A library may have lent the class its methods, as `namedtuple` does.
                    if self._user_code.owns_function(function):
                        self.code[id(function.__code__)] = function.__code__
                for base in objects.lineage(kind)[1:]:
                    self.is_owned(base)
        return self._owned[id(kind)]

    def _drain(self, queue: deque[Place]) -> None:
        """Attributes come before items, so that the many items of a data set cannot take every path."""
        waiting: list[tuple[int, int, Place]] = []
        order = itertools.count()
        while (queue or waiting) and not self.sizer.is_exhausted:
            while queue:
                place = queue.popleft()
                heapq.heappush(waiting, (place.item_depth, next(order), place))
            place = heapq.heappop(waiting)[2]
            shape = self.sizer.shapes.of(place.obj)
            if shape.category is Category.DEAD_END or objects.is_namespace(place.obj):
                continue
            if self._is_one_holder(place, shape):
                self._unnamed.append((place.obj, place))
            else:
                self._visit(place, shape)

    def _is_one_holder(self, place: Place, shape: Shape) -> bool:
        if id(type(place.obj)) in SCALARS or place.depth >= _DEEPEST_PATH or len(self.places) >= _MOST_PLACES:
            return True
        if shape.category is Category.OBJECT:
            is_owned = self.is_owned(type(place.obj))
            place.is_tree = is_owned and _is_inside_its_own_kind(place)
            return place.is_tree or (shape.is_array_like and not is_owned)
        if shape.category is not Category.CONTAINER:
            return False
        count = objects.length(place.obj, shape)
        if not _NAMED_LIBRARY_OBJECTS < count <= _NAMED_ITEMS:
            return count > _NAMED_ITEMS
        # Each item may be a figure or the like, with thousands of parts whose names mean nothing to the user.
        newest = objects.newest_item(place.obj, shape)
        is_object = id(type(newest)) not in SCALARS and self.sizer.shapes.of(newest).category is Category.OBJECT
        return is_object and not self.is_owned(type(newest))

    def _visit(self, place: Place, shape: Shape) -> None:
        obj: Any = place.obj
        self.sizer.add_object(obj, shape, place, place.size)
        owned = self.is_owned(type(obj))
        found: list[Edge] = objects.edges(obj, shape)
        if shape.category is Category.CONTAINER:
            found += objects.item_edges(obj, shape, _NAMED_ITEMS)
            place.items = objects.length(obj, shape)
            place.newest = found[-1][2] if found else None
        elif shape.category is Category.FUNCTION:
            self._meet(obj)
        seen, places = self.sizer.seen, self.places
        children = _without_scalars(found, place.size)
        # Where one thing has two names, the public one wins.
        for link, key, child in sorted(children, key=_is_private) if len(children) > 1 else children:
            if id(child) in seen:
                continue
            seen[id(child)] = child
            path = place.path + objects.spell(link, key)
            if path in places:
                self._unnamed.append((child, place))
                continue
            places[path] = new = Place(path, child, place, link, key)
            (self._queue if owned or not _is_private((link, key, child)) else self._library_internals).append(new)

    def _measure_unnamed(self) -> None:
        self.sizer.add_holders(self._unnamed)
        self._unnamed = []


def _without_scalars(edges: list[Edge], size: Size) -> list[Edge]:
    """Numbers, short text and empty containers get no path. Their bytes are added to `size`."""
    children = []
    for edge in edges:
        child = edge[2]
        kind = id(type(child))
        if kind in SCALARS:
            length = child.__sizeof__() if child else 0
            if length > _LONG_TEXT:
                children.append(edge)
            else:
                size.python_bytes += length
        elif kind not in _EMPTIES or child:
            children.append(edge)
    return children


def _is_inside_its_own_kind(place: Place) -> bool:
    """The paths inside a tree or a linked list have no end, and move whenever it changes."""
    return place.parent is not None and any(type(above.obj) is type(place.obj) for above in place.parent.ancestry())


def _is_data(obj: object) -> bool:
    return issubclass(type(obj), (list, dict, torch.Tensor))


def _is_private(edge: Edge) -> bool:
    return edge[0] is Link.ATTRIBUTE and edge[1][:1] == "_"
