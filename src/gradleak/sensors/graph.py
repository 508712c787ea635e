"""Counts of autograd nodes: created in a batch, reachable from its losses, and left over from finished ones."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.walk import COUNTING_CAP, Mark, Walk, grad_fn_of, walk, walk_if_new
from gradleak.sensors.reading import Reading

EARLY_BATCHES = 5
# A marked node costs about 300 bytes for as long as it lives, in three of Python's small blocks.
_MOST_MARKS = 10_000
BLOCKS_PER_MARK = 3
# Past this, the part of a chain that earlier batches built is counted by its marks and not walked again.
_MOST_REWALKED = 2_000
_KEY = "gradleak.run"


@dataclass
class _Count:
    """The losses of one batch."""

    walks: list[list[int]] = field(default_factory=list)
    """The sequence numbers of each one's nodes."""
    leaves: set[int] = field(default_factory=set)
    marks: list[weakref.ref[Mark]] = field(default_factory=list)
    marked: int = 0
    is_sampled: bool = False
    unwalked: int = 0
    unwalked_leaves: int = 0

    def nodes(self) -> int:
        """Within a walk a number may repeat, as each thread has its own. In two walks it is one shared node."""
        count, earlier = self.unwalked, set[int]()
        for before, numbers in zip(([], *self.walks), self.walks):
            earlier.update(before)
            count += len(numbers) - (len(earlier.intersection(numbers)) if earlier else 0)
        return count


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
        self._references = partial(sys.getrefcount, self._token)
        self._unmarked = self._references()
        self._most_alive = 0
        self.wants_loss = True
        """Early in the run, and while more marks stay alive than ever before."""
        self._batches = 0
        self._count: _Count | None = None
        self._last_was_whole = True
        self._last_marks: list[weakref.ref[Mark]] = []
        self._behind = self._last_leaves = 0

    def marks_alive(self) -> int:
        return self._references() - self._unmarked

    def see_loss(self, loss: Tensor) -> None:
        earlier = self._behind + _alive(self._last_marks)
        found = self._walk(loss, earlier)
        if not found.numbers:
            return
        count = self._count = self._count or _Count()
        count.walks.append(found.numbers)
        count.is_sampled |= found.is_sampled
        count.leaves.update(id(leaf.variable) for _, leaf in found.leaves)
        if found.stopped:
            count.unwalked, count.unwalked_leaves = earlier, self._last_leaves
        if found.mark is not None:
            count.marks.append(weakref.ref(found.mark))
            count.marked += len(found.fresh)
            for metadata in found.fresh:
                metadata[_KEY] = self._token
        contexts = filter(torch_private.is_context_class, found.kinds)
        self.functions_seen.update(map(torch_private.function_name, contexts))

    def _walk(self, loss: Tensor, earlier: int) -> Walk:
        """`earlier` nodes of a chain are known already."""
        may_mark = self.marks_alive() < _MOST_MARKS
        # Marks are a third of a walk's cost, so they are few until one has outlived its batch.
        is_clean = self._batches > 0 and not self._most_alive
        if self._last_was_whole and (found := walk_if_new(loss, self.boundary, _MOST_MARKS * may_mark, is_clean)):
            return found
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
        self._last_was_whole = not is_cut and min(found.positions, default=0) >= self.boundary
        return found

    def skip_created(self) -> None:
        """Leave the nodes made since the last batch, by validation for one, out of the next count."""
        self._created_from = torch_private.next_sequence_number()

    def reading_for(self, alive: float) -> Reading:
        return self._references, self._unmarked + int(alive)

    def skip_to(self, boundary: int) -> None:
        """Batches that were not walked have finished."""
        self.boundary = self._created_from = boundary

    def finish_batch(self) -> dict[str, float]:
        self._batches += 1
        self.boundary = torch_private.next_sequence_number()
        alive = self.marks_alive()
        sample: dict[str, float] = {"nodes_created": self.boundary - self._created_from, "stale_nodes": alive}
        self._created_from = self.boundary
        self.wants_loss = self._batches < EARLY_BATCHES or self._most_alive < alive < _MOST_MARKS
        was_clean = not self._most_alive
        if alive > self._most_alive:
            self._most_alive = alive
        count, self._count = self._count, None
        if count is not None:
            self._last_leaves = max(len(count.leaves), count.unwalked_leaves)
            nodes = count.nodes()
            sample["graph_nodes"] = nodes + self._last_leaves
            # The batch's own graph may still be in the outputs that its hooks are given.
            sample["stale_nodes"] = max(0, alive - _alive(count.marks))
            self._behind, self._last_marks = nodes - count.marked, count.marks
            if self._last_was_whole or (was_clean and count.is_sampled):
                # A sample of marks cannot count what is left of a graph, so a chain on top of it is walked in full.
                self._behind, self._last_marks = 0, [] if count.is_sampled else count.marks
            self._walked_to = self.boundary
        return sample
