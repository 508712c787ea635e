"""Turns a series of snapshots into the holders that keep growing, one for each cause.

A step, a validation run, a loader worker's batch, a whole fit and a test's call differ only in their roots and in what
an interval counts.
"""

from __future__ import annotations

import re
import string
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from typing import Callable, NamedTuple

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradleak import torch_private
from gradleak.autograd.timeline import Timeline
from gradleak.detect.rise import Ending, Interval
from gradleak.detect.trend import Growth
from gradleak.engine.holder_history import HolderHistory
from gradleak.explain.holder import Holder
from gradleak.explain.owners import holds_logged_values, is_hook_registry, is_key_value_cache, is_metric
from gradleak.heap import objects
from gradleak.heap.diff import Diff, Records, diff, records_of
from gradleak.heap.sizes import Size
from gradleak.heap.snapshot import Place, Snapshot

_MOST_HISTORIES = 2_000
_MOST_HEADS_TOUCHED = 128
_NEGLIGIBLE_SHARE = 0.02
_MANY_ATTRIBUTES = 8
_MANY_GRAPHS = 8
_MOST_TOTALS = 64


class Refilling(NamedTuple):
    """A holder that has just let go. It may be growing again already, as fast as before."""

    rate: Size
    has_graph: bool


class _Guess(NamedTuple):
    """What the earlier items of a long dict gain."""

    per_step: Size
    until: int


