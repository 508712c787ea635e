"""What an object refers to, and how large it is, found without running any of its code.

Everything goes through the built-in base type's own methods, so no property, `__getattr__`, `__len__`,
`__repr__` or `__hash__` of the user's is called.
"""

from __future__ import annotations

import argparse
import functools
import gc
import io
import logging
import queue
import types
import weakref
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar
from enum import Enum, auto
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from gradleak import torch_private
from gradleak.faults import reraise_if_signal, suppress
from gradleak.heap.gradients import grad_of

SCALARS = frozenset(map(id, (int, float, complex, str, bytes, bytearray, bool, type(None))))
_CONTAINERS = (dict, list, tuple, deque, set, frozenset)
# Leads from these go to the whole program, and never to anything that one step adds.
_DEAD_ENDS = (
    type,
    types.ModuleType,
    types.CodeType,
    types.BuiltinFunctionType,
    weakref.ref,
    logging.Manager,
    argparse.ArgumentParser,
    Enum,
    torch.dtype,
    torch.device,
)
_HEAP_TYPE = 1 << 9
_HAS_GC = 1 << 14
_MOST_WRAPPERS = 4
_LONGEST_KEY = 60
_MOST_ATTRIBUTES = 2_048
_MOST_HIDDEN_EDGES = 64
_type_field = type.__dict__
_STRING_IO = vars(io.StringIO)


class Link(Enum):
    ATTRIBUTE = auto()
    ITEM = auto()
    CELL = auto()
    DEFAULT = auto()
    HIDDEN = auto()
    """Held in a way that cannot be typed: by a generator, a cache, or another object of C's."""


class Category(Enum):
    DEAD_END = auto()
    CONTAINER = auto()
    TENSOR = auto()
    ARRAY = auto()
    FUNCTION = auto()
    METHOD = auto()
    MODULE = auto()
    OBJECT = auto()


Edge = tuple[Link, Any, Any]
"""The kind of link, its key, and the object that it leads to."""


def is_exactly(obj: object, *kinds: type) -> bool:
    """`type(obj) in kinds` would run the `__eq__` of a metaclass."""
    return id(type(obj)) in map(id, kinds)


def is_own_module(name: object) -> bool:
    """Whether it is a part of gradleak. The demo stands in for a user's code."""
    return type(name) is str and name.startswith("gradleak.") and not name.startswith("gradleak.demo")


def name_of(kind: type) -> str:
    return _type_field["__name__"].__get__(kind)  # type: ignore[no-any-return]


def qualified_name_of(kind: type) -> str:
    return _type_field["__qualname__"].__get__(kind)  # type: ignore[no-any-return]


def is_listed(kind: type) -> bool:
    """Whether the collector tracks the instances, and each refers to the class."""
    flags = _type_field["__flags__"].__get__(kind)
    return bool(flags & _HEAP_TYPE and flags & _HAS_GC)


def takes_weak_references(obj: object) -> bool:
    return bool(_type_field["__weakrefoffset__"].__get__(type(obj)))


def module_of(kind: type) -> str:
    module = _type_field["__module__"].__get__(kind)
    return module if type(module) is str else ""


def lineage(kind: type) -> tuple[type, ...]:
    # A C type that nothing has used yet has neither this nor a dict.
    return _type_field["__mro__"].__get__(kind) or ()


def members(kind: type) -> dict[str, Any]:
    return (_type_field["__dict__"].__get__(kind) or {}).copy()


def member(kind: type, name: str | None) -> Any:
    return _type_field["__dict__"].__get__(kind).get(name)


def plain_function(member: Any) -> types.FunctionType | None:
    """The function under a static or bound method, a partial, a property and decorators."""
    if type(member) is types.FunctionType and not member.__dict__:
        return member
    for _ in range(_MOST_WRAPPERS):
        if is_exactly(member, staticmethod, classmethod, types.MethodType):
            member = member.__func__
        elif is_exactly(member, functools.partial, property):
            member = member.fget if type(member) is property else member.func
        elif (type(member) is types.FunctionType or is_lru_cache(member)) and "__wrapped__" in vars(member):
            member = vars(member)["__wrapped__"]
    return member if type(member) is types.FunctionType else None


