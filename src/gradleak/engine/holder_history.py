"""One path, followed from snapshot to snapshot. It keeps numbers and weak references only."""

from __future__ import annotations

import weakref
from collections.abc import Container, Sequence

from torch import Tensor
from torch.nn import Parameter

from gradleak import torch_private
from gradleak.autograd.timeline import Timeline
from gradleak.autograd.walk import COUNTING_CAP, Tag, tag_head, walk
from gradleak.detect.rise import Ending, Interval, Levels, Rise
from gradleak.heap import objects
from gradleak.heap.objects import Category, Shapes
from gradleak.heap.sizes import Size

_LEAST_GAIN = 64
_SHARE_THAT_RELEASES = 0.25
# So many tensors may be only the newest of the holder's.
_A_SAMPLE = 128
_MOST_NODES = 8_000


class Chain:
    """Whether one tensor's history keeps growing, as a running total's does: its earlier nodes live on."""

    def __init__(self) -> None:
        self._head: Tag | None = None
        self._start: Tag | None = None
        self._tensor: weakref.ref[Tensor] | None = None
        self._proven_steps = 0

    def follow(self, tensors: Sequence[Tensor], may_touch: bool, seen: Container[int]) -> tuple[bool, bool]:
        """Whether the newest node has changed while the earlier ones live on, and whether one of those has died."""
        head = next(filter(torch_private.has_graph, tensors), None) if may_touch else None
        last = self._tensor() if self._tensor else None
        if last is not None and last is not head and (len(tensors) >= _A_SAMPLE or id(last) in seen):
            return False, False  # In a sliding window, the last head says nothing until it has left.
        earlier = self._head
        self._head = None if head is None else tag_head(head)
        self._tensor = None if head is None else weakref.ref(head)
        if head is not None and self._head is None and earlier is not None and earlier.is_alive:
            # At the depth cap no more nodes can be tagged, so the last tag stands for them.
            self._head = earlier
            return head is not last, False
        if earlier is None:
            return False, False
        self._start = self._start or earlier
        if not (earlier.is_alive and self._start.is_alive):
            self.forget_start()
            return False, True
        return self._head is not None and self._head.mark() is not earlier.mark(), False

    def forget_start(self) -> None:
        self._start = None
        self._proven_steps = 0

    def reaches_its_start(self, steps: int, timeline: Timeline) -> bool:
        """Whether the newest node leads that far back, as far as can be seen. It looks as `steps` doubles."""
        head = self._tensor() if self._tensor else None
        if head is None or self._start is None or steps < 2 * self._proven_steps:
            return True
        self._proven_steps = steps
        oldest = self._start.number + 1 if timeline.is_known else 0
        # The lower cap leaves room to measure the chain later.
        found = walk([head], cap=COUNTING_CAP, oldest=oldest, most=_MOST_NODES)
        return found.stopped or found.capped or any(map(self._start.is_on, found.nodes))


