"""Decides which candidates are leaks. Only a proven cycle or a spent budget confirms one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gradleak.detect.budget import Budget, Pressure
from gradleak.detect.rise import Ending, Rise
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES, Trends
from gradleak.engine.forecast import headroom
from gradleak.engine.look import LARGE_BYTES, Candidate, Look
from gradleak.explain.leak import CYCLES_THROUGH_CPP, Leak, Limit
from gradleak.options import Options
from gradleak.report.finding import HOST
from gradleak.sensors.memory import Memory
from gradleak.trace.tracing import Tracing

# Looks may have seen only half of the longest climb of a holder that has let go before.
_TIMES_LONGEST_CLIMB = 2.5
# It takes two looks to see that a holder has outlived an epoch's end.
_STEPS_PAST_EPOCH = 2
_BLAMED_SHARE = 0.2
_SHARE_OF_RESOURCE = 0.92


@dataclass
class _Known:
    """What is remembered about a candidate while its rise lasts."""

    rise: Rise
    updates_at_start: int
    leak: Leak | None = None
    described_with: tuple[int, object] = (0, None)
    """The rise's span when `leak` was made, and the candidate's evidence."""
    current: Leak | None = None
    """With the figures of the last look."""
    is_listed: bool = False
    is_proven: bool = False
    spent: Limit | None = None


class Checks:
    def __init__(self, options: Options, budget: Budget, memory: Memory, trends: Trends, tracing: Tracing) -> None:
        self.ended: list[tuple[Leak, bool, bool]] = []
        """What has stopped growing at the last look: as it last was, whether it was listed, and whether freed."""
        self._options = options
        self._budget = budget
        self._memory = memory
        self._trends = trends
        self._tracing = tracing
        self._known: dict[str, _Known] = {}

    @property
    def has_candidates(self) -> bool:
        return bool(self._known)

    def described(self) -> list[Leak]:
        """All that have been described, reported or not."""
        return [known.current for known in self._known.values() if known.current]

    def with_known_size(self, candidate: Candidate) -> Candidate:
        """With the rates of its graph, once that has been walked."""
        known = self._known.get(candidate.key)
        leak = known.leak if known and known.rise is candidate.rise and candidate.has_graph else None
        if leak is None or leak.is_lower_bound:
            return candidate
        if leak.device == HOST:
            return replace(candidate, host_rate=leak.bytes_per_step, is_size_unknown=False)
        host_rate = leak.other_rates.get(HOST, 0.0)
        return replace(candidate, gpu_rate=leak.bytes_per_step, host_rate=host_rate, is_size_unknown=False)

    def check(self, candidates: Sequence[Candidate], look: Look) -> None:
        before, self._known = self._known, {}
        wanted = [candidate for candidate in candidates if not candidate.is_ignored]
        for candidate in wanted:
            known = before.get(candidate.key)
            is_same = known is not None and known.rise is candidate.rise
            self._known[candidate.key] = (
                before.pop(candidate.key) if is_same else _Known(candidate.rise, look.progress.updates)
            )
        self.ended = [
            (known.current, known.is_listed, known.rise.ending is Ending.FREED)
            for known in before.values()
            if known.current and not (known.is_proven or known.spent or known.rise.ending is Ending.MERGED)
        ]
        for candidate in wanted:
            self._check(candidate, self._known[candidate.key], look)
            self._ask_for_its_lines(candidate, look)

    def leaks(self) -> dict[str, Leak]:
        """By key, those that are to be reported."""
        return {
            key: replace(known.current, is_proven=known.is_proven, spent=known.spent)
            for key, known in self._known.items()
            if known.current and known.is_listed
        }

    def blame(self, pressure: Pressure, candidates: Sequence[Candidate], look: Look) -> bool:
        """Confirms those that have spent the budget. Returns False if one may yet be released in time."""
        on_gpu = MEASURES[pressure.measure].on_gpu
        described = [(candidate, self._describe(candidate, look)) for candidate in candidates]
        rates = []
        for candidate, _ in described:
            sized = self.with_known_size(candidate)
            rates.append(max(sized.rate_on(on_gpu), 1.0 if sized.is_size_unknown else 0.0))
        if pressure.growth.total < MEASURES[pressure.measure].least_total and 4 * sum(rates) < pressure.growth.rate:
            return True  # Little of it is the holders', and the rest could be an allocator warming up.
        # What is ignored has no description, and its share does not count.
        blamable = [(candidate, leak, rate) for (candidate, leak), rate in zip(described, rates) if leak and rate]
        share = sum(rate for _, _, rate in blamable) / (sum(rates) or 1)
        fastest = max((rate for _, _, rate in blamable), default=0.0)
        is_settled = all(candidate.steps_to_full < math.inf for candidate, _, _ in blamable)
        for candidate, leak, rate in blamable:
            steps_left = min(look.batches_left, _steps_sure_to_grow(candidate, look))
            if rate >= _BLAMED_SHARE * fastest and pressure.is_spent(share, steps_left):
                known = self._known[candidate.key]
                known.spent = known.spent or limit_of(pressure)
                known.current = self._with_figures(leak, candidate, look)
                known.is_listed = is_settled = True
        return is_settled

    def _check(self, candidate: Candidate, known: _Known, look: Look) -> None:
        rise = candidate.rise
        sized = self.with_known_size(candidate)
        known.spent = known.spent or self._own_budget(sized, look) or self._other_limits(candidate, look)
        is_confirmed = known.is_proven or known.spent is not None
        will_fit = self._will_fit(candidate) and not candidate.is_wasteful
        if will_fit and not is_confirmed and not candidate.has_graph:
            known.is_listed = False
            return
        if look.rising and not rise.last_gain and rise.last_gain_at + rise.pause_allowed > look.step:
            # If it has filled up, whatever still grows then is something else.
            look.again_at(rise.last_gain_at + rise.pause_allowed)

        needed = max(self._options.patience, _TIMES_LONGEST_CLIMB * candidate.longest_released)
        has_lasted = rise.has_lasted(needed)
        is_sure = is_confirmed or has_lasted or (look.is_post_mortem and rise.last_gain > 0 and rise.gains > 1)
        if not is_sure:
            self._follow(candidate, look, needed)
        may_be_large = rise.gains > 1 and self._trends.kept(rise.since, look.step) >= LARGE_BYTES / 8
        leak = self._describe(candidate, look) if is_sure or may_be_large else None
        if leak is None:
            known.is_listed = False
            return
        known.current = leak = self._with_figures(leak, candidate, look)

        is_large = leak.bytes_so_far >= LARGE_BYTES and rise.is_on_pace and not rise.is_young
        # A holder that has let go before is likely to again, but a graph that no backward uses is never needed.
        is_large &= candidate.longest_released < 0 or leak.has_unused_graphs
        known.is_listed = is_sure or is_large
        if will_fit and not is_confirmed:
            is_mostly_graph = leak.bytes_per_step > 2 * candidate.rate_on(leak.device != HOST)
            known.is_listed &= leak.bytes_so_far >= LARGE_BYTES and is_mostly_graph
        # Until there have been updates, the graphs may all be waiting for one backward.
        has_had_updates = look.progress.updates - known.updates_at_start >= 2
        known.is_proven |= leak.cause in CYCLES_THROUGH_CPP and has_lasted and rise.last_gain > 0 and has_had_updates
        if known.is_listed and not is_confirmed:
            self._look_for_its_end(rise, look)

    def _follow(self, candidate: Candidate, look: Look, needed: float) -> None:
        rise = candidate.rise
        if candidate.longest_released < 0:
            look.is_following |= rise.is_young and rise.last_gain > 0
            look.watches_validation |= rise.phase == "validation"
        if rise.since + needed > look.step:
            look.again_at(rise.since + needed)

    def _look_for_its_end(self, rise: Rise, look: Look) -> None:
        """A buffer that fills between two looks must be seen to rest before the run ends."""
        look.again_at(look.step + max(rise.pause_allowed, rise.span / 2))
        if rise.pause_allowed < look.progress.steps_left:
            look.again_at(look.step + look.progress.steps_left - rise.pause_allowed)

    def _describe(self, candidate: Candidate, look: Look) -> Leak | None:
        """It takes time, so it is done again only when the rise has doubled, or with new evidence."""
        if candidate.is_ignored:
            return None
        known, rise = self._known[candidate.key], candidate.rise
        span, evidence = known.described_with
        is_stale = rise.span > span if look.progress.ended else rise.span >= 2 * span
        if known.leak is None or is_stale or evidence != candidate.evidence or rise.is_young:
            fresh, earlier = candidate.describe(), known.leak
            # A chain that has spent the depth cap can no longer be measured.
            if fresh and earlier and fresh.is_lower_bound and not earlier.is_lower_bound:
                figures = ("device", "bytes_per_step", "nodes_per_step", "other_rates", "bulk", "is_lower_bound")
                fresh = replace(fresh, **{name: getattr(earlier, name) for name in figures})
            # Once the script has ended, its code can no longer be searched for the line.
            if fresh and earlier and not fresh.origins:
                fresh = replace(fresh, origins=earlier.origins)
            known.leak, known.described_with = fresh, (rise.span, candidate.evidence)
        return None if known.leak is None or is_ignored(known.leak, self._options) else known.leak

    def _ask_for_its_lines(self, candidate: Candidate, look: Look) -> None:
        rise, progress, tracing = candidate.rise, look.progress, self._tracing
        if candidate.watch is None or not look.may_trace or not tracing.may_trace(candidate.key):
            return
        if self._will_fit(candidate) and not (candidate.is_wasteful or self._known[candidate.key].current):
            return
        tries = tracing.tries(candidate.key)
        if rise.phase == "validation" or look.validation_batches:
            look.watches_validation = True
            is_due = look.is_before_validation or look.validation_batches > 0
        elif tries and 0 < progress.epoch_steps_left < math.inf and not tracing.is_pending(candidate.key):
            # A store that was not seen in the middle of an epoch may run at its end.
            look.again_at(look.step + progress.epoch_steps_left)
            is_due = tries == 1
        else:
            is_due = rise.gains > 1 or ((look.is_urgent or look.is_exhaustive) and rise.last_gain > 0)
        if is_due:
            candidate.watch()

    def _with_figures(self, leak: Leak, candidate: Candidate, look: Look) -> Leak:
        rise = candidate.rise
        if look.validation_batches:
            rate = candidate.rate_on(leak.device != HOST)
            return replace(leak, phase="validation", bytes_per_step=rate, began_at=rise.since, bytes_so_far=rise.gained)
        leak = self._with_process_rate(leak, candidate, look)
        # A rise of graphs counts steps, and any other counts bytes.
        is_in_bytes = candidate.watch is not None and not candidate.has_graph and rise.rate > 0
        so_far = leak.bytes_per_step * (rise.gained / rise.rate if is_in_bytes else rise.span)
        final = so_far + candidate.steps_to_full * leak.bytes_per_step if self._will_fit(candidate) else None
        return replace(leak, began_at=rise.since, bytes_so_far=so_far, final_bytes=final)

    def _with_process_rate(self, leak: Leak, candidate: Candidate, look: Look) -> Leak:
        """A sole holder on the host answers for what it costs beyond its own size."""
        has_others = any(key != candidate.key and not known.rise.is_young for key, known in self._known.items())
        if has_others or leak.device != HOST or candidate.in_workers:
            return leak
        heap, resident = look.rising.get("host_heap"), look.rising.get("anonymous")
        if heap and candidate.is_size_unknown and leak.kind == "host_growth" and heap.rate > 2 * leak.bytes_per_step:
            leak = replace(leak, bytes_per_step=heap.rate)
        if resident and resident.rate > 4 * max(leak.bytes_per_step, heap.rate if heap else 0):
            leak = replace(leak, other_rates={**leak.other_rates, HOST: resident.rate})
        return leak

    def _will_fit(self, candidate: Candidate) -> bool:
        if candidate.steps_to_full == math.inf:
            return False
        sized = self.with_known_size(candidate)
        on_gpu = sized.gpu_rate > 0
        return sized.rate_on(on_gpu) * sized.steps_to_full < (self._memory.headroom(on_gpu) or math.inf)

    def _own_budget(self, candidate: Candidate, look: Look) -> Limit | None:
        """The budget by the candidate's own figures. No measure shows workers, or growth into a fragmented heap."""
        rise, rate = candidate.rise, max(candidate.host_rate, candidate.gpu_rate)
        is_default = self._options.max_growth is None
        if (is_default and not candidate.in_workers) or look.validation_batches or look.progress.ended:
            return None
        if not rise.last_gain or rate <= 0:
            return None
        grown, room = rate * rise.span, self._memory.headroom(on_gpu=False)
        limit = self._budget.limit(grown, rate, room)
        if grown < limit or rise.is_young:
            look.again_at(look.step + max(2, (limit - grown) / rate))
            return None
        pressure = Pressure("anonymous", Growth(rate, grown, rise.since, rise.span), limit, room, is_default)
        return limit_of(pressure) if pressure.is_spent(1.0, look.progress.steps_left) else None

    def _other_limits(self, candidate: Candidate, look: Look) -> Limit | None:
        """File descriptors and shared memory can run out long before memory does."""
        rise = candidate.rise
        for resource, rate in candidate.other_rates.items():
            free = headroom(resource, self._memory) if rate > 0 and rise.last_gain else None
            if free is None:
                continue
            if rate * min(look.progress.steps_left, _steps_sure_to_grow(candidate, look)) <= free:
                look.again_at(look.step + max(1.0, free / rate / 2))
                continue
            steps = (free - (1 - _SHARE_OF_RESOURCE) * (free + rate * rise.span)) / rate
            if steps < 1 and not rise.is_young and not look.progress.ended:
                return Limit(resource=resource)
            look.again_at(look.step + max(1, steps))
        return None


def is_ignored(leak: Leak, options: Options) -> bool:
    return any(map(options.ignores, (leak.culprit, *leak.aliases)))


def limit_of(pressure: Pressure) -> Limit:
    return Limit(pressure.growth.total, None if pressure.is_default else pressure.limit)


def _steps_sure_to_grow(candidate: Candidate, look: Look) -> float:
    """Until a holder has outlived an epoch's end, that may release it."""
    progress = look.progress
    has_met_no_end = candidate.watch is not None and progress.last_epoch_end < candidate.rise.first_seen
    if has_met_no_end or candidate.longest_released >= 0:
        return min(candidate.steps_to_full, progress.epoch_steps_left + _STEPS_PAST_EPOCH + progress.reaction_steps)
    return candidate.steps_to_full
