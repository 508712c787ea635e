"""Growth that no path of a snapshot reaches: in tensors that are followed by their sort, and in libraries' globals."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gradleak.autograd.timeline import Timeline
from gradleak.autograd.walk import BackwardDetector
from gradleak.detect.rise import Ending, Interval, Rise
from gradleak.detect.trends import MEASURES, Trends
from gradleak.engine.look import LARGE_BYTES, Candidate, Look
from gradleak.engine.tensor_groups import Sorter, TensorGroup, start_of_search
from gradleak.explain.cpp_holders import Evidence, cycle_through_cpp, torch_as_holder
from gradleak.explain.held_by_c import held_by_c
from gradleak.explain.leak import CYCLES_THROUGH_CPP, Cause, HolderFacts, Leak, MeasureFacts
from gradleak.explain.python_cycles import python_cycle_leak
from gradleak.heap.frames import running_functions
from gradleak.heap.libraries import Global, LibraryRoots, Local, global_at
from gradleak.heap.referrers import find_referrers
from gradleak.heap.sizes import Size, estimate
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
from gradleak.report.finding import HOST
from gradleak.trace.tracing import Tracing

# Batches in flight come and go by a few tensors.
_LEAST_TENSORS = 2
_LEAST_BYTES = 256 * 1024
# A pass over the heap takes 0.08 s beside 5 million objects. A backward search gets what the other searches of a look
# have left of the first figure. If that is too little, it gets the next look to itself.
_SHARED_SECONDS = 0.3
_WHOLE_SECONDS = 0.42
# A graph holds leaves, and plain tensors that it has saved. It hangs from a tensor of any other sort.
_LAST_SORTS = {"graph": 1, "leaf": 2, "plain": 3}
# Candidates that account for less of a measure than this leave room for a second cause as large as they are.
_MOST_OF_IT = 0.6
# Their sizes are estimates, so more than this leaves no room for any.
_ALL_OF_IT = 0.97
# A search takes a tenth of a second, and the interpreter's own warm-up is not worth one.
_SEARCHED_SHARE = 0.4
_PAST_WAVERING = 1.25


class Unreachable:
    def __init__(
        self,
        patience: int,
        timeline: Timeline,
        trends: Trends,
        tracing: Tracing,
        library: LibraryRoots,
        backward: BackwardDetector,
    ) -> None:
        self.growth_began = 0
        """Of the growth that the last search was for."""
        self.is_busy = False
        """Whether the last search left something for the next to follow up."""
        self._patience = patience
        self._timeline = timeline
        self._trends = trends
        self._tracing = tracing
        self._library = library
        self._backward = backward
        self._groups: dict[str, TensorGroup] | None = None
        self._scanned_at = self._validations = 0
        self._second_scan_due = 0.0
        self._libraries_due = 0.0
        self._searched_at: list[int] = []
        self._sorter = Sorter()
        self._lists = ListLengths()
        self._has_found_root = False
        self._deadline = 0.0
        self._is_search_put_off = False
        """Whether the last look ran out of time, so that this one is kept free for the backward search."""
        self._has_whole_look = False

    @property
    def has_growing_tensors(self) -> bool:
        return bool(self._growing())

    def has_searched_at(self, step: int) -> bool:
        return step in self._searched_at

    def has_searched_twice_since(self, step: int) -> bool:
        """The first search is only a baseline."""
        return sum(at >= step for at in self._searched_at) >= 2

    def observe(self, snapshot: Snapshot, look: Look, known: Sequence[Candidate]) -> list[Candidate]:
        share = _share_explained(look, known)
        is_unexplained = share < _MOST_OF_IT or self._has_unexplained_counts(look, known)
        self._has_found_root = False
        self._has_whole_look, self._is_search_put_off = self._is_search_put_off, False
        self._deadline = time.thread_time() + (_WHOLE_SECONDS if self._has_whole_look else _SHARED_SECONDS)
        if not (look.progress.ended or self._has_whole_look):
            self._search(snapshot, look, known, is_unexplained, may_hide_more=share < _ALL_OF_IT)
        candidates: dict[str, Candidate] = {}
        is_open = is_unexplained and not look.has_function_cycles
        for sort, group in sorted(self._growing().items(), key=lambda item: _LAST_SORTS.get(item[0], 0)):
            if group.rise and look.progress.ended and (ending := _how_handed_back(group, known)):
                group.rise.ending = ending
                continue
            if any(candidate.has_graph for candidate in known):
                group.size_beside_graphs = group.size.bytes
            self._find_cause(sort, group, snapshot, look, is_alone=is_open and not (candidates or self._has_found_root))
            # The later sorts may hang from this one, and a search from them would only lead to C++.
            is_open &= not group.attempt.is_unfinished
            leak = self._with_backward(group.leak, group, look) if group.leak else None
            if leak and leak.culprit not in candidates and _is_its_own(group, look, bool(candidates)):
                candidates[leak.culprit] = _candidate(group, leak, self._rate_with_others(group))
        look.is_following |= self.is_busy
        return list(candidates.values())

    def _with_backward(self, leak: Leak, group: TensorGroup, look: Look) -> Leak | None:
        """In an evaluation, the graphs that `sum()` is adding up need no backward, or are all waiting for one."""
        if leak.cause is not Cause.HELD_BY_C or leak.kind != "retained_graph" or look.progress.phase == "training":
            return leak
        if self._backward.has_fired or self._tracing.has_seen_backward:
            return None if look.progress.is_beside_training else leak
        if (tensor := group.sample[0]()) is not None and look.progress.has_backward is None:
            self._backward.put_on(tensor)
        facts = HolderFacts(has_graph=True, backward_ran=False, model_call=self._tracing.model_call)
        return replace(leak, culprit="graphs that no backward uses", holder=facts, measures=MeasureFacts())

    def _rate_with_others(self, group: TensorGroup) -> Size:
        """The sorts that have no cause of their own hang from this one, as an old model's gradients do."""
        rate = group.rate
        for other in self._growing().values():
            if other.leak is None and not other.size_beside_graphs:
                rate.add(other.rate)
        return rate

    def _has_unexplained_counts(self, look: Look, known: Sequence[Candidate]) -> bool:
        if look.is_exhaustive and not known:
            return True
        if look.has_function_cycles or any(candidate.is_size_unknown for candidate in known):
            return False
        tensors = look.rising.get("tensors")
        held = sum(candidate.tensor_rate for candidate in known)
        return "stale_nodes" in look.rising or (tensors is not None and held < _MOST_OF_IT * tensors.rate)

    def _outlasts_graph_holders(self, look: Look, known: Sequence[Candidate]) -> bool:
        """A holder of unknown size is taken to explain all growth. One that is cleared each epoch cannot."""
        spans = [candidate.rise.span for candidate in known if candidate.is_size_unknown]
        ages = [look.step - growth.since for growth in look.rising_bytes().values()]
        return bool(spans) and max(ages, default=0) > max(self._patience, 2 * max(spans))

    def _growing(self) -> dict[str, TensorGroup]:
        return {sort: group for sort, group in (self._groups or {}).items() if group.rise and group.rise.is_active}

    def _search(
        self, snapshot: Snapshot, look: Look, known: Sequence[Candidate], is_unexplained: bool, may_hide_more: bool
    ) -> None:
        step = look.step
        is_lasting = look.has_function_cycles or any(other.rise.has_lasted(self._patience / 2) for other in known)
        if self._outlasts_graph_holders(look, known):
            is_lasting = may_hide_more = True
        # A holder that fills, or a leak that is known, may hide a smaller one.
        may_hide_tensors = is_lasting and "tensors" in look.rising
        owes_scan = self._scanned_at < self._second_scan_due
        was_busy, self.is_busy = self.is_busy, False
        if not (
            is_unexplained
            or may_hide_tensors
            or owes_scan
            or was_busy
            or self._growing()
            or (is_lasting and may_hide_more)
        ):
            return
        self.growth_began = min(look.growth_began, default=step)
        if is_unexplained or may_hide_tensors or owes_scan or self._growing():
            self._scan(snapshot, look, is_unexplained)
        has_cause = any(group.leak for group in self._growing().values())
        is_new = is_unexplained and not self.has_searched_twice_since(max(look.growth_began, default=0))
        is_due = (is_unexplained or may_hide_more) and not has_cause and (is_new or step >= self._libraries_due)
        if is_due or (was_busy and self._libraries_due == 0 and self._library.has_baseline):
            is_first = not self._library.has_baseline
            self.is_busy |= self._library.follow_longer_containers() or is_first
            self._libraries_due = 0 if is_first else step + max(self._patience, step - self.growth_began)
            if is_unexplained:
                self._follow_longer_lists(snapshot)
        self._searched_at = [*self._searched_at[-3:], step]

    def _follow_longer_lists(self, snapshot: Snapshot) -> None:
        longer = self._lists.longer_without_referrer(snapshot.sizer.seen)
        variables = _library_variables(dict(snapshot.sizer.seen)) if longer else {}
        for found in longer:
            if id(found) in variables:
                self._follow(variables[id(found)])
            elif can_be_found_again(found):
                self._follow(unnamed(found))

    def _scan(self, snapshot: Snapshot, look: Look, is_unexplained: bool) -> None:
        before, self._groups = self._groups, self._sorter.groups_outside(snapshot)
        interval = Interval(self._scanned_at, look.step, look.progress.validations - self._validations)
        self._scanned_at, self._validations = look.step, look.progress.validations
        if before is None:
            # Growth that comes seldom needs as long to show again as it took to show in a trend.
            longest = max((growth.span for growth in look.rising.values()), default=0)
            self._second_scan_due = look.step + max(1, min(longest / 5, self._patience))
        else:
            for sort, group in self._groups.items():
                self._compare(group, before.get(sort) or TensorGroup(), interval)
        trace = self._tracing.trace_of_new_tensors()
        lacks_trace = bool(self._growing()) and (trace is None or not trace.survivors())
        if look.may_trace and ((before is None and is_unexplained) or lacks_trace):
            count = look.rising.get("tensors")
            self._tracing.watch_new_tensors(steps=2 / count.rate if count else 0)
        self.is_busy |= look.step < self._second_scan_due
        for group in self._growing().values():
            assert group.rise is not None
            is_open = group.leak is not None or (is_unexplained and (group.rise.last_gain > 0 or group.rise.is_young))
            self.is_busy |= is_open and not group.rise.has_lasted(self._patience)

    def _compare(self, group: TensorGroup, before: TensorGroup, interval: Interval) -> None:
        change = group.size.times(1)
        change.add(before.size, -1)
        gain = change.bytes
        has_gained = gain > 0 and (change.tensors >= _LEAST_TENSORS or gain >= _LEAST_BYTES)
        group.per_byte = change.times(1 / gain) if has_gained else before.per_byte
        group.size_beside_graphs = before.size_beside_graphs
        rise = before.rise
        if rise and gain >= -0.25 * rise.gained:
            rise.observe(interval, gain)
            group.rise, group.leak, group.attempt = rise, before.leak, before.attempt
        elif has_gained:
            group.rise = Rise(interval, gain, self._patience)
            # The first scan came only after the measures had been rising for a while.
            earlier = before.size.bytes / group.rise.rate
            group.rise.since = min(group.rise.since, max(self.growth_began, math.ceil(interval.start - earlier)))

    def _find_cause(self, sort: str, group: TensorGroup, snapshot: Snapshot, look: Look, is_alone: bool) -> None:
        """It may search the whole heap, so it is tried again only with new evidence."""
        assert group.rise is not None
        attempt = group.attempt
        is_held_by_c = group.leak is not None and group.leak.cause is Cause.HELD_BY_C
        # Among a few tensors, the search may have started from the step's own input, or from what a graph has saved.
        has_better_start = is_alone and is_held_by_c and len(group.sample) >= 2 * attempt.sample_size
        if look.progress.ended or (attempt.evidence == self._known_of(group, is_alone) and not has_better_start):
            return
        leak = cycle_through_cpp(sort, self._evidence(group, snapshot, is_alone))
        if leak is None and is_alone:
            leak = self._search_backwards(sort, group, snapshot, look)
            if attempt.is_unfinished and not (self._has_whole_look or look.is_post_mortem):
                self._is_search_put_off = self.is_busy = True
                return
            attempt.sample_size = len(group.sample)
            if is_held_by_c and (self._has_found_root or (leak and leak.cause is not Cause.HELD_BY_C)):
                group.rise.ending = Ending.MERGED  # So the first answer does not stay behind as a finding.
        group.leak = leak
        attempt.evidence = self._known_of(group, is_alone)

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
        elif found.unfinished and self._has_whole_look:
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
        """Returns whether it is new. If so, the next look must show how much of the growth is its."""
        is_new = self._library.follow(root)
        self._has_found_root |= is_new
        self.is_busy |= is_new
        return is_new


