"""The one way in which gradleak touches autograd nodes, so that the depth cap holds for all walks together.

A node that Python has seen keeps its wrapper, and freeing a long chain of wrapped nodes overflows the C stack.
So every walk marks what it touched, and a mark counts against the cap for as long as its nodes live.
"""

from __future__ import annotations

import heapq
import math
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from gradleak import torch_private
from gradleak.autograd.stack import stack_share
from gradleak.autograd.threads import backward_threads
from gradleak.torch_private import Node

# For a stack of 8 MiB. A thread with a smaller one gets its share of each cap.
DEPTH_CAP = 10_000
# Counting stops first, and then measuring, so that the holder of a long chain can still be named.
COUNTING_CAP = 9_500
SIZING_CAP = 9_800
# A graph this shallow is still counted when some other chain has used up the cap.
_SHALLOW = 200
_KEY = "gradleak"
_TAG = "gradleak.head"
_BRACED_NODES = 256
_MOST_DETECTORS = 64

_Queue = list[tuple[int, int, Node]]
"""A heap of nodes, each after its negated position and its identity."""


class Mark:
    """Sits in the metadata of one walk's nodes. It dies with the last of them, and keeps none alive."""

    __slots__ = ("__weakref__", "charge")

    def __init__(self, charge: object) -> None:
        self.charge = charge


class _Deepest:
    depth = 0


class _DepthBudget:
    """How deep a chain of touched nodes can be. One for the process, as a chain outlives the run that walked it."""

    def __init__(self) -> None:
        self._unit = object()
        self._whole: weakref.ref[_Deepest] | None = None

    def left_under(self, cap: int) -> int:
        whole = self._whole and self._whole()
        spent = sys.getrefcount(self._unit) - 2 + (whole.depth if whole else 0)
        return int(cap * stack_share()) - spent

    def mark_for_piece(self, depth: int) -> Mark:
        """Pieces may lie on one chain, so they add up. The references to the unit go when the mark does."""
        return Mark((self._unit,) * depth)

    def mark_for_whole(self, depth: int) -> Mark:
        """No path leaves a graph that was walked to its leaves, so of those only the deepest counts."""
        whole = (self._whole and self._whole()) or _Deepest()
        whole.depth, self._whole = max(whole.depth, depth), weakref.ref(whole)
        return Mark(whole)


_depth_budget = _DepthBudget()


@dataclass
class Walk:
    """What a walk reached, newest first. It holds nodes, so it must not outlive the call that asked for it."""

    nodes: list[Node] = field(default_factory=list)
    numbers: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    """Their ages on the training thread's count. They are the numbers, unless backward has made nodes on a GPU."""
    kinds: set[type] = field(default_factory=set)
    leaves: list[tuple[int, Node]] = field(default_factory=list)
    """Each AccumulateGrad, after the position of the newest node that uses it."""
    fresh: list[dict[str, object]] = field(default_factory=list)
    """The metadata of the nodes that no earlier walk had marked."""
    mark: Mark | None = None
    capped: bool = False
    stopped: bool = False
    """Whether older nodes were left out on request."""
    chained: bool = False
    is_sampled: bool = False
    """Whether only some of the nodes got a mark."""


