"""Searches backwards from what grows out of a snapshot's reach, to a root, a cycle or C++."""

from __future__ import annotations

import time
from typing import Any

from gradleak.autograd.timeline import Timeline
from gradleak.detect.rise import Ending
from gradleak.engine.look import MOST_OF_IT, Look
from gradleak.engine.tensor_groups import TensorGroup, start_of_search
from gradleak.explain.cpp_holders import Evidence, cycle_through_cpp, torch_as_holder
from gradleak.explain.held_by_c import held_by_c
from gradleak.explain.leak import Cause, Leak
from gradleak.explain.python_cycles import python_cycle_leak
from gradleak.heap.frames import running_functions
from gradleak.heap.libraries import Global, LibraryRoots, Local, global_at
from gradleak.heap.referrers import find_referrers
from gradleak.heap.sizes import estimate
from gradleak.heap.snapshot import Snapshot
from gradleak.heap.unnamed import (
    LONG_CONTAINER,
    ListLengths,
    Unnamed,
    can_be_found_again,
    object_above_container,
    owner_in,
    unnamed,
)
from gradleak.trace.tracing import Tracing

# A pass over the heap takes 0.08 s beside 5 million objects. A backward search gets what the other searches of a look
# have left of the first figure. If that is too little, it gets the next look to itself.
_SHARED_SECONDS = 0.3
_WHOLE_SECONDS = 0.42
_LONGEST_TUPLE = 20_000