class Holders:
    """
    Args:
        kept: The bytes that the whole process has gained between two steps.
    """

    def __init__(
        self,
        patience: int,
        timeline: Timeline,
        ignores: Callable[[str], bool] = lambda _: False,
        kept: Callable[[int, int], float] = lambda *_: 0.0,
    ) -> None:
        self.refilling: list[Refilling] = []
        """As of the last snapshot."""
        self.graphs: dict[str, int] = {}
        """Likewise: for each holder, those of its sampled tensors that have a graph."""
        self.has_unknown_chains = False
        """Whether it was the first, and met graphs. Only a second can tell if they grow."""
        self._patience = patience
        self._timeline = timeline
        self._ignores = ignores
        self._kept = kept
        self._records: Records | None = None
        self._added_to: dict[str, str] = {}
        self._histories: dict[str, HolderHistory] = {}
        self._guesses: dict[str, _Guess] = {}
        self._totals: deque[tuple[int, Size]] = deque(maxlen=_MOST_TOTALS)
        self._last_release = (-1, 0.0)

    def observe(self, snapshot: Snapshot, interval: Interval, library_grew_since: int = 0) -> list[Holder]:
        before, self._records = self._records, records_of(snapshot)
        baseline = self._records if before is None else before
        found = diff(baseline, self._records, snapshot, snapshot.roots.internals, self._added_to)
        self._added_to = found.added_to
        self._extrapolate(snapshot, interval, found)
        self._add_inside_items(snapshot, interval, found)
        self._note_totals(interval.end, found)
        self._follow(snapshot, interval, found)
        self.has_unknown_chains = before is None and bool(snapshot.sizer.graph_tensors)
        for path in {*snapshot.roots.library, *snapshot.roots.unnamed} - (before or {}).keys():
            # It had been growing for as long as it took to find.
            history = self._histories.get(path)
            if history and history.rise and not history.has_graph:
                history.rise.since = min(history.rise.since, library_grew_since)

        causes: dict[str, list[Place]] = defaultdict(list)
        for path, place in snapshot.places.items():
            history = self._histories.get(path)
            if history and history.is_growing and not history.is_false_chain(self._timeline):
                # A metric's states are filled and reset together, with graphs or without.
                causes[f"{_cause_of(place)} {is_metric(_named_place(place)) or history.has_graph}"].append(place)
        return [holder for key, places in causes.items() for holder in self._holders(key, places, snapshot)]

    def dismiss_chain(self, holder: Holder) -> None:
        for place in holder.places:
            self._histories[place.path].dismiss_chain()

    def gained_since(self, step: int) -> Size:
        """What all holders together have gained, those that have since filled up included."""
        total = Size()
        for at, change in self._totals:
            if at > step:
                total.add(change)
        return total

    def have_released(self, growth: Growth) -> bool:
        """Whether a holder has let go of much of the growth since its measure was last read."""
        step, freed = self._last_release
        return growth.until <= step and 4 * freed > growth.total

    def _extrapolate(self, snapshot: Snapshot, interval: Interval, found: Diff) -> None:
        """A tree can outgrow what a snapshot visits. It is taken to keep its pace for as long as the process does."""
        for path, history in self._histories.items():
            place = snapshot.places.get(path)
            if place and place.is_tree and place.is_partial and history.is_growing and not history.has_graph:
                expected = history.per_step().times(interval.steps)
                if 2 * self._kept(interval.start, interval.end) >= expected.bytes:
                    found.change[path] = expected

    def _add_inside_items(self, snapshot: Snapshot, interval: Interval, found: Diff) -> None:
        """A dict's first items may be its busiest, so they answer only for what the process has gained besides."""
        # In a short interval none of those few may gain, so a guess stands for as long again as it took to make.
        self._guesses = {path: guess for path, guess in self._guesses.items() if interval.end <= guess.until}
        steps = max(1, interval.steps)
        for path, gain in found.inside_items.items():
            until = max(interval.end + steps, self._guesses[path].until if path in self._guesses else 0)
            self._guesses[path] = _Guess(gain.times(1 / steps), until)
        for path in self._guesses.keys() & snapshot.places.keys():
            gain = self._guesses[path].per_step.times(steps)
            unexplained = self._kept(interval.start, interval.end) - max(0.0, found.total().bytes)
            if unexplained > 0 and snapshot.places[path].oldest:
                found.change.setdefault(path, Size()).add(gain, min(1.0, unexplained / gain.bytes))

    def _note_totals(self, step: int, found: Diff) -> None:
        self._totals.append((step, found.total()))
        # A size leaves out the graphs behind its tensors, which may be any size.
        if any(change.graphs < -_MANY_GRAPHS for change in found.change.values()):
            self._last_release = step, float("inf")
        elif (freed := -sum(min(0.0, change.bytes) for change in found.change.values())) > 0:
            self._last_release = step, freed

    def _follow(self, snapshot: Snapshot, interval: Interval, found: Diff) -> None:
        with_graphs = [path for path, place in snapshot.places.items() if place.size.graphs and path in found.tensors]
        growing = [path for path, change in found.change.items() if change.bytes > 0]
        for path in (*with_graphs, *growing):
            if path not in self._histories and len(self._histories) < _MOST_HISTORIES:
                self._histories[path] = HolderHistory(self._patience)
        touchable = set(with_graphs[:_MOST_HEADS_TOUCHED])
        self.refilling = []
        self.graphs = {}
        for path, history in list(self._histories.items()):
            if place := snapshot.places.get(path):
                self._follow_place(history, place, snapshot, interval, found, path in touchable)
            else:
                if history.rise:
                    has_got_a_name = snapshot.roots.unnamed.get(path) is not None and not history.has_graph
                    history.rise.ending = Ending.MERGED if path in found.merged or has_got_a_name else Ending.FREED
                history.release()
            if history.rise is None and history.longest_released < 0 and path not in touchable:
                del self._histories[path]
        if len(self._histories) >= _MOST_HISTORIES:
            self._histories = {path: history for path, history in self._histories.items() if history.is_growing}

    def _follow_place(
        self, history: HolderHistory, place: Place, snapshot: Snapshot, interval: Interval, found: Diff, may_touch: bool
    ) -> None:
        change, tensors = found.change.get(place.path, Size()), found.tensors.get(place.path, [])
        owners = (above.obj for above in place.ancestry() if issubclass(type(above.obj), (Module, Optimizer)))
        if (owner := next(owners, None)) is not None:
            history.compare_owner(owner, change)
        was_growing, rate = history.rise is not None, history.per_step()
        history.observe(interval, change, tensors, may_touch, snapshot.sizer.seen)
        history.compare_items(interval.end, place.obj, snapshot.sizer.shapes)
        if history.has_graph:
            self.graphs[place.path] = sum(map(torch_private.has_graph, tensors))
        if history.rise is not None:
            return
        if was_growing and place.items:
            history.refill_rate = rate
        # A full window of graphs lets go all the time, and its container's size wavers, but it is not refilling.
        has_moved = abs(change.graphs) > 0.5 if history.has_graph else change != Size()
        if history.refill_rate and has_moved:
            self.refilling.append(Refilling(history.refill_rate, history.has_graph))

    def _holders(self, key: str, places: list[Place], snapshot: Snapshot) -> list[Holder]:
        """One for the places that are meant to grow, and one for the rest."""
        histories = {place: self._histories[place.path] for place in places}
        # A list of numbers may sit beside the one that leaks, in the same dict.
        least = _NEGLIGIBLE_SHARE * max(history.per_step().bytes for history in histories.values())
        places = [
            place for place in places if histories[place].has_graph or histories[place].per_step().bytes >= least
        ] or places
        is_cause_ignored = self._ignores(_culprit(places, snapshot))
        parts: dict[bool, list[Place]] = defaultdict(list)
        for place in sorted(places, key=lambda place: not histories[place].has_graph):
            is_on_purpose = place.path.startswith(snapshot.roots.kept_on_purpose)
            is_on_purpose &= place.root.path not in snapshot.roots.gathered
            parts[is_cause_ignored or is_on_purpose or self._ignores(place.path)].append(place)
        return [self._holder(key, members, is_ignored, snapshot) for is_ignored, members in parts.items()]

    def _holder(self, key: str, places: list[Place], is_ignored: bool, snapshot: Snapshot) -> Holder:
        histories = [self._histories[place.path] for place in places]
        rate = Size()
        for history in histories:
            rate.add(history.per_step())
        main = max(histories, key=lambda history: (history.has_graph, history.rise.span if history.rise else 0))
        assert main.rise is not None
        return Holder(
            key=f"{key} ignored" if is_ignored else key,
            culprit=_culprit(places, snapshot),
            places=places,
            rate=rate,
            rise=main.rise,
            has_graph=main.has_graph,
            is_chain=main.is_chain,
            gains_items=main.gains_items,
            is_ignored=is_ignored,
            has_kept_its_items=main.has_kept_its_items,
            has_same_items=main.has_same_items,
            longest_released=main.longest_released,
        )