def walk(
    heads: Iterable[Tensor | Node],
    *,
    cap: int,
    oldest: int = 0,
    most: int = sys.maxsize,
    born_after: int = 0,
    shallow_is_safe: bool = False,
    mark_whole: bool = True,
    heads_are_alike: bool = False,
) -> Walk:
    """Visit what `heads` keep alive, down to position `oldest` and up to `most` nodes.

    Args:
        born_after: Nodes older than this show that the graph continues an earlier one.
        shallow_is_safe: The caller's last graph was whole, so a spent cap is some other chain's.
        mark_whole: False saves the memory of marks on a graph that is part of no chain.
        heads_are_alike: One line has made them, step after step. Otherwise each counts as new as it could be.
    """
    result = Walk()
    limit = _depth_budget.left_under(cap)
    if shallow_is_safe:
        limit = max(limit, min(_SHALLOW, _depth_budget.left_under(DEPTH_CAP)))
    if limit <= 0:
        result.capped = result.chained = True
        return result
    queue = _queue_of(heads, limit, heads_are_alike, result)
    if threads := backward_threads():
        most = int(most * threads.nodes_per_main_node())
    deepest = 0 if result.capped else _visit(queue, limit, oldest, most, result)
    result.numbers = result.positions if threads is None else list(map(torch_private.sequence_number, result.nodes))
    result.kinds = set(map(type, result.nodes))
    result.stopped = bool(queue) and not result.capped

    left = [node for _, _, node in sorted(queue, reverse=True) if _KEY not in node.metadata]
    if len(left) > _SHALLOW and result.capped:
        _brace(result.nodes[-_BRACED_NODES:], left)
    has_older_part = bool(result.positions) and result.positions[-1] < born_after
    result.chained = bool(queue) or len(result.fresh) < len(result.nodes) or has_older_part
    if (result.fresh or left) and (result.chained or mark_whole):
        new_mark = _depth_budget.mark_for_piece if result.chained else _depth_budget.mark_for_whole
        result.mark = new_mark(deepest + len(left))
        for metadata in (*result.fresh, *(node.metadata for node in left)):
            metadata[_KEY] = result.mark
    return result


def _queue_of(heads: Iterable[Tensor | Node], limit: int, heads_are_alike: bool, result: Walk) -> _Queue:
    nodes: dict[int, Node] = {}
    for head in heads:
        if len(nodes) >= limit:
            # For all that is known, the heads lie on one chain.
            result.capped = True
            break
        node = torch_private.node_of(head) if issubclass(type(head), Tensor) else head
        if node is not None:
            nodes[id(node)] = node
    positions = list(map(torch_private.sequence_number, nodes.values()))
    if threads := backward_threads():
        threads.catch_up()
        positions = threads.positions_of_alike(positions) if heads_are_alike else list(map(threads.latest, positions))
    return sorted((-position, identity, node) for position, (identity, node) in zip(positions, nodes.items()))


def _visit(queue: _Queue, limit: int, oldest: int, most: int, result: Walk) -> int:
    """Returns the depth of the longest path through nodes that had no mark.

    Newest first is a topological order, so each depth is that of the longest path when its node is reached.
    """
    leaf_type, number_of = torch_private.leaf_node_type(), torch_private.sequence_number
    threads = backward_threads()
    above = {identity: 0 for _, identity, _ in queue}
    deepest = 0
    while queue and len(result.nodes) < most and -queue[0][0] >= oldest:
        depth = above[queue[0][1]]
        if depth + 1 >= limit:
            result.capped = True
            break
        negative, _, node = heapq.heappop(queue)
        result.nodes.append(node)
        result.positions.append(-negative)
        if _KEY not in (metadata := node.metadata):
            result.fresh.append(metadata)
            depth += 1
            deepest = max(deepest, depth)
        for child, _ in node.next_functions:
            if child is None:
                continue
            identity = id(child)
            if identity in above:
                above[identity] = max(depth, above[identity])
                continue
            above[identity] = depth
            if type(child) is leaf_type:
                result.leaves.append((-negative, child))
            else:
                position = number_of(child) if threads is None else threads.latest(number_of(child), -negative)
                heapq.heappush(queue, (-position, identity, child))
    return deepest


def walk_if_new(loss: Tensor, born_after: int, most_marked: int, ends_suffice: bool = False) -> Walk | None:
    """Half the cost of `walk`, for a whole graph that this thread has made since `born_after`. Or else None.

    A wide graph gets about `most_marked` marks, evenly spread. It does not fit in the processor's caches, so each
    node is done with at its visit, and the result has no `nodes`.

    Args:
        ends_suffice: Mark the nodes that have only leaves below them. Every other node keeps one of those alive,
            so they show whether any part of the graph survives, though not how much.
    """
    limit = _depth_budget.left_under(COUNTING_CAP)
    head = loss.grad_fn if limit > 0 else None
    if head is None or not born_after <= torch_private.sequence_number(head) < torch_private.next_sequence_number():
        return None
    result = _visit_new(head, born_after, limit, most_marked, ends_suffice)
    if result is not None:
        for metadata in result.fresh:
            metadata[_KEY] = result.mark
    return result


