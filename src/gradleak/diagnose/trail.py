"""One holder, followed from census to census. It keeps numbers and weak references only."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.nn import Parameter

from gradleak import torch_private
from gradleak.detect.course import Course
from gradleak.detect.streak import Interval, Streak
from gradleak.diagnose import objects
from gradleak.diagnose.objects import Shapes
from gradleak.diagnose.tally import Tally
from gradleak.measure.walk import Mark, mark_head

_LEAST_GAIN = 64
_SHARE_THAT_RELEASES = 0.25
# So many tensors may be only the newest of the holder's.
_A_SAMPLE = 128


class Trail:
    """Sizes alone can mislead: a list that is emptied every epoch may be longer at each of several censuses.

    So each census leaves witnesses, a tensor or a node that the holder had then. If they are dead, it has let go.
    """

    def __init__(self, patience: int) -> None:
        self.streak: Streak | None = None
        self.holds_graph = False
        self.is_chain = False
        """One tensor whose history grows, and not a growing number of tensors."""
        self.is_bystander = False
        """It seemed to be a chain, but has one step's graph at a time. Someone else keeps the earlier ones."""
        self.is_proven_chain = False
        self.has_witnesses = False
        self.kept_its_items = False
        self.longest_released = -1
        self.refill_rate: Tally | None = None
        """How fast it grew before it last let go."""
        self._patience = patience
        self._course: Course | None = None
        self._items = 0
        self._identities: tuple[int, ...] = ()
        self._first, self._later = Tally(), Tally()
        self._witnesses: list[weakref.ref[Tensor]] = []
        self._head: tuple[int, weakref.ref[Mark]] | None = None
        self._head_tensor: weakref.ref[Tensor] | None = None

    @property
    def is_growing(self) -> bool:
        return bool(self.streak and self.streak.is_active and not (self._course and self._course.has_faded))

    def observe(self, interval: Interval, change: Tally, tensors: Sequence[Tensor], may_touch: bool) -> None:
        more_graphs = change.graphs > 0.5
        chain_grew, chain_died = (False, False) if more_graphs and self.streak else self._follow(tensors, may_touch)
        graph_grew = more_graphs or chain_grew
        if self.streak and (self._let_go(change) or (self.holds_graph and chain_died and not more_graphs)):
            self.release()
        elif self.streak and (self.holds_graph or not graph_grew):
            self.streak.observe(interval, max(1, interval.steps) * graph_grew if self.holds_graph else change.bytes)
            self._later.add(change)
            if self._course:
                self._course.add(interval.end, self.streak.gained)
                # What looked like levelling off was a change to a slower leak.
                if not self.streak.is_active and self._course.is_steady_since(self.streak.last_rise):
                    self._begin(interval, change, holds_graph=False)
        elif graph_grew or change.bytes >= _LEAST_GAIN:
            self._begin(interval, change, graph_grew)
        if graph_grew:
            self.is_chain = not more_graphs
        if change.bytes > 0:
            self.has_witnesses = change.tensors > 0.5
            ends = (tensors[0], tensors[len(tensors) // 2]) if self.has_witnesses and tensors else ()
            # torch.utils.swap_tensors, which Module.to() may use, refuses a parameter that has a weak reference.
            self._witnesses = [weakref.ref(one) for one in ends if not issubclass(type(one), Parameter)]

    def compare_items(self, holder: object, shapes: Shapes) -> None:
        """Most Python objects take no weak reference, so their witness is an identity at a position."""
        shape = shapes.of(holder)
        count = objects.length(holder, shape) if shape.container and self.streak else 0
        if count != self._items:
            again = objects.identities_at(holder, shape, (0, self._items - 1)) if 0 < self._items < count else None
            self.kept_its_items = again == self._identities
            self._identities = objects.identities_at(holder, shape, (0, count - 1)) if count else ()
            self._items = count

    def release(self) -> None:
        if self.streak:
            self.longest_released = max(self.longest_released, self.streak.span)
        self.streak, self._witnesses, self.is_proven_chain = None, [], False

    def dismiss(self) -> None:
        self.release()
        self.is_bystander = True

    def per_step(self) -> Tally:
        assert self.streak is not None
        rate = Tally()
        rate.add(self._later, 1 / self.streak.measured_steps)
        if not self.streak.is_past_first:
            rate.add(self._first, 1 / self.streak.measured_steps)
        return rate

    def _begin(self, interval: Interval, change: Tally, holds_graph: bool) -> None:
        self.streak = Streak(interval, max(1, interval.steps) if holds_graph else change.bytes, self._patience)
        self._course = None if holds_graph else Course(interval.end, change.bytes)
        self.holds_graph, self._first, self._later = holds_graph, change, Tally()

    def _let_go(self, change: Tally) -> bool:
        if change.bytes < -_SHARE_THAT_RELEASES * (self._first.bytes + self._later.bytes) - _LEAST_GAIN:
            return True
        if self.holds_graph and change.graphs < -0.5:
            return True
        is_one_tensor = self._first.tensors + self._later.tensors + change.tensors < 1.5
        return bool(self._witnesses) and not is_one_tensor and all(ref() is None for ref in self._witnesses)

    def _follow(self, tensors: Sequence[Tensor], may_touch: bool) -> tuple[bool, bool]:
        """Whether the newest node has changed while the last one lives on, and whether the last one has died."""
        head = next(filter(torch_private.has_graph, tensors), None) if may_touch else None
        last = self._head_tensor and self._head_tensor()
        if last is not None and last is not head and (len(tensors) >= _A_SAMPLE or id(last) in map(id, tensors)):
            return False, False  # In a sliding window, the last head says nothing until it has left.
        earlier, self._head, self._head_tensor = self._head, None, None
        if head is not None:
            self._head, self._head_tensor = mark_head(head), weakref.ref(head)
        if earlier is None:
            return False, False
        died = earlier[1]() is None
        return not died and self._head is not None and self._head[0] > earlier[0], died
