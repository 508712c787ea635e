"""Chooses the globals and variables of libraries that a snapshot starts from. There are too many to take them all."""

from __future__ import annotations

import functools
import io
import itertools
import logging
import operator
import sys
import threading
import types
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import Any, Callable, NamedTuple

from gradleak.heap import objects
from gradleak.heap.collector import with_subclasses
from gradleak.heap.frames import failed_functions, running_functions
from gradleak.heap.objects import SCALARS, Category, Shapes
from gradleak.heap.unnamed import Unnamed
from gradleak.heap.user_code import UserCode, globals_of

_PLAIN = SCALARS | set(map(id, (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, tuple)))
_SHORTEST = 3
_MOST_FOLLOWED = 16
# These grow when code is imported or read, which the diagnosis itself does.
_BOOKKEEPING: tuple[str, ...] = ("sys.", "linecache.", "gradleak.", "importlib.", "_frozen_importlib.")


class Global(NamedTuple):
    module: str
    name: str
    attribute: str | None = None

    @property
    def path(self) -> str:
        return ".".join(filter(None, self))


class Local(NamedTuple):
    code: types.CodeType
    name: str

    @property
    def path(self) -> str:
        return f"{self.code.co_name}().{self.name}"


class LibraryRoots:
    """Follows a container that has grown, such as pyplot's list of figures, and a root that a search has reached."""

    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self._lengths: dict[int, int] | None = None
        self._followed: list[Global | Local | Unnamed] = []

    @property
    def has_baseline(self) -> bool:
        return self._lengths is not None

    def follow(self, root: Global | Local | Unnamed) -> bool:
        """Returns whether it is new."""
        if any(root.path == known.path for known in self._followed):
            return False
        self._followed = [*self._followed[1 - _MOST_FOLLOWED :], root]
        return True

    def follow_longer_containers(self) -> bool:
        """Compare lengths with those of the last call. Returns whether there is anything new to follow."""
        before, lengths = self._lengths, {}
        grown = []
        followed = {root.path for root in self._followed}
        for root, container, length in self._containers():
            if length < _SHORTEST or id(container) in lengths:
                continue
            lengths[id(container)] = length
            if before is not None and root.path not in followed:
                added = length - before.get(id(container), _SHORTEST - 1)
                if added > 0:
                    grown.append((id(container) in before, added, root))
        self._lengths = lengths
        grown.sort(key=lambda entry: entry[:2], reverse=True)
        for _, _, root in grown[: _MOST_FOLLOWED // 2]:
            self.follow(root)
        return bool(grown)

    def roots(self, error: BaseException | None = None) -> dict[str, object]:
        shapes = Shapes()
        found: dict[str, object] = {}
        for root in self._followed:
            if isinstance(root, Global):
                value = globals_of(sys.modules.get(root.module)).get(root.name)
                found[root.path] = _attributes(value, shapes).get(root.attribute) if root.attribute else value
        variables = [root for root in self._followed if isinstance(root, Local)]
        if not variables:
            return found
        failed = failed_functions(error, [root.code for root in variables])
        for function in (*running_functions(with_libraries=True), *failed):
            for root in variables:
                if root.code is function.code:
                    found[root.path] = function.variables.get(root.name)
        return found

    def unnamed(self) -> dict[str, object]:
        return {root.path: root.reference() for root in self._followed if isinstance(root, Unnamed)}

    def keep_unnamed(self, paths: Container[str]) -> None:
        """The others have died, or have a name now."""
        self._followed = [root for root in self._followed if not isinstance(root, Unnamed) or root.path in paths]

    def is_local(self, path: str) -> bool:
        return any(isinstance(root, Local) and root.path == path for root in self._followed)

    def _containers(self) -> Iterator[tuple[Global, object, int]]:
        """A process has some 300,000 globals and class attributes, so they are sifted by type at C speed."""
        length_of = _length_functions()
        shapes = Shapes()
        for root, value in self._globals():
            if length := length_of.get(id(type(value))):
                yield root, value, length(value)
                continue
            members = _attributes(value, shapes)
            is_container = map(length_of.__contains__, map(id, map(type, members.values())))
            for attribute, member in itertools.compress(members.items(), is_container):
                if type(attribute) is str and attribute[:2] != "__":
                    yield root._replace(attribute=attribute), member, length_of[id(type(member))](member)

    def _globals(self) -> Iterator[tuple[Global, object]]:
        seen = set()
        for module_name, module in list(sys.modules.items()):
            if f"{module_name}.".startswith(_BOOKKEEPING) or self._user_code.owns_module(module_name):
                continue
            variables = dict(globals_of(module))
            is_plain = map(_PLAIN.__contains__, map(id, map(type, variables.values())))
            for name, value in itertools.compress(variables.items(), map(operator.not_, is_plain)):
                if id(value) in seen or name[:2] == "__":
                    continue
                if issubclass(type(value), type) and objects.module_of(value) != module_name:
                    continue  # It is looked at under the module that defines it.
                seen.add(id(value))
                yield Global(module_name, name), value


def global_at(chain: Sequence[Any]) -> Global | None:
    """The global or class attribute at which a chain from a backward search starts."""
    root = chain[0]
    if objects.is_namespace(root):
        name = next((name for name, value in list(root.items()) if value is chain[1]), None)
        return Global(str(root.get("__name__")), name) if name else None
    if issubclass(type(root), type) and len(chain) > 2:
        name = next((name for name, value in objects.members(root).items() if value is chain[2]), None)
        return Global(objects.module_of(root), objects.name_of(root), name)
    return None


def registries() -> dict[str, object]:
    """Loggers are fetched by name and threads are started and forgotten, so often no variable leads to them."""
    found: dict[str, object] = {"threading._active": vars(threading)["_active"]}
    for logger in (logging.root, *list(logging.root.manager.loggerDict.values())):
        if objects.is_exactly(logger, logging.Logger, logging.RootLogger) and not _only_prints(logger.handlers):  # type: ignore[union-attr]
            found[f"logging.getLogger({logger.name!r}).handlers"] = logger.handlers  # type: ignore[union-attr]
    return found


def _only_prints(handlers: list[logging.Handler]) -> bool:
    """torch has some fifty such loggers, which would double the time of a snapshot."""
    if len(handlers) == 1 and type(handlers[0]) is logging.StreamHandler:
        return issubclass(type(handlers[0].stream), io.TextIOWrapper)
    return not handlers


def _length_functions() -> dict[int, Callable[[Any], int]]:
    """How to take the length of each type of container that can grow, by the type's identity."""
    found: dict[int, Callable[[Any], int]] = {id(type(functools.cache(id))): lambda cache: cache.cache_info().currsize}
    bases: tuple[Any, ...] = (dict, list, set, deque)
    for base in bases:
        found.update(dict.fromkeys(map(id, with_subclasses(base)), base.__len__))
    return found


def _attributes(value: Any, shapes: Shapes) -> dict[str, Any]:
    if issubclass(type(value), type):
        return objects.members(value)
    shape = shapes.of(value)
    return dict(objects.attributes(value, shape)) if shape.category is Category.OBJECT else {}
