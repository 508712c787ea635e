"""Counts of autograd nodes: created in a batch, reachable from its losses, and left over from finished ones."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field

from torch import Tensor

from gradleak import torch_private
from gradleak.measure.functions import name_of
from gradleak.measure.walk import COUNTING_CAP, Mark, grad_fn_of, walk

EARLY_BATCHES = 5
# A marked node costs about 300 bytes for as long as it lives, in three of Python's small blocks.
_MOST_MARKS = 15_000
BLOCKS_PER_MARK = 3
# Past this, the part of a chain that earlier batches built is counted by its marks and not walked again.
_MOST_REWALKED = 2_000
_KEY = "gradleak.run"


@dataclass
class _Count:
    """The losses of one batch."""

    numbers: set[int] = field(default_factory=set)
    leaves: set[int] = field(default_factory=set)
    marks: list[weakref.ref[Mark]] = field(default_factory=list)
    marked: int = 0
    unwalked: int = 0
    unwalked_leaves: int = 0

    def nodes(self) -> int:
        return len(self.numbers) + self.unwalked


def _alive(marks: list[weakref.ref[Mark]]) -> int:
    return sum(sys.getrefcount(mark()) - 1 for mark in marks if mark() is not None)


class GraphCounter:
    def __init__(self) -> None:
        torch_private.check_nodes()
        self.capped = False
        """Whether the depth cap has made any count a lower bound."""
        self.functions_seen: set[str] = set()
        self.boundary = self._created_from = self._walked_to = torch_private.next_sequence_number()
        # One token in every marked node: its reference count is the number still alive.
        self._token = object()
        self._most_alive = 0
        self._climbing = False
        self._batches = 0
        self._count: _Count | None = None
        self._last_was_whole = True
        self._last_marks: list[weakref.ref[Mark]] = []
        self._behind = self._last_leaves = 0

    def wants_loss(self) -> bool:
        return self._batches < EARLY_BATCHES or self._climbing

    def marks_alive(self) -> int:
        return sys.getrefcount(self._token) - 2

    def see_loss(self, loss: Tensor) -> None:
        earlier = self._behind + _alive(self._last_marks)
        found = walk(
            grad_fn_of(loss),
            cap=COUNTING_CAP,
            oldest=self._walked_to if earlier > _MOST_REWALKED else 0,
            born_after=self.boundary,
            shallow_is_safe=self._last_was_whole,
            mark_whole=self.marks_alive() < _MOST_MARKS,
        )
        self.capped |= found.capped
        self._last_was_whole = not found.capped and not found.stopped and min(found.numbers, default=0) >= self.boundary
        if not found.nodes:
            return
        count = self._count = self._count or _Count()
        count.numbers.update(found.numbers)
        count.leaves.update(id(leaf.variable) for _, leaf in found.leaves)
        if found.stopped:
            count.unwalked, count.unwalked_leaves = earlier, self._last_leaves
        if found.mark is not None:
            count.marks.append(weakref.ref(found.mark))
            count.marked += len(found.fresh)
            for node in found.fresh:
                node.metadata[_KEY] = self._token
        one_of_each = dict(zip(map(type, found.nodes), found.nodes)).values()
        self.functions_seen.update(name_of(type(node)) for node in one_of_each if torch_private.is_context(node))

    def skip_created(self) -> None:
        """Leave the nodes made since the last batch, by validation for one, out of the next count."""
        self._created_from = torch_private.next_sequence_number()

    def finish_batch(self) -> dict[str, float]:
        self._batches += 1
        self.boundary = torch_private.next_sequence_number()
        alive = self.marks_alive()
        sample: dict[str, float] = {"nodes_created": self.boundary - self._created_from, "stale_nodes": alive}
        self._created_from = self.boundary
        self._climbing = self._most_alive < alive < _MOST_MARKS
        self._most_alive = max(self._most_alive, alive)
        count, self._count = self._count, None
        if count is not None:
            self._last_leaves = max(len(count.leaves), count.unwalked_leaves)
            sample["graph_nodes"] = count.nodes() + self._last_leaves
            # The batch's own graph may still be in the outputs that its hooks are given.
            sample["stale_nodes"] = max(0, alive - _alive(count.marks))
            self._behind, self._last_marks = count.nodes() - count.marked, count.marks
            if self._last_was_whole:
                self._behind = 0
            self._walked_to = self.boundary
        return sample
