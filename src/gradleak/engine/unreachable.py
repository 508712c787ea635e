"""Growth that no path of a snapshot reaches: in tensors that are followed by their sort, and in libraries' globals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from gradleak.autograd.timeline import Timeline
from gradleak.autograd.walk import BackwardDetector
from gradleak.detect.rise import Ending, Interval, Rise
from gradleak.detect.trends import MEASURES, Trends
from gradleak.engine.backward_search import BackwardSearch
from gradleak.engine.look import LARGE_BYTES, MOST_OF_IT, Candidate, Look
from gradleak.engine.tensor_groups import Sorter, TensorGroup
from gradleak.explain.leak import CYCLES_THROUGH_CPP, Cause, HolderFacts, Leak, MeasureFacts
from gradleak.heap.libraries import LibraryRoots
from gradleak.heap.sizes import Size
from gradleak.heap.snapshot import Snapshot
from gradleak.report.finding import HOST
from gradleak.trace.tracing import Tracing

# Batches in flight come and go by a few tensors.
_LEAST_TENSORS = 2
_LEAST_BYTES = 256 * 1024
# A graph holds leaves, and plain tensors that it has saved. It hangs from a tensor of any other sort.
_LAST_SORTS = {"graph": 1, "leaf": 2, "plain": 3}
# Candidates' sizes are estimates, so those that account for more of a measure than this leave no room for another.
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
        self._referrers = BackwardSearch(timeline, tracing, library)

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
        is_unexplained = share < MOST_OF_IT or self._has_unexplained_counts(look, known)
        self._referrers.look_started()
        if not (look.progress.ended or self._referrers.has_whole_look):
            self._search(snapshot, look, known, is_unexplained, may_hide_more=share < _ALL_OF_IT)
        candidates: dict[str, Candidate] = {}
        is_open = is_unexplained and not look.has_function_cycles
        for sort, group in sorted(self._growing().items(), key=lambda item: _LAST_SORTS.get(item[0], 0)):
            if group.rise and look.progress.ended and (ending := _how_handed_back(group, known)):
                group.rise.ending = ending
                continue
            if any(candidate.has_graph for candidate in known):
                group.size_beside_graphs = group.size.bytes
            is_alone = is_open and not (candidates or self._referrers.has_found_root)
            self._referrers.find_cause(sort, group, snapshot, look, is_alone)
            # The later sorts may hang from this one, and a search from them would only lead to C++.
            is_open &= not group.attempt.is_unfinished
            leak = self._with_backward(group.leak, group, look) if group.leak else None
            if leak and leak.culprit not in candidates and _is_its_own(group, look, bool(candidates)):
                candidates[leak.culprit] = _candidate(group, leak, self._rate_with_others(group))
        self.is_busy |= self._referrers.has_found_root or self._referrers.is_put_off
        look.is_following |= self.is_busy
        return list(candidates.values())

    def _with_backward(self, leak: Leak, group: TensorGroup, look: Look) -> Leak | None:
        """In an evaluation, the graphs that `sum()` is adding up need no backward, or are all waiting for one."""
        if leak.cause is not Cause.HELD_BY_C or leak.kind != "retained_graph" or look.progress.phase == "training":
            return leak
        if look.has_seen_backward:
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
        return "stale_nodes" in look.rising or (tensors is not None and held < MOST_OF_IT * tensors.rate)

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
                self._referrers.follow_longer_lists(snapshot)
        self._searched_at = [*self._searched_at[-3:], step]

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
