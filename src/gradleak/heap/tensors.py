"""Every tensor that has a Python object, whoever holds it."""

from __future__ import annotations

import gc
import itertools
import sys
from functools import partial
from typing import Any, Callable

from torch import Tensor

tensor_count: Callable[[], int] = partial(sys.getrefcount, Tensor)
"""Moves with the number of plain tensors that have a Python object, as each refers to its class."""


def all_tensors(generation: int | None = None) -> list[Tensor]:
    return of_types(gc.get_objects(generation), tensor_type_ids())


def tensor_type_ids() -> set[int]:
    kinds: list[type] = [Tensor]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return set(map(id, kinds))


def of_types(objects: list[object], type_ids: set[int]) -> list[Any]:
    """Filters at C speed, and by `type`: `isinstance` would wake lazy objects."""
    return list(itertools.compress(objects, map(type_ids.__contains__, map(id, map(type, objects)))))