def methods_of(kind: type) -> dict[str, types.FunctionType]:
    """The class's own, and not its bases'."""
    found = ((name, plain_function(member)) for name, member in members(kind).items())
    return {name: function for name, function in found if function}


def is_from(kind: type, package: str) -> bool:
    """Whether the class or one of its bases comes from `package`."""
    return any(module_of(base).partition(".")[0] == package for base in lineage(kind))


class Shape(NamedTuple):
    """How to look into the instances of one class."""

    category: Category
    container: Any
    dictionary: Any
    slots: tuple[tuple[str, Any], ...]
    is_native: bool
    size: int
    sizeof: Any
    """The `__sizeof__` of a base that is written in C, which knows of a buffer such as an `array`'s."""
    is_array_like: bool
    """A table or an image, whose parts mean nothing to the user."""


class Shapes:
    """Kept for one search only, so that it keeps no class alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Shape, type]] = {}

    def of(self, obj: object) -> Shape:
        known = self._known.get(id(type(obj)))
        if known is None:
            known = self._known[id(type(obj))] = _shape(type(obj)), type(obj)
        return known[0]


def _shape(kind: type) -> Shape:
    container = next((base for base in _CONTAINERS if issubclass(kind, base)), None)
    dictionary = sizeof = None
    native = is_array_like = False
    slots = []
    bases = lineage(kind)[:-1]
    for base in bases:
        fields = _type_field["__dict__"].__get__(base)
        if dictionary is None and is_exactly(fields.get("__dict__"), types.GetSetDescriptorType, _SLOT):
            dictionary = fields["__dict__"]
        if "__slots__" in fields:
            slots += [(name, slot) for name, slot in fields.items() if type(slot) is _SLOT]
        if sizeof is None and type(fields.get("__sizeof__")) is types.MethodDescriptorType:
            sizeof = fields["__sizeof__"]
        is_array_like |= "__array__" in fields or "__array_interface__" in fields
        is_python = _type_field["__flags__"].__get__(base) & _HEAP_TYPE
        native |= not is_python or type(fields.get("__new__")) is types.BuiltinFunctionType
    size = _type_field["__basicsize__"].__get__(kind) + 32
    return Shape(_category(kind, container), container, dictionary, tuple(slots), native, size, sizeof, is_array_like)


_SLOT = types.MemberDescriptorType


def _category(kind: type, container: type | None) -> Category:
    if issubclass(kind, _DEAD_ENDS) or is_own_module(module_of(kind)):
        return Category.DEAD_END
    for base, category in (
        (torch.Tensor, Category.TENSOR),
        (torch.nn.Module, Category.MODULE),
        (np.ndarray, Category.ARRAY),
        (types.FunctionType, Category.FUNCTION),
        (types.MethodType, Category.METHOD),
    ):
        if issubclass(kind, base):
            return category
    return Category.CONTAINER if container else Category.OBJECT


def attributes(obj: object, shape: Shape) -> dict[str, Any]:
    """The instance's own dict. Do not write to it."""
    found = shape.dictionary.__get__(obj) if shape.dictionary is not None else None
    return found if type(found) is dict else {}


def attribute(obj: Any, shape: Shape, name: str) -> Any:
    """One of the attributes that `edges` gives, or None."""
    own = attributes(obj, shape)
    if name in own or name == "__dict__":
        return own.get(name, own)
    if shape.category is Category.MODULE:
        return torch_private.module_member(own, name)
    return next((value for link, key, value in edges(obj, shape) if link is Link.ATTRIBUTE and key == name), None)


