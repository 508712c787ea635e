"""What each holder gained or lost between two snapshots."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gradleak.heap.sizes import Size
from gradleak.heap.snapshot import Snapshot


class Record(NamedTuple):
    """What is kept of a place until the next snapshot: numbers only."""

    size: Size
    parent: str | None
    is_item: bool
    """Also true of numbered attributes, which `setattr` can add without end."""
    items: int
    oldest: Mapping[int, Size] | None


Records = Mapping[str, Record]


@dataclass
class Diff:
    """By the holder's path. It holds tensors, so it must not outlive its snapshot."""

    change: dict[str, Size]
    """A holder that has not changed has no entry."""
    tensors: dict[str, list[Tensor]]
    """What each holds now, newest first."""
    added_to: dict[str, str]
    """For each path that came as a part of some container's gain, that container. The next diff needs it."""
    merged: set[str]
    """The paths that are gone because their container has grown too long for its items to have any."""
    inside_items: dict[str, Size]
    """What the earlier items of a long dict may have gained. It is a rough guess, and is not a part of `change`."""

    def total(self) -> Size:
        total = Size()
        for change in self.change.values():
            total.add(change)
        return total


def records_of(snapshot: Snapshot) -> Records:
    records = {}
    for path, place in snapshot.places.items():
        parent = place.parent.path if place.parent else None
        records[path] = Record(place.size, parent, place.is_item or path[-1:].isdigit(), place.items, place.oldest)
    return records


def diff(
    before: Records, after: Records, snapshot: Snapshot, late_roots: Container[str], added_to: Mapping[str, str]
) -> Diff:
    """What lies under one of `late_roots`, and is searched for the first time, was there all along."""
    before = _with_baselines(before, after, late_roots)
    holders = _holders(after, before, added_to)
    change: dict[str, Size] = defaultdict(Size)
    tensors: dict[str, list[Tensor]] = defaultdict(list)
    for path, holder in reversed(holders.items()):
        if snapshot.places[path].tensors:
            tensors[holder] += snapshot.places[path].tensors
        if path not in before:
            change[holder].add(after[path].size)
        elif after[path].size != before[path].size:
            change[holder].add(after[path].size)
            change[holder].add(before[path].size, -1)
    gone = {path: holder for path, holder in _holders(before, after, added_to).items() if path not in after}
    for path, holder in gone.items():
        change[holder].add(before[path].size, -1)
    for path in change.keys() & after.keys() & before.keys():
        # Two estimates of a long container differ by more than its new items weigh, so those are counted directly.
        per_item = snapshot.places[path].per_item
        if per_item and (added := after[path].items - before[path].items):
            change[path] = per_item.times(added)
    still_there = {path: holder for path, holder in added_to.items() if path in after}
    new = {path: holder for path, holder in holders.items() if holder != path}
    merged = _merged(gone, before, after)
    return Diff(dict(change), dict(tensors), {**still_there, **new}, merged, _inside_items(before, after))


def _inside_items(before: Records, after: Records) -> dict[str, Size]:
    found = {}
    for path, record in after.items():
        earlier = before[path].oldest if record.oldest and path in before else None
        if not (earlier and record.oldest):
            continue
        keys = earlier.keys() & record.oldest.keys()
        gain = Size()
        for key in keys:
            gain.add(record.oldest[key])
            gain.add(earlier[key], -1)
        if gain.bytes > 0:
            found[path] = gain.times(before[path].items / len(keys))
    return found


def _merged(gone: Mapping[str, str], before: Records, after: Records) -> set[str]:
    """`gone` has the holder of each path that only `before` has."""
    longer = {holder for holder in gone.values() if holder in after and after[holder].items > before[holder].items}
    if not longer:
        return set()
    without_paths = longer - {record.parent for record in after.values()}
    return {path for path, holder in gone.items() if holder in without_paths}


def _with_baselines(before: Records, after: Records, roots: Container[str]) -> Records:
    late: dict[str, Record] = {}
    for path, record in after.items():
        if path not in before and (path in roots or record.parent in late):
            late[path] = record
    return {**before, **late} if late else before


def _holders(records: Records, other: Records, added_to: Mapping[str, str]) -> dict[str, str]:
    """Who answers for each path. An item that only one snapshot has is its container's gain or loss."""
    holders: dict[str, str] = {}
    for path, record in records.items():
        parent = record.parent
        if path in other or parent is None:
            holders[path] = path
        elif parent in added_to and parent in other and other[parent].items == records[parent].items:
            # After `results.append({"model": model})`, the model gets this path only once `model` has moved on.
            holders[path] = added_to[parent]
        elif record.is_item or holders[parent] != parent:
            holders[path] = holders[parent]
        else:
            holders[path] = path
    return holders