def _how_handed_back(group: TensorGroup, known: Sequence[Candidate]) -> Ending | None:
    """Of data that only the interpreter held, as it does while `tuple()` runs. None if it still may."""
    leak = group.leak
    if leak is None or group.rise is None or (leak.cause, leak.kind) != (Cause.HELD_BY_C, "tensor_growth"):
        return None
    if leak.measures.holders or leak.measures.has_cpp_owner:
        return None
    if all(ref() is None for ref in group.sample):
        return Ending.FREED
    has_got_a_name = any(other.rise.is_young and 2 * other.rise.gained > group.rise.gained for other in known)
    return Ending.MERGED if has_got_a_name else None


def _holds_most(owner: Any, group: TensorGroup) -> bool:
    """One of many old models is an owner too, and to follow it would show nothing."""
    held = estimate([owner], is_thorough=True)
    # Its size leaves out the graphs behind its tensors.
    has_many_graphs = group.size.graphs > 0 and held.graphs >= LONG_CONTAINER
    return has_many_graphs or held.bytes >= _MOST_OF_IT * group.size.bytes


def _share_explained(look: Look, known: Sequence[Candidate]) -> float:
    """Of the rising measure that the candidates explain least."""
    growths = {}
    for name, growth in look.growth_to_search().items():
        if growth.total >= min(_SEARCHED_SHARE * MEASURES[name].least_total, LARGE_BYTES / 2):
            growths[name] = growth
    if look.pressure:
        growths[look.pressure.measure] = look.pressure.growth
    if look.has_function_cycles:
        return 1.0
    return min((look.share_explained(known, name, growth) for name, growth in growths.items()), default=1.0)