def edges(obj: Any, shape: Shape) -> list[Edge]:
    """All that `obj` refers to, but for the items of a container."""
    category = shape.category
    if category is Category.METHOD:
        return [(Link.ATTRIBUTE, "__self__", obj.__self__), (Link.ATTRIBUTE, "__func__", obj.__func__)]
    found = _attribute_edges(obj, shape)
    if category is Category.TENSOR:
        found += _tensor_edges(obj)
    elif category is Category.FUNCTION:
        found += function_edges(obj)
    elif category is Category.ARRAY:
        found += _array_edges(obj)
    elif category is Category.OBJECT and shape.is_native and not issubclass(type(obj), io.BytesIO):
        # A BytesIO counts its buffer in its own size, and Python 3.14 would show that a second time.
        found += _hidden_edges(obj, shape)
    if type(obj) is ContextVar:
        found.append((Link.HIDDEN, None, obj.get(None)))  # The thread holds the value, and the variable is its key.
    return found


def _attribute_edges(obj: Any, shape: Shape) -> list[Edge]:
    own = attributes(obj, shape)
    found: list[Edge]
    if not own:
        found = []
    elif len(own) > _MOST_ATTRIBUTES:
        found = [(Link.ATTRIBUTE, "__dict__", own)]
    else:
        named = torch_private.module_members(own) if shape.category is Category.MODULE else own
        link = Link.ATTRIBUTE  # Reading an enum's member costs as much as the rest of an edge.
        found = [(link, name, value) for name, value in list(named.items()) if type(name) is str]
    for name, slot in shape.slots:
        with suppress(AttributeError):  # The slot is empty.
            found.append((Link.ATTRIBUTE, name, slot.__get__(obj)))
    return found


def _tensor_edges(tensor: torch.Tensor) -> Iterator[Edge]:
    if hooks := torch_private.hooks_of(tensor):
        yield Link.ATTRIBUTE, "_backward_hooks", hooks
    if torch_private.requires_grad(tensor) and not torch_private.has_graph(tensor):
        yield Link.ATTRIBUTE, "grad", grad_of(tensor)


def _hidden_edges(obj: object, shape: Shape) -> list[Edge]:
    own = attributes(obj, shape)
    held = [child for child in gc.get_referents(obj) if child is not own and not is_namespace(child)]
    if len(held) >= _MOST_HIDDEN_EDGES:
        return [(Link.HIDDEN, None, held)]
    return [(Link.HIDDEN, None, child) for child in held]


def is_namespace(obj: object) -> bool:
    """Whether `obj` is a module's globals, which frames and generators refer to."""
    return type(obj) is dict and "__spec__" in obj and "__name__" in obj


def _array_edges(array: Any) -> Iterator[Edge]:
    field = vars(np.ndarray)
    yield Link.HIDDEN, None, field["base"].__get__(array)
    if field["dtype"].__get__(array).kind == "O":
        yield Link.HIDDEN, None, list(islice(field["flat"].__get__(array), _MOST_ATTRIBUTES))


def holds_anything(function: types.FunctionType) -> bool:
    return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__ or function.__dict__)


def function_edges(function: types.FunctionType) -> Iterator[Edge]:
    code = function.__code__
    for index, cell in enumerate(function.__closure__ or ()):
        try:
            yield Link.CELL, (f".__closure__[{index}].cell_contents", code.co_freevars[index]), cell.cell_contents
        except ValueError as error:  # The cell is empty.
            reraise_if_signal(error)
    defaults = function.__defaults__ or ()
    for index, name in enumerate(code.co_varnames[: code.co_argcount][-len(defaults) :] if defaults else ()):
        yield Link.DEFAULT, (f".__defaults__[{index}]", name), defaults[index]
    for name, value in (function.__kwdefaults__ or {}).items():
        yield Link.DEFAULT, (f".__kwdefaults__[{name!r}]", name), value


def length(obj: object, shape: Shape) -> int:
    return shape.container.__len__(obj)  # type: ignore[no-any-return]


def extent(obj: Any, shape: Shape) -> int:
    """A number that rises when something is added to `obj`, found in constant time."""
    if shape.container:
        return length(obj, shape)
    if is_lru_cache(obj):
        return int(obj.cache_info().currsize)
    if type(obj) is queue.SimpleQueue:
        return obj.qsize()
    own = attributes(obj, shape)
    registered = torch_private.module_member_count(own) if shape.category is Category.MODULE else 0
    return len(own) + registered + own_bytes(obj, shape)


