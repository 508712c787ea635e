"""Live instances of each custom Function, from the reference count of its `ctx` class."""

from __future__ import annotations

import gc
import itertools
import operator
import weakref
from collections.abc import Container

from gradleak import torch_private
from gradleak.measure.tensors import of_types
from gradleak.torch_private import Node


class LiveFunctions:
    """Holds no class between calls: a Function that is defined anew on every step must be able to die."""

    def __init__(self) -> None:
        torch_private.check_function_counts()
        self._idle = torch_private.idle_context_references()
        self._references: list[int] = []
        self._live: dict[str, int] = {}
        # References that are not this run's instances: an earlier run's leak, or a cache of classes.
        self._foreign: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()
        classes = torch_private.context_classes()
        for index, count in enumerate(torch_private.context_references(classes)):
            if count > self._idle:
                self._foreign[classes[index]] = count - self._idle

    def read(self) -> dict[str, int]:
        """Counts by Function name, for those that have any. The same dict is returned while nothing changes."""
        classes = torch_private.context_classes()
        references = torch_private.context_references(classes)
        if references == self._references:
            return self._live
        self._references, self._live = references, {}
        for kind in list(self._foreign):
            self._foreign[kind] = min(self._foreign[kind], references[classes.index(kind)] - self._idle)
        in_use = map(operator.gt, references, itertools.repeat(self._idle))
        for kind, count in itertools.compress(zip(classes, references), in_use):
            if (live := count - self._idle - self._foreign.get(kind, 0)) > 0:
                name = name_of(kind)
                self._live[name] = self._live.get(name, 0) + live
        return self._live


def name_of(context_class: type) -> str:
    return torch_private.function_of(context_class).__name__


def new_instances(name: str, expected: int, known: Container[Node]) -> list[Node]:
    """The `ctx` objects of the Functions called `name`. The whole heap is searched only if the young fall short."""
    wanted = {id(kind) for kind in torch_private.context_classes() if name_of(kind) == name}
    found: dict[int, Node] = {}
    for generation in (0, 1, None):
        if len(found) >= expected:
            break
        found.update((id(ctx), ctx) for ctx in of_types(gc.get_objects(generation), wanted) if ctx not in known)
    return list(found.values())