class BackwardSearch:
    def __init__(self, timeline: Timeline, tracing: Tracing, library: LibraryRoots) -> None:
        self.has_found_root = False
        """In this look. If so, the next must show how much of the growth is that root's."""
        self.is_put_off = False
        """Whether this look has run out of time, so that the next is kept free for the search."""
        self.has_whole_look = False
        self._timeline = timeline
        self._tracing = tracing
        self._library = library
        self._lists = ListLengths()
        self._deadline = 0.0

    def look_started(self) -> None:
        self.has_found_root = False
        self.has_whole_look, self.is_put_off = self.is_put_off, False
        self._deadline = time.thread_time() + (_WHOLE_SECONDS if self.has_whole_look else _SHARED_SECONDS)

    def follow_longer_lists(self, snapshot: Snapshot) -> None:
        longer = self._lists.longer_without_referrer(snapshot.sizer.seen)
        variables = _library_variables(dict(snapshot.sizer.seen)) if longer else {}
        for found in longer:
            if id(found) in variables:
                self._follow(variables[id(found)])
            elif can_be_found_again(found):
                self._follow(unnamed(found))

    def find_cause(self, sort: str, group: TensorGroup, snapshot: Snapshot, look: Look, is_alone: bool) -> None:
        """It may search the whole heap, so it is tried again only with new evidence."""
        assert group.rise is not None
        attempt = group.attempt
        is_held_by_c = group.leak is not None and group.leak.cause is Cause.HELD_BY_C
        # Among a few tensors, the search may have started from the step's own input, or from what a graph has saved.
        is_in_doubt = is_held_by_c or group.leak is None
        has_better_start = is_alone and is_in_doubt and len(group.sample) >= 2 * attempt.sample_size
        if look.progress.ended or (attempt.evidence == self._known_of(group, is_alone) and not has_better_start):
            return
        leak = cycle_through_cpp(sort, self._evidence(group, snapshot, is_alone))
        if leak is None and is_alone:
            leak = self._search_backwards(sort, group, snapshot, look)
            if attempt.is_unfinished and not (self.has_whole_look or look.is_post_mortem):
                self.is_put_off = True
                return
            attempt.sample_size = len(group.sample)
            if is_held_by_c and (self.has_found_root or (leak and leak.cause is not Cause.HELD_BY_C)):
                group.rise.ending = Ending.MERGED  # So the first answer does not stay behind as a finding.
        group.leak = leak
        # A new root may hold only the step's own input. If the growth is still unexplained, the search goes on.
        attempt.evidence = None if is_alone and self.has_found_root else self._known_of(group, is_alone)

    def _known_of(self, group: TensorGroup, is_alone: bool) -> tuple[int, bool, bool]:
        assert group.rise is not None
        trace = self._tracing.trace_of_new_tensors()
        is_measured = group.leak is not None and not group.leak.is_lower_bound
        return id(trace), is_alone or group.leak is not None, is_measured or group.rise.is_young

    def _evidence(self, group: TensorGroup, snapshot: Snapshot, is_alone: bool) -> Evidence:
        tensors = [tensor for ref in group.sample[1:] if (tensor := ref()) is not None]
        return Evidence(tensors, snapshot, self._timeline, self._tracing.trace_of_new_tensors(), is_alone)

    def _search_backwards(self, sort: str, group: TensorGroup, snapshot: Snapshot, look: Look) -> Leak | None:
        """A root that it reaches is followed from then on, and gets its finding as a holder."""
        group.attempt.is_unfinished = False
        if (start := start_of_search(group, snapshot, self._timeline)) is None:
            return None
        named = dict(snapshot.sizer.seen)
        variables = _library_variables(named)
        if id(start()) in variables:
            self._follow(variables[id(start())])
            return None
        # After an error there is no next look, and no run to hold up.
        seconds = _WHOLE_SECONDS if look.is_post_mortem else self._deadline - time.thread_time()
        found = find_referrers([start()], named, seconds)
        group.attempt.is_unfinished = bool(found.unfinished)
        for chain in found.chains[:1]:
            if id(chain[0]) not in snapshot.sizer.seen and (root := variables.get(id(chain[0])) or global_at(chain)):
                self._follow(root)
        if found.garbage:
            return python_cycle_leak(found.garbage)
        owner = None
        if found.held_by_c:
            owner = owner_in(max(found.held_by_c, key=len))
        elif found.unfinished and self.has_whole_look:
            # Even a whole look is too short to reach the root, so an object on the way stands for it.
            owner = object_above_container(found.unfinished)
        if owner is not None and _holds_most(owner, group) and self._follow(unnamed(owner)):
            return None
        if not found.held_by_c:
            return None
        evidence = self._evidence(group, snapshot, is_alone=True)
        # What setup_context returns may be a tuple or a list around the tensor.
        is_direct = len(found.held_by_c[0]) <= 2
        return (is_direct and torch_as_holder(sort, evidence, look.functions_seen)) or held_by_c(sort, found, evidence)

    def _follow(self, root: Global | Local | Unnamed) -> bool:
        """Returns whether it is new."""
        is_new = self._library.follow(root)
        self.has_found_root |= is_new
        return is_new


def _holds_most(owner: Any, group: TensorGroup) -> bool:
    """One of many old models is an owner too, and to follow it would show nothing."""
    held = estimate([owner], is_thorough=True)
    # Its size leaves out the graphs behind its tensors.
    has_many_graphs = group.size.graphs > 0 and held.graphs >= LONG_CONTAINER
    return has_many_graphs or held.bytes >= MOST_OF_IT * group.size.bytes


def _library_variables(named: dict[int, object]) -> dict[int, Local]:
    """The variables of running library functions, by the identity of their values, which are added to `named`."""
    found: dict[int, Local] = {}
    for function in running_functions(with_libraries=True):
        for name, value in function.variables.items():
            for part in _with_items(value):
                if id(part) not in named:
                    named[id(part)] = part
                    found[id(part)] = Local(function.code, name)
    return found


def _with_items(value: object) -> list[object]:
    """A search passes through tuples without seeing them, so one that `+=` has made long is known by its items."""
    parts = [value]
    if type(value) is tuple and LONG_CONTAINER <= len(value) <= _LONGEST_TUPLE:
        for part in parts:
            if type(part) is tuple and len(parts) + len(part) <= 2 * _LONGEST_TUPLE:
                parts += part
    return parts