def newest_items(obj: Any, shape: Shape, most: int) -> list[tuple[Any, Any]]:
    """(key or index, value), last first. Each copy is one call into C, so no other thread can disturb it."""
    container = shape.container
    if container is dict:
        return list(islice(reversed(dict.items(obj)), most))
    if container is tuple:
        values: Any = tuple.__getitem__(obj, slice(None, -most - 1, -1))
    else:
        values = list(islice((container.__reversed__ if container in (list, deque) else container.__iter__)(obj), most))
    return list(zip(range(max(len(values), container.__len__(obj)) - 1, -1, -1), values))


def newest_item(obj: Any, shape: Shape) -> Any:
    """None for a container that is empty, as another thread can make it at any moment."""
    return next((value for _, value in newest_items(obj, shape, 1)), None)


def oldest_items(obj: Any, most: int) -> list[tuple[Any, Any]]:
    """Of a dict, first first, and likewise copied in one call."""
    return list(islice(dict.items(obj), most))


def values_of(obj: Any, shape: Shape) -> list[Any]:
    """All items of a container, copied in one call into C."""
    return list(dict.values(obj) if shape.container is dict else shape.container.__iter__(obj))


def identities_at(obj: Any, shape: Shape, positions: tuple[int, ...]) -> tuple[int, ...]:
    if shape.container in (list, deque):
        # Another thread may have shortened it.
        with suppress(IndexError):
            return tuple(id(shape.container.__getitem__(obj, position)) for position in positions)
    values = dict.values(obj) if shape.container is dict else None
    return tuple(
        id(next(islice(shape.container.__iter__(obj) if values is None else values, position, None), None))
        for position in positions
    )


def item_edges(obj: object, shape: Shape, most: int) -> list[Edge]:
    items = newest_items(obj, shape, most)[::-1]
    if shape.container in (set, frozenset):
        return [(Link.HIDDEN, None, value) for _, value in items]
    found: list[Edge] = []
    for key, value in items:
        if type(key) is int or (type(key) is str and len(key) <= _LONGEST_KEY) or _is_plain_tuple(key):
            found.append((Link.ITEM, key, value))
        else:
            found += [(Link.HIDDEN, None, key), (Link.HIDDEN, None, value)]
    return found


def _is_plain_tuple(key: Any) -> bool:
    return type(key) is tuple and len(key) <= 4 and all(type(part) is int or type(part) is str for part in key)


def spell(link: Link, key: Any) -> str:
    """The link as the user would type it."""
    if link is Link.ATTRIBUTE:
        return f".{key}" if key.isidentifier() else f"[{key}]" if key.isdigit() else f"[{key!r}]"
    if link is Link.ITEM:
        return f"[{key!r}]"
    return "" if link is Link.HIDDEN else str(key[0])


def variable_name(link: Link, key: Any) -> str | None:
    """The name under which source code would mention the link's target."""
    if link is Link.ATTRIBUTE:
        return key if key.isidentifier() else None
    return key[1] if link in (Link.CELL, Link.DEFAULT) else None


def own_bytes(obj: Any, shape: Shape) -> int:
    if shape.category is Category.CONTAINER:
        return shape.container.__sizeof__(obj) + 16  # type: ignore[no-any-return]
    if shape.category is Category.ARRAY:
        return np.ndarray.__sizeof__(obj)  # Includes the data if the array owns it.
    if issubclass(type(obj), io.StringIO) and not _STRING_IO["closed"].__get__(obj):
        return shape.size + int(io.StringIO.tell(obj))  # Its `__sizeof__` leaves the text out.
    if shape.sizeof is not None:
        return int(shape.sizeof(obj))
    return shape.size + (96 if shape.dictionary is not None else 0)


def capacity(obj: Any) -> int | None:
    """How many items `obj` can ever hold, where its type enforces a bound."""
    if issubclass(type(obj), deque):
        return deque.maxlen.__get__(obj)  # type: ignore[no-any-return]
    return obj.cache_info().maxsize if is_lru_cache(obj) else None


def is_lru_cache(obj: object) -> bool:
    return type(obj) is functools._lru_cache_wrapper