class HolderHistory:
    """Sizes alone can mislead: a list that is emptied every epoch may be longer at each of several snapshots.

    So each snapshot leaves weak references to tensors that the holder had then. If they are dead, it has let go.
    """

    def __init__(self, patience: int) -> None:
        self.rise: Rise | None = None
        self.has_graph = False
        self.is_chain = False
        self.gains_items = True
        """False if its last gain came with no new item, and none is still to be expected."""
        self.longest_released = -1
        self.refill_rate: Size | None = None
        """How fast it grew before it last let go."""
        self.has_same_items = False
        """Whether the items that it had before its last gain are still where they were."""
        self._patience = patience
        self._levels: Levels | None = None
        self._items = 0
        self._lengthened_at: int | None = None
        self._next_item_due = -1.0
        self._identities: tuple[int, ...] = ()
        self._first = Size()
        self._later = Size()
        self._samples: list[weakref.ref[Tensor]] = []
        self._newest_item: weakref.ref[object] | None = None
        self._gains_tensors = False
        self._owner: weakref.ref[object] | None = None
        self._chain = Chain()
        self._was_false_chain = False

    @property
    def is_growing(self) -> bool:
        return self.rise is not None and self.rise.is_active and not (self._levels and self._levels.has_faded)

    @property
    def has_kept_its_items(self) -> bool:
        return self._gains_tensors or self.has_same_items

    def observe(
        self, interval: Interval, change: Size, tensors: Sequence[Tensor], may_touch: bool, seen: Container[int]
    ) -> None:
        """`seen` has the identity of every object that the snapshot reached."""
        has_more_graphs = change.graphs > 0.5
        chain_grew = chain_died = False
        if not (has_more_graphs and self.rise):
            chain_grew, chain_died = self._chain.follow(tensors, may_touch, seen)
        graph_grew = has_more_graphs or chain_grew

        if self.rise and (self._has_let_go(change) or (self.has_graph and chain_died and not has_more_graphs)):
            # A full window lets go too, but only of as much as it takes in.
            if self._has_lost_graphs(change) or self._has_shrunk(change) or (chain_died and self.is_chain):
                self.rise.ending = Ending.FREED
            self.release()
        elif self.rise and (self.has_graph or not graph_grew):
            self._go_on(self.rise, interval, change, graph_grew)
        elif graph_grew or change.bytes >= _LEAST_GAIN:
            self._begin(interval, change, graph_grew)

        if graph_grew:
            self.is_chain = not has_more_graphs
        if change.bytes > 0:
            self._take_samples(tensors, change)

    def compare_items(self, step: int, holder: object, shapes: Shapes) -> None:
        """Most Python objects take no weak reference, so they are known again by their identity at a position."""
        shape = shapes.of(holder)
        count = objects.length(holder, shape) if shape.container and self.rise else 0
        if self.rise and self.rise.last_gain:
            # Two looks may fall between one item and the next, while the newest is still being filled.
            self.gains_items = count != self._items or step <= self._next_item_due or not shape.container
        if count != self._items:
            newest = objects.newest_item(holder, shape) if count else None
            has_parts = shapes.of(newest).category in (Category.FUNCTION, Category.METHOD, Category.OBJECT)
            self._newest_item = weakref.ref(newest) if has_parts and objects.takes_weak_references(newest) else None
            is_longer = 0 < self._items < count
            if is_longer and self._lengthened_at is not None:
                self._next_item_due = step + 2 * (step - self._lengthened_at) / (count - self._items)
            self._lengthened_at = step if is_longer else None
            ends = objects.identities_at(holder, shape, (0, self._items - 1)) if is_longer else None
            self.has_same_items = ends == self._identities
            self._identities = objects.identities_at(holder, shape, (0, count - 1)) if count else ()
            self._items = count

    def compare_owner(self, owner: object, change: Size) -> None:
        """A sweep may build ever wider models and optimizers under one name, and none of them grows."""
        has_larger_tensors = change.cpu_bytes + change.gpu_bytes > 0 and abs(change.tensors) < 0.5
        if has_larger_tensors and self._owner is not None and self._owner() is not owner:
            self.release()
        self._owner = weakref.ref(owner)

    def release(self) -> None:
        if self.rise:
            self.longest_released = max(self.longest_released, self.rise.span)
        self.rise = None
        self._samples = []
        self._chain.forget_start()

    def dismiss_chain(self) -> None:
        """It has only the last graph, and someone else keeps the earlier ones."""
        self.release()
        self._was_false_chain = True

    def is_false_chain(self, timeline: Timeline) -> bool:
        """Settled early, as a holder of graphs is taken to explain all growth, and would hide the true one."""
        if not (self.rise and self.has_graph and self.is_chain):
            return False
        if self.rise.gains < 2:
            return self._was_false_chain
        if not self._chain.reaches_its_start(self.rise.span, timeline):
            self.dismiss_chain()
        return self.rise is None

    def per_step(self) -> Size:
        if self.rise is None:
            return Size()
        rate = self._later.times(1 / self.rise.measured_steps)
        if not self.rise.is_past_first:
            rate.add(self._first, 1 / self.rise.measured_steps)
        return rate

    def _begin(self, interval: Interval, change: Size, has_graph: bool) -> None:
        # The bytes of graphs take a walk to find, so their rise is counted in steps.
        self.rise = Rise(interval, max(1, interval.steps) if has_graph else change.bytes, self._patience)
        self._levels = None if has_graph else Levels(interval.end, change.bytes)
        self.has_graph = has_graph
        self._first = change
        self._later = Size()

    def _go_on(self, rise: Rise, interval: Interval, change: Size, graph_grew: bool) -> None:
        self._later.add(change)
        if self._levels is None:
            rise.observe(interval, max(1, interval.steps) if graph_grew else 0)
            return
        rise.observe(interval, change.bytes)
        self._levels.add(interval.end, rise.gained)
        # What looked like levelling off was a change to a slower leak.
        if not rise.is_active and self._levels.is_steady_since(rise.last_gain_at):
            self._begin(interval, change, has_graph=False)

    def _take_samples(self, tensors: Sequence[Tensor], change: Size) -> None:
        self._gains_tensors = change.tensors > 0.5
        # torch.utils.swap_tensors, which Module.to() may use, refuses a parameter that has a weak reference.
        plain = [tensor for tensor in tensors if not issubclass(type(tensor), Parameter)] if self._gains_tensors else []
        self._samples = [weakref.ref(plain[0]), weakref.ref(plain[len(plain) // 2])] if plain else []

    def _has_lost_graphs(self, change: Size) -> bool:
        """A long container's count is an estimate, which wavers as a heap or a pool moves its items about."""
        has_kept_samples = any(sample() is not None for sample in self._samples)
        gained = self._first.graphs + self._later.graphs
        return change.graphs < -max(0.5, _SHARE_THAT_RELEASES * gained if has_kept_samples else 0)

    def _has_shrunk(self, change: Size) -> bool:
        return change.bytes < -_SHARE_THAT_RELEASES * (self._first.bytes + self._later.bytes) - _LEAST_GAIN

    def _has_let_go(self, change: Size) -> bool:
        if self._has_shrunk(change) or (self.has_graph and change.graphs < -0.5):
            return True
        if change.tensors < -0.5 * (self._first.tensors + self._later.tensors) - 1:
            return True  # Its tensors were joined into one.
        if self._newest_item and self._newest_item() is not None:
            return False  # An item may stay while its tensors are replaced, as a hook's are on each call.
        is_one_tensor = self._first.tensors + self._later.tensors + change.tensors < 1.5
        return bool(self._samples) and not is_one_tensor and all(sample() is None for sample in self._samples)
