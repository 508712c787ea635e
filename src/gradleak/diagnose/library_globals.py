"""Finds containers that grow inside libraries, such as pyplot's list of figures, so that the census can follow them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from gradleak.diagnose import objects
from gradleak.diagnose.objects import SCALARS, Category, Shapes
from gradleak.diagnose.user_code import UserCode, globals_of

_SHORTEST = 3
_MOST_FOLLOWED = 16
# These grow when code is imported or read, which the diagnosis itself does.
_BOOKKEEPING = frozenset({"sys", "linecache", "gradleak", "importlib", "_frozen_importlib"})

_Address = tuple[str, ...]
"""A module, one of its globals, and perhaps an attribute of that."""


class LibraryGlobals:
    def __init__(self, user_code: UserCode) -> None:
        self._user_code = user_code
        self._lengths: dict[int, int] | None = None
        self._followed: list[_Address] = []

    def look(self) -> bool:
        """Compare lengths with the last look's. Returns whether there is anything new to follow."""
        lengths: dict[int, int] = {}
        grown = []
        for address, container, length in self._containers():
            if length >= _SHORTEST and id(container) not in lengths:
                lengths[id(container)] = length
                added = 0 if self._lengths is None else length - self._lengths.get(id(container), _SHORTEST - 1)
                if added > 0 and address not in self._followed:
                    grown.append((id(container) in (self._lengths or ()), added, address))
        self._lengths = lengths
        new = [address for _, _, address in sorted(grown, reverse=True)[: _MOST_FOLLOWED // 2]]
        self._followed = (self._followed + new)[-_MOST_FOLLOWED:]
        return bool(new)

    def roots(self) -> dict[str, object]:
        shapes, found = Shapes(), {}
        for module, name, *attribute in self._followed:
            value = globals_of(sys.modules.get(module)).get(name)
            found[".".join((module, name, *attribute))] = (
                _attributes(value, shapes).get(attribute[0]) if attribute else value
            )
        return found

    def _containers(self) -> Iterator[tuple[_Address, object, int]]:
        shapes, opened = Shapes(), set()
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] in _BOOKKEEPING or self._user_code.owns_module(module_name):
                continue
            for name, value in list(globals_of(module).items()):
                if id(type(value)) in SCALARS or id(value) in opened or name[:2] == "__":
                    continue
                if issubclass(type(value), type) and objects.module_of(value) != module_name:
                    continue  # It is looked at under the module that defines it.
                opened.add(id(value))
                if (length := _length(value, shapes)) is not None:
                    yield (module_name, name), value, length
                    continue
                for attribute, member in _attributes(value, shapes).items():
                    if (
                        id(type(member)) not in SCALARS
                        and (length := _length(member, shapes))
                        and attribute[:2] != "__"
                    ):
                        yield (module_name, name, attribute), member, length


def _length(value: Any, shapes: Shapes) -> int | None:
    container = shapes.of(value).container
    if container is not None:
        return 0 if container in (tuple, frozenset) else container.__len__(value)  # type: ignore[no-any-return]
    return value.cache_info().currsize if objects.is_lru_cache(value) else None


def _attributes(value: Any, shapes: Shapes) -> dict[str, Any]:
    if issubclass(type(value), type):
        return objects.members(value)
    shape = shapes.of(value)
    found = objects.attributes(value, shape) if shape.category is Category.OBJECT else {}
    return {name: member for name, member in list(found.items()) if type(name) is str}
