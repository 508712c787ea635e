"""The young objects that Python's collector would free, found without collecting them."""

from __future__ import annotations

import gc
import sys
from collections import Counter

from torch import Tensor

from gradleak.heap.tensors import of_types, tensor_type_ids

_MOST_OBJECTS = 20_000


def young_garbage() -> tuple[dict[int, object], list[Tensor]]:
    """By identity, and the tensors among them. Call it with the collector paused.

    The method is the collector's own. An object with more references than the young give it has one from outside,
    and so it lives, with all that it leads to.
    """
    # The youngest come first: any list that was made before them would be among them, and end up holding itself.
    young: list[object] = gc.get_objects(0)[-_MOST_OBJECTS:]
    young += gc.get_objects(1)[-_MOST_OBJECTS // 2 :]
    if not of_types(young, tensor_type_ids()):
        return {}, []
    young.append([])  # It shows how many references the counting itself adds.
    counts = list(map(sys.getrefcount, young))
    garbage = dict(zip(map(id, young), young[:-1]))
    inside = Counter(filter(garbage.__contains__, map(id, gc.get_referents(*young))))
    alive = [one for one, count in zip(young, counts) if count - counts[-1] > inside.get(id(one), 0)]
    while alive:
        for identity in map(id, alive):
            garbage.pop(identity, None)
        alive = [garbage[identity] for identity in garbage.keys() & map(id, gc.get_referents(*alive))]
    return garbage, of_types(list(garbage.values()), tensor_type_ids())
