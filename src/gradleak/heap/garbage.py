"""The young objects that Python's collector would free, found without collecting them."""

from __future__ import annotations

import gc
import sys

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
    outside = {identity: count - counts[-1] for identity, count in zip(map(id, young), counts)}
    children = {id(one): [child for child in map(id, gc.get_referents(one)) if child in outside] for one in young}
    for some in children.values():
        for child in some:
            outside[child] -= 1
    stack = [identity for identity, count in outside.items() if count > 0]
    alive = set(stack)
    while stack:
        unseen = set(children[stack.pop()]) - alive
        alive |= unseen
        stack += unseen
    garbage = {id(one): one for one in young[:-1] if id(one) not in alive}
    return garbage, of_types(list(garbage.values()), tensor_type_ids())