def tensors_of(holder: Holder, snapshot: Snapshot) -> list[Tensor]:
    """Newest first. The items of a short container have places of their own."""
    inside = (place for place in reversed(snapshot.places.values()) if place.tensors and place.is_in(holder.places))
    return [tensor for place in inside for tensor in place.tensors]


def _named_place(place: Place) -> Place:
    """The outermost metric or key-value cache above `place`, or else the nearest variable above it."""
    wholes = [above for above in place.ancestry() if is_metric(above) or is_key_value_cache(above)]
    return wholes[-1] if wholes else next(above for above in place.ancestry() if not above.is_item)


def _cause_of(place: Place) -> str:
    """The same attribute of many instances of one class is one cause."""
    if holds_logged_values(place):
        return "self.log"
    named = _named_place(place)
    if named.parent is None or named.name is None:
        return named.path
    if is_hook_registry(named):
        return f".{named.name}"
    kind = type(named.parent.obj)
    if objects.module_of(kind) != "builtins":
        return f"{objects.name_of(kind)}.{named.name}"
    return re.sub(r"\[\d+\]", "[]", named.path)


def _culprit(places: Sequence[Place], snapshot: Snapshot) -> str:
    first = places[0]
    if first.root.path in snapshot.roots.gathered:
        return first.root.path
    if first.is_tree:
        return [above.path for above in first.ancestry() if type(above.obj) is type(first.obj)][-1]
    named = _named_place(first)
    if is_metric(named) or is_key_value_cache(named) or sum(_named_place(place) is named for place in places) > 1:
        return named.path
    # A linked list has no end to its path.
    path = re.sub(r"(\.\w+(\[\d+\])?(\.cell_contents)?)\1{2,}.*", "", first.path)
    return path + _numbered_attributes(first, snapshot)


def _numbered_attributes(place: Place, snapshot: Snapshot) -> str:
    """`.out_*`, where `setattr` adds `out_1`, `out_2` and many more."""
    names = objects.attributes(place.obj, snapshot.sizer.shapes.of(place.obj))
    stems = Counter(name.rstrip(string.digits) for name in list(names) if type(name) is str and name[-1:].isdigit())
    return next((f".{stem}*" for stem, count in stems.most_common(1) if stem and count >= _MANY_ATTRIBUTES), "")