def _visit_new(head: Node, born_after: int, limit: int, most_marked: int, ends_suffice: bool) -> Walk | None:
    leaf_type, number_of = torch_private.leaf_node_type(), torch_private.sequence_number
    newest = number_of(head)
    # Each node has the slot of its age, which is a topological order that needs no queue.
    count = newest - born_after + 1
    slots: list[Node] = [None] * count
    slots[0] = head
    depths = [1] * count
    leaves: dict[Node, None] = {}
    result = Walk()
    numbers, kinds, fresh = result.numbers, result.kinds, result.fresh
    marks_ends = ends_suffice and count <= most_marked
    stride, mark_due = (math.ceil(count / most_marked), 0) if most_marked and not marks_ends else (count, count)
    # An unmarked node counts against the cap again when a second loss leads to it, so a deep one is always marked.
    shallow = limit // 4 if most_marked else limit
    for age, node in enumerate(slots):
        if node is None:
            continue
        if (depth := depths[age]) >= limit:
            return None
        slots[age] = None
        numbers.append(newest - age)
        kinds.add(type(node))
        is_wanted_end = marks_ends
        for child, _ in node.next_functions:
            if type(child) is leaf_type:
                leaves[child] = None
            elif child is not None:
                older = newest - number_of(child)
                # Other threads number their own nodes, and a view's node can be rebuilt after that of its user.
                if not age < older < count or (slots[older] or child) is not child:
                    return None
                slots[older], is_wanted_end = child, False
                if depths[older] <= depth:
                    depths[older] = depth + 1
        if is_wanted_end or age >= mark_due or depth > shallow:
            mark_due = age + stride
            fresh.append(node.metadata)
    result.positions = numbers
    result.leaves = [(newest, leaf) for leaf in leaves]
    result.is_sampled = len(fresh) < len(numbers)
    result.mark = _depth_budget.mark_for_whole(max(depths)) if fresh else None
    return result


def grad_fn_of(tensor: Tensor) -> Iterator[Node]:
    """Exactly where a backward from `tensor` would start. Lazy, as even reading it counts against the cap."""
    yield tensor.grad_fn


def _brace(last_visited: list[Node], oldest_first: list[Node]) -> None:
    """Make a chain safe to free after one node, such as a stack of all its states, has exposed the whole of it.

    The nodes above own the list. A list lets go of its last item first, so each node dies while the next is held.
    """
    for node in last_visited:
        node.metadata["gradleak.below"] = oldest_first


class Tag(NamedTuple):
    """What is remembered of one node. It keeps nothing alive."""

    number: int
    mark: weakref.ref[Mark]

    @property
    def is_alive(self) -> bool:
        return self.mark() is not None

    def is_on(self, node: Node) -> bool:
        return self.is_alive and node.metadata.get(_TAG) is self.mark()


def tag_head(tensor: Tensor) -> Tag | None:
    """Tags the newest node that `tensor` keeps alive. None at the depth cap."""
    if _depth_budget.left_under(DEPTH_CAP) <= 0 or (node := torch_private.node_of(tensor)) is None:
        return None
    if _TAG not in node.metadata:
        node.metadata[_TAG] = _depth_budget.mark_for_piece(1)
    return Tag(torch_private.sequence_number(node), weakref.ref(node.metadata[_TAG]))


class BackwardDetector:
    """Tells whether a backward has passed through any of the nodes that it was put on. It changes no gradient."""

    def __init__(self) -> None:
        self.has_fired = False
        self.final_firings = 0
        """Those without `create_graph`. A backward with it is a part of some later loss's forward pass."""
        self._handles: list[RemovableHandle] = []

    @property
    def is_waiting(self) -> bool:
        """Whether any of those nodes is still alive."""
        return any(handle.hooks_dict_ref() is not None for handle in self._handles)

    def put_on(self, tensor: Tensor) -> None:
        if tag_head(tensor) is not None and (node := torch_private.node_of(tensor)) is not None:
            self._handles.append(node.register_prehook(self._fire))
        if len(self._handles) > _MOST_DETECTORS:
            self._handles.pop(0).remove()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _fire(self, gradients: object) -> None:
        self.has_fired = True
        self.final_firings += not torch.is_grad_enabled()