def _is_its_own(group: TensorGroup, look: Look, has_other_cause: bool) -> bool:
    """Unless it is proven, it must be large and more than what a window of graphs has saved, which wavers."""
    assert group.leak is not None
    assert group.rise is not None
    if group.leak.cause in CYCLES_THROUGH_CPP:
        return True
    if has_other_cause:
        return False
    if group.leak.cause in (Cause.AUTOCAST_CACHE, Cause.SETUP_CONTEXT):
        return True
    is_large = look.is_exhaustive or group.rise.rate * group.rise.span >= MEASURES["host_heap"].least_total
    return is_large and group.size.bytes > _PAST_WAVERING * group.size_beside_graphs


def _candidate(group: TensorGroup, leak: Leak, rate: Size) -> Candidate:
    assert group.rise is not None
    if leak.cause not in CYCLES_THROUGH_CPP:
        device = group.gpu if group.gpu and rate.gpu_bytes > 0 else HOST
        leak = replace(leak, device=device, bytes_per_step=rate.on(device != HOST), tensors_per_step=rate.tensors)
        leak = replace(leak, measures=replace(leak.measures, has_weights=rate.weight_bytes > 0))
    is_on_host = leak.device == HOST
    return Candidate(
        key=leak.culprit,
        rise=group.rise,
        host_rate=leak.bytes_per_step if is_on_host else 0,
        gpu_rate=0 if is_on_host else leak.bytes_per_step,
        describe=partial(replace, leak),
        tensor_rate=rate.tensors,
        is_size_unknown=True,
        evidence=leak,
    )


def _library_variables(named: dict[int, object]) -> dict[int, Local]:
    """The variables of running library functions, by the identity of their values, which are added to `named`."""
    found: dict[int, Local] = {}
    for function in running_functions(with_libraries=True):
        for name, value in function.variables.items():
            if id(value) not in named:
                named[id(value)] = value
                found[id(value)] = Local(function.code, name)
    return found
