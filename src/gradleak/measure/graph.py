"""Counts of autograd nodes: created in a batch, reachable from its losses, and left over from finished ones."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field

from torch import Tensor

from gradleak import torch_private
from gradleak.measure.functions import name_of
from gradleak.measure.walk import COUNTING_CAP, Mark, grad_fn_of, mark_of, walk, walk_if_small

EARLY_BATCHES = 5
# A marked node costs about 300 bytes for as long as it lives, in three of Python's small blocks.
_MOST_MARKS = 10_000
BLOCKS_PER_MARK = 3
# Past this, the part of a chain that earlier batches built is counted by its marks and not walked again.
_MOST_REWALKED = 2_000
_SMALL_GRAPH = 3_000
_KEY = "gradleak.run"


@dataclass
class _Count:
    """The losses of one batch."""

    numbers: set[int] = field(default_factory=set)
    leaves: set[int] = field(default_factory=set)
    marks: list[weakref.ref[Mark]] = field(default_factory=list)
    marked: int = 0
    small: list[weakref.ref[Mark]] = field(default_factory=list)
    """The marks of the small graphs, whose nodes are counted and not numbered."""
    in_small: int = 0
    unwalked: int = 0
    unwalked_leaves: int = 0

    def nodes(self) -> int:
        return len(self.numbers) + self.in_small + self.unwalked


def _alive(marks: list[weakref.ref[Mark]]) -> int:
    return sum(sys.getrefcount(mark()) - 1 for mark in marks if mark() is not None)


class GraphCounter:
    def __init__(self) -> None:
        torch_private.check_nodes()
        self.capped = False
        """Whether the depth cap has made a count a lower bound."""
        self.functions_seen: set[str] = set()
        self.boundary = self._created_from = self._walked_to = torch_private.next_sequence_number()
        # One token in every marked node: its reference count is the number still alive.
        self._token = object()
        self._most_alive = 0
        self.wants_loss = True
        """Early in the run, and while more marks stay alive than ever before."""
        self._batches = 0
        self._count: _Count | None = None
        self._last_was_whole = True
        self._last_marks: list[weakref.ref[Mark]] = []
        self._behind = self._last_leaves = 0

    def marks_alive(self) -> int:
        return sys.getrefcount(self._token) - 2

    def see_loss(self, loss: Tensor) -> None:
        earlier, may_mark = self._behind + _alive(self._last_marks), self.marks_alive() < _MOST_MARKS
        is_small = torch_private.next_sequence_number() - self.boundary <= _SMALL_GRAPH
        found = walk_if_small(loss, _SMALL_GRAPH) if self._last_was_whole and may_mark and is_small else None
        if found is None:
            found = walk(
                grad_fn_of(loss),
                cap=COUNTING_CAP,
                oldest=self._walked_to if earlier > _MOST_REWALKED else 0,
                born_after=self.boundary,
                shallow_is_safe=self._last_was_whole,
                mark_whole=may_mark,
            )
            self.capped |= found.capped
            is_cut = found.capped or found.stopped
            self._last_was_whole = not is_cut and min(found.numbers, default=0) >= self.boundary
        if not found.nodes:
            return
        count = self._count = self._count or _Count()
        if found.numbers:
            counted = [mark() for mark in count.small if mark() is not None]
            numbered = zip(found.numbers, found.nodes)
            count.numbers.update(number for number, node in numbered if not counted or mark_of(node) not in counted)
        elif found.mark is not None:
            count.small.append(weakref.ref(found.mark))
            count.in_small += len(found.nodes)
        count.leaves.update(id(leaf.variable) for _, leaf in found.leaves)
        if found.stopped:
            count.unwalked, count.unwalked_leaves = earlier, self._last_leaves
        if found.mark is not None:
            count.marks.append(weakref.ref(found.mark))
            count.marked += len(found.fresh)
            for metadata in found.fresh:
                metadata[_KEY] = self._token
        one_of_each = dict(zip(map(type, found.nodes), found.nodes)).values()
        self.functions_seen.update(name_of(type(node)) for node in one_of_each if torch_private.is_context(node))

    def skip_created(self) -> None:
        """Leave the nodes made since the last batch, by validation for one, out of the next count."""
        self._created_from = torch_private.next_sequence_number()

    def repeats(self, created: float, alive: float) -> bool:
        """Finish a batch that was not walked, if it has these counts."""
        boundary = torch_private.next_sequence_number()
        if boundary - self._created_from != created or self.marks_alive() != alive:
            return False
        self.boundary = self._created_from = boundary
        return True

    def finish_batch(self) -> dict[str, float]:
        self._batches += 1
        self.boundary = torch_private.next_sequence_number()
        alive = self.marks_alive()
        sample: dict[str, float] = {"nodes_created": self.boundary - self._created_from, "stale_nodes": alive}
        self._created_from = self.boundary
        self.wants_loss = self._batches < EARLY_BATCHES or self._most_alive < alive < _MOST_MARKS
        if alive > self._most_alive:
            self._most_alive = alive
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
