"""Tensors that no path of the census reaches, sorted by what might hold them, and followed from scan to scan."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor
from torch.nn import Parameter

from gradleak import torch_private
from gradleak.detect.streak import Interval, Streak
from gradleak.diagnose.census import Census
from gradleak.diagnose.referrers import Climb, climb
from gradleak.diagnose.tally import Tally, storages_of
from gradleak.measure.tensors import all_tensors

_MOST_SORTED = 5_000
_SAMPLE = 128
# Batches in flight come and go by a few tensors.
_LEAST_GAIN = 2


@dataclass
class Pile:
    """The orphans of one sort."""

    sort: str
    tally: Tally = field(default_factory=Tally)
    sample: list[weakref.ref[Tensor]] = field(default_factory=list)
    gpu: str | None = None
    streak: Streak | None = None
    per_tensor: Tally = field(default_factory=Tally)

    def tensors(self) -> list[Tensor]:
        return [tensor for ref in self.sample if (tensor := ref()) is not None]

    @cached_property
    def holders(self) -> Climb:
        """What holds a typical one. Several proofs ask, and the answer takes a search of the whole heap."""
        return climb(self.sample[len(self.sample) // 2])

    def per_step(self) -> Tally:
        rate = Tally()
        rate.add(self.per_tensor, self.streak.rate if self.streak else 0)
        return rate


class Orphans:
    def __init__(self, patience: int) -> None:
        self.scans = 0
        self._patience = patience
        self._piles: dict[str, Pile] | None = None
        self.scanned_at = self._validations = 0
        self._at_first: frozenset[int] = frozenset()

    def growing(self) -> list[Pile]:
        return [pile for pile in (self._piles or {}).values() if pile.streak and pile.streak.is_active]

    def scan(self, census: Census, step: int, validations: int, growth_began: int) -> None:
        self.scans += 1
        seen = census.scales.seen
        orphans = [tensor for tensor in all_tensors() if id(tensor) not in seen]
        piles = _sorted(orphans, census, self._at_first)
        if self._piles is None:
            self._at_first = frozenset(map(id, orphans[-_MOST_SORTED:]))
        interval = Interval(self.scanned_at, step, validations - self._validations)
        for sort, pile in piles.items() if self._piles is not None else ():
            before = (self._piles or {}).get(sort) or Pile(sort)
            gain = pile.tally.tensors - before.tally.tensors
            pile.streak, pile.per_tensor = before.streak, before.per_tensor
            if pile.streak and gain < -0.25 * pile.streak.gained - _LEAST_GAIN:
                pile.streak = None
            elif pile.streak:
                pile.streak.observe(interval, gain)
            elif gain >= _LEAST_GAIN:
                pile.streak = Streak(interval, gain, self._patience)
                # The first scan came only after the measures had been rising for a while.
                earlier = before.tally.tensors / pile.streak.rate
                pile.streak.since = min(pile.streak.since, max(growth_began, math.ceil(interval.start - earlier)))
            if gain >= _LEAST_GAIN:
                pile.per_tensor = Tally()
                pile.per_tensor.add(pile.tally, 1 / gain)
                pile.per_tensor.add(before.tally, -1 / gain)
        self._piles, self.scanned_at, self._validations = piles, step, validations


def _sorted(orphans: list[Tensor], census: Census, old: frozenset[int]) -> dict[str, Pile]:
    stride = math.ceil(len(orphans) / _MOST_SORTED) or 1
    by_sort: dict[str, list[Tensor]] = defaultdict(list)
    for tensor in orphans[::stride]:
        if not issubclass(type(tensor), Parameter):
            by_sort[_sort_of(tensor)].append(tensor)
    counted = set(census.scales.storages)
    return {sort: _pile(sort, tensors, stride, counted, old) for sort, tensors in by_sort.items()}


def _sort_of(tensor: Tensor) -> str:
    """Touches no node: thousands of these may lie on one chain."""
    if not torch_private.requires_grad(tensor):
        return "plain"
    if torch_private.hooks_of(tensor):
        return "hooked"
    if torch_private.has_graph(tensor):
        return "graph" if torch_private.base_of(tensor) is None else "view"
    grad = torch_private.grad_of(tensor)
    return "leaf with a graph in grad" if grad is not None and torch_private.has_graph(grad) else "leaf"


def _pile(sort: str, tensors: list[Tensor], stride: int, counted: set[int], old: frozenset[int]) -> Pile:
    # What the first scan saw may be left from an earlier run, and says nothing about this one.
    new = [tensor for tensor in tensors if id(tensor) not in old] or tensors
    pile = Pile(sort, Tally(tensors=len(tensors) * stride), list(map(weakref.ref, new[:_SAMPLE])))
    for tensor in tensors:
        for identity, size, device in storages_of(tensor):
            if identity not in counted:
                counted.add(identity)
                if device == "cpu":
                    pile.tally.cpu_bytes += size * stride
                else:
                    pile.tally.gpu_bytes += size * stride
                    pile.gpu = device
    return pile
