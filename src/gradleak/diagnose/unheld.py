"""Decides when growth that no lead accounts for deserves a finding of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES, Trends
from gradleak.diagnose import verdicts
from gradleak.diagnose.census import Census
from gradleak.diagnose.changes import Accounts
from gradleak.diagnose.lead import Lead
from gradleak.diagnose.no_holder import no_holder_finding
from gradleak.diagnose.occasion import Occasion, Outcome
from gradleak.diagnose.orphans import Pile
from gradleak.diagnose.unreached import Unreached
from gradleak.measure.memory import Memory
from gradleak.report.finding import Finding

_SLOWEST_SHARE = 0.3
_PAST_WAVERING = 1.25


def key_of(finding: Finding) -> str:
    return f"no holder on {finding.device}"


class Unheld:
    def __init__(self, patience: int, trends: Trends, unreached: Unreached, memory: Memory) -> None:
        self._patience, self._trends, self._unreached, self._memory = patience, trends, unreached, memory
        self._fastest: dict[str, Growth] = {}
        self._findings: dict[str, Finding] = {}
        self._graphs_grew_at = 0
        self._levels: dict[str, tuple[int, float]] = {}
        """For each sort of orphan, the step and the count of the first scan since a holder of graphs last grew."""

    def describe(self, measure: str, growth: Growth, census: Census | None, occasion: Occasion) -> Finding:
        piles = self._unreached.orphans.growing() if census else ()
        return no_holder_finding(measure, growth, occasion.rising, self._trends, census, piles, self._memory.device)

    def suspects(
        self, census: Census, occasion: Occasion, leads: Sequence[Lead], accounts: Accounts, outcome: Outcome
    ) -> Iterator[Finding]:
        step = occasion.progress.step
        earlier, self._findings = self._findings, {}
        if any(lead.is_underweighed for lead in leads):
            self._graphs_grew_at = step
        for name, growth in verdicts.telling(occasion.rising).items():
            # A holder that has gained once or twice is no reason to withdraw a finding.
            known = [lead for lead in leads if not (name in earlier and lead.streak.is_young)]
            if occasion.has_cycles or verdicts.explains(known, name, growth) or self._is_benign(name, growth, step):
                continue
            if accounts.cover(growth, MEASURES[name].on_gpu):
                continue
            missing = MEASURES[name].least_total - growth.total
            due = max(growth.since + self._patience, step + missing / growth.rate)
            # A measure that is seldom read may still show what a holder of graphs added before it was full.
            is_a_holders = growth.until - growth.span < self._graphs_grew_at
            is_outdated = occasion.progress.ended or accounts.outdate(growth) or is_a_holders
            is_searched = self._unreached.searches_since(growth.since) >= 2 and not self._unreached.is_busy
            if name in earlier or (due <= step and is_searched and not is_outdated):
                self._findings[name] = earlier.get(name) or self.describe(name, growth, census, occasion)
                yield self._findings[name]
            else:
                outcome.look_at(max(due, step + self._patience / 4, step + (step - growth.since) / 4))
        if not self._findings and not occasion.has_cycles:
            yield from self._piles(census, occasion, leads, earlier)

    def _is_benign(self, name: str, growth: Growth, step: int) -> bool:
        fastest = self._fastest.get(name)
        if fastest is None or growth.rate > fastest.rate or growth.since > fastest.until:
            fastest = self._fastest[name] = growth
        # A cache that is filling up slows down, and then shows only in ever longer windows.
        is_fading = growth.rate < _SLOWEST_SHARE * fastest.rate or step - growth.until > 4 * growth.span
        return is_fading or self._trends.is_first_touch(name, growth) or self._trends.workload_grew(growth.since, step)

    def _piles(
        self, census: Census, occasion: Occasion, leads: Sequence[Lead], earlier: dict[str, Finding]
    ) -> Iterator[Finding]:
        """Orphans that pile up are evidence enough where no measure shows them."""
        for pile in self._unreached.orphans.growing():
            assert pile.streak is not None
            if self._levels.get(pile.sort, (0, 0))[0] <= self._graphs_grew_at:
                self._levels[pile.sort] = self._unreached.orphans.scanned_at, pile.tally.tensors
            rate, measure = pile.per_step(), "gpu_allocated" if pile.gpu else "host_heap"
            growth = Growth(rate.gpu_bytes or rate.bytes, rate.bytes * pile.streak.span, pile.streak.since, 0)
            is_large = occasion.is_exhaustive or growth.total >= MEASURES[measure].least_total
            is_current = pile.streak.last_rise == occasion.progress.step and not occasion.progress.ended
            if not is_large or not pile.streak.has_lasted(self._patience) or verdicts.explains(leads, measure, growth):
                continue
            is_its_own = self._graphs_grew_at < pile.streak.first_seen or self._has_outgrown_graphs(pile, occasion)
            if pile.sort in earlier or (is_current and is_its_own):
                self._findings[pile.sort] = earlier.get(pile.sort) or self.describe(measure, growth, census, occasion)
                yield self._findings[pile.sort]
                return

    def _has_outgrown_graphs(self, pile: Pile, occasion: Occasion) -> bool:
        """What a window's graphs have saved looks like orphans, and their number wavers once it is full."""
        count = occasion.rising.get("tensors")
        has_risen_since = count is not None and count.until - count.span >= self._graphs_grew_at + self._patience
        return has_risen_since and pile.tally.tensors > _PAST_WAVERING * self._levels[pile.sort][1]
