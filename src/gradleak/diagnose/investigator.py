"""A review: take a census, gather the leads, and judge them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Callable

from gradleak.detect.budget import Budget, Pressure
from gradleak.detect.progress import Progress
from gradleak.detect.streak import Interval, Streak
from gradleak.detect.timeline import Timeline
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES, Trends
from gradleak.diagnose import verdicts
from gradleak.diagnose.census import Census, Roots
from gradleak.diagnose.holders import Holders
from gradleak.diagnose.lead import Case, Lead
from gradleak.diagnose.native_loops import Scene
from gradleak.diagnose.no_holder import no_holder_finding
from gradleak.diagnose.unreached import Unreached
from gradleak.diagnose.user_code import UserCode
from gradleak.diagnose.worker_watch import WorkerWatch
from gradleak.measure.memory import Memory
from gradleak.options import Options
from gradleak.report import units
from gradleak.report.finding import Finding

_BLAMED_SHARE = 0.2
_SLOWEST_SHARE = 0.3


@dataclass
class Occasion:
    """Why a review is held, and what is known going in."""

    progress: Progress
    rising: Mapping[str, Growth]
    functions_seen: frozenset[str] = frozenset()
    has_cycles: bool = False
    pressure: Pressure | None = None
    """Set when the budget is spent, and the last review was held after the growth began."""
    validation_batches: int = 0
    """Set for a review in the middle of a validation run: its batches since the last review."""
    batches_left: float = math.inf
    """For the growth under `pressure`: of the run, or of that validation run."""
    is_urgent: bool = False
    is_post_mortem: bool = False
    is_exhaustive: bool = False
    """Search for orphans even if no measure rises, and report those that pile up for no known reason."""


@dataclass
class Outcome:
    findings: dict[str, Finding] = field(default_factory=dict)
    has_leads: bool = False
    wants_attention: bool = False
    next_look: float = math.inf
    awaits_epoch_end: bool = False
    longest_pause: int = 0
    """How long a suspect must rest to be withdrawn."""


@dataclass
class _File:
    """What is remembered about a lead while its streak lasts."""

    streak: Streak
    updates_at_start: int
    case: Case | None = None
    is_confirmed: bool = False


class Investigator:
    def __init__(
        self,
        options: Options,
        roots: Callable[[], Roots],
        timeline: Timeline,
        trends: Trends,
        budget: Budget,
        memory: Memory,
    ) -> None:
        self._options, self._roots, self._timeline, self._trends = options, roots, timeline, trends
        self._budget, self._memory = budget, memory
        self._user_code = UserCode(roots().modules)
        self._holders = Holders(options, timeline, trends.kept)
        self._workers = WorkerWatch(options.patience)
        self._unreached = Unreached(self._user_code, options.patience)
        self._files: dict[str, _File] = {}
        self._unheld: dict[str, tuple[Finding | None, Growth]] = {}
        self._reviewed_at = self._validations = 0

    def census(self, every_graph: bool = False) -> Census:
        return Census(self._roots(), self._user_code, every_graph)

    def review(self, occasion: Occasion) -> Outcome:
        progress = occasion.progress
        roots = replace(self._roots(), library=self._unreached.library.roots())
        census = Census(roots, self._user_code)
        validations = progress.validations - self._validations + bool(occasion.validation_batches)
        interval = Interval(self._reviewed_at, progress.step, validations)
        self._reviewed_at, self._validations = progress.step, progress.validations

        leads = self._holders.leads(census, roots, interval)
        leads += self._workers.leads(census, progress.step, may_read=not progress.ended)
        if occasion.validation_batches:
            leads = [_per_validation_batch(lead, occasion.validation_batches) for lead in leads]
        leads += self._unreached_leads(census, occasion, leads)
        for lead in leads:
            lead.is_excused |= self._options.ignores(lead.key)
        self._files = {lead.key: self._file(lead, progress) for lead in leads if not lead.is_excused}

        outcome = Outcome(has_leads=bool(self._files), wants_attention=self._unreached.is_busy)
        for lead in leads:
            if not lead.is_excused:
                self._judge(lead, occasion, outcome)
        self._judge_unheld(census, occasion, leads, outcome)
        if occasion.is_exhaustive and not leads:
            self._judge_piles(census, occasion, outcome)
        if occasion.pressure:
            self._spend_budget(occasion.pressure, census, occasion, leads, outcome)
        return outcome

    def without_census(self, occasion: Occasion) -> Outcome:
        """The budget holds even when the diagnosis has failed, unless the growth might be an ignored culprit's."""
        pressure = occasion.pressure
        if pressure is None or self._options.ignore or pressure.growth.total < MEASURES[pressure.measure].least_total:
            return Outcome()
        name = pressure.measure
        finding = no_holder_finding(name, pressure.growth, occasion.rising, self._trends, None, (), self._memory.device)
        return Outcome({_unheld_key(name): _over_budget(finding, pressure)})

    def _file(self, lead: Lead, progress: Progress) -> _File:
        known = self._files.get(lead.key)
        return known if known and known.streak is lead.streak else _File(lead.streak, progress.updates)

    def _case(self, lead: Lead) -> Case | None:
        file = self._files[lead.key]
        case = file.case or lead.describe()
        if not lead.streak.is_young:
            file.case = case
        return None if case is None or self._options.ignores(case.finding.culprit) else case

    def _unreached_leads(self, census: Census, occasion: Occasion, leads: Sequence[Lead]) -> list[Lead]:
        live = {
            name: growth
            for name, growth in occasion.rising.items()
            if name == "stale_nodes" or _is_telling(name, occasion.rising)
        }
        if occasion.pressure:
            live[occasion.pressure.measure] = occasion.pressure.growth
        unexplained = not occasion.has_cycles and any(
            not verdicts.explains(leads, name, growth) for name, growth in live.items() if name in MEASURES
        )
        unexplained |= occasion.is_exhaustive and not leads
        if not occasion.progress.ended and (live or unexplained or self._unreached.orphans.growing()):
            urgent = (occasion.is_urgent or occasion.is_exhaustive) and (unexplained or not leads)
            self._unreached.search(census, occasion.progress, live, unexplained, urgent)
        else:
            self._unreached.is_busy = False
        return self._unreached.leads(Scene(census.files, self._timeline, occasion.functions_seen, unexplained))

    def _judge(self, lead: Lead, occasion: Occasion, outcome: Outcome) -> None:
        streak, progress, patience = lead.streak, occasion.progress, self._options.patience
        file, needed = self._files[lead.key], lead.steps_needed(patience)
        if file.is_confirmed or self._will_fit(lead):
            return
        if not streak.has_lasted(needed) and not (occasion.is_post_mortem and streak.last_gain):
            outcome.wants_attention |= streak.is_young and bool(streak.last_gain) and lead.longest_released < 0
            if streak.since + needed > progress.step:
                outcome.next_look = min(outcome.next_look, streak.since + needed)
            return
        if (case := self._case(lead)) is None:
            return
        finding = self._with_process_rate(case.finding, lead, occasion)
        updates = progress.updates - file.updates_at_start
        if streak.has_lasted(needed) and verdicts.graph_is_confirmed(lead, case, progress, patience, updates):
            file.is_confirmed, outcome.findings[lead.key] = True, replace(finding, confirmed=True)
        elif lead.is_in_workers and (pressure := self._worker_pressure(lead, progress, outcome)):
            file.is_confirmed, outcome.findings[lead.key] = True, _over_budget(finding, pressure)
        else:
            outcome.findings[lead.key] = self._suspected(replace(case, finding=finding))
            outcome.longest_pause = max(outcome.longest_pause, streak.pause_allowed)
            if finding.kind == "retained_graph":
                outcome.awaits_epoch_end = True
                if (very_long := streak.since + verdicts.PATIENCES_PER_EPOCH * patience) > progress.step:
                    outcome.next_look = min(outcome.next_look, very_long)

    def _will_fit(self, lead: Lead) -> bool:
        if lead.steps_to_full == math.inf:
            return False
        on_gpu = lead.gpu_rate > 0
        return lead.rate_on(on_gpu) * lead.steps_to_full < (self._memory.headroom(on_gpu) or math.inf)

    def _with_process_rate(self, finding: Finding, lead: Lead, occasion: Occasion) -> Finding:
        """A sole holder of what cannot be weighed, such as figures or images, costs what the heap gains."""
        heap = occasion.rising.get("host_heap")
        is_sole = len(self._files) == 1 and lead.is_underweighed and finding.kind == "host_growth"
        if not (is_sole and heap and heap.rate > 2 * finding.bytes_per_step):
            return finding
        note = f"With the native memory behind it, the heap grows by {units.size(heap.rate)} a step."
        return replace(finding, bytes_per_step=heap.rate, notes=(*finding.notes, note))

    def _worker_pressure(self, lead: Lead, progress: Progress, outcome: Outcome) -> Pressure | None:
        streak, headroom = lead.streak, self._memory.headroom(on_gpu=False)
        limit = self._budget.limit(streak.gained, streak.rate, headroom)
        growth = Growth(streak.rate, streak.gained, streak.since, streak.span)
        pressure = Pressure("anonymous", growth, limit, headroom, self._options.max_growth is None)
        if streak.gained < limit:
            outcome.next_look = min(outcome.next_look, progress.step + 1 + (limit - streak.gained) / streak.rate)
        return pressure if pressure.is_spent(1.0, progress.steps_left) else None

    def _suspected(self, case: Case) -> Finding:
        budget = self._options.max_growth
        note = verdicts.what_would_confirm(case, None if budget is None else units.size(budget))
        return replace(case.finding, notes=(*case.finding.notes, note))

    def _judge_unheld(self, census: Census, occasion: Occasion, leads: Sequence[Lead], outcome: Outcome) -> None:
        progress, patience = occasion.progress, self._options.patience
        for name, growth in occasion.rising.items():
            if not _is_telling(name, occasion.rising) or occasion.has_cycles or verdicts.explains(leads, name, growth):
                continue
            finding, fastest = self._unheld.get(name, (None, growth))
            fastest = growth if growth.rate > fastest.rate else fastest
            self._unheld[name] = finding, fastest
            # A cache that is filling up slows down, and shows only in ever longer windows.
            is_fading = growth.rate < _SLOWEST_SHARE * fastest.rate or growth.span > 4 * fastest.span
            if is_fading or self._trends.workload_grew(growth.since, progress.step):
                continue
            missing = MEASURES[name].least_total - growth.total
            due = max(growth.since + patience, progress.step + missing / growth.rate)
            if due > progress.step:
                outcome.next_look = min(outcome.next_look, max(due, progress.step + patience / 4))
            elif finding or (self._unreached.searches_since(growth.since) >= 2 and not self._unreached.is_busy):
                finding = finding or self._unheld_finding(name, growth, census, occasion)
                self._unheld[name] = finding, fastest
                if not self._options.ignores(finding.culprit):
                    outcome.findings.setdefault(_unheld_key(name), self._suspected(Case(finding)))

    def _judge_piles(self, census: Census, occasion: Occasion, outcome: Outcome) -> None:
        for pile in self._unreached.orphans.growing():
            if pile.streak and pile.streak.has_lasted(2 * self._options.patience) and not outcome.findings:
                growth = Growth(pile.per_step().bytes, 0, pile.streak.since, pile.streak.span)
                finding = self._unheld_finding("host_heap", growth, census, occasion)
                outcome.findings[_unheld_key("host_heap")] = self._suspected(Case(finding))

    def _unheld_finding(self, name: str, growth: Growth, census: Census, occasion: Occasion) -> Finding:
        piles = self._unreached.orphans.growing()
        return no_holder_finding(name, growth, occasion.rising, self._trends, census, piles, self._memory.device)

    def _spend_budget(
        self, pressure: Pressure, census: Census, occasion: Occasion, leads: Sequence[Lead], outcome: Outcome
    ) -> None:
        about, progress = MEASURES[pressure.measure], occasion.progress
        phase = "validation" if occasion.validation_batches else None
        cases = {lead.key: self._case(lead) for lead in leads if not lead.is_excused and not lead.is_in_workers}
        rates = [(lead, _rate(lead, cases.get(lead.key), about.on_gpu)) for lead in leads if not lead.is_in_workers]
        total = sum(rate for _, rate in rates)
        is_solid = pressure.growth.total >= about.least_total or 4 * total >= pressure.growth.rate
        if not is_solid or occasion.has_cycles:
            return
        if total and verdicts.explains([lead for lead, rate in rates if rate], pressure.measure, pressure.growth):
            blamed = [(lead, case, rate) for lead, rate in rates if (case := cases.get(lead.key))]
            share = sum(rate for _, _, rate in blamed) / total
            for lead, case, rate in blamed:
                steps = verdicts.steps_it_may_grow(lead, case, progress, occasion.batches_left)
                if rate >= _BLAMED_SHARE * max(one for _, _, one in blamed) and pressure.is_spent(share, steps):
                    self._files[lead.key].is_confirmed = True
                    finding = replace(case.finding, phase=phase, bytes_per_step=rate) if phase else case.finding
                    outcome.findings[lead.key] = _over_budget(finding, pressure)
        elif not self._trends.workload_grew(pressure.growth.since, progress.step) or phase:
            finding = self._unheld_finding(pressure.measure, pressure.growth, census, occasion)
            if not self._options.ignores(finding.culprit):
                finding = replace(finding, phase=phase or finding.phase)
                outcome.findings[_unheld_key(pressure.measure)] = _over_budget(finding, pressure)


def _is_telling(measure: str, rising: Mapping[str, Growth]) -> bool:
    """What an allocator keeps tells something of its own only while the memory in use is flat."""
    if measure not in MEASURES:
        return False
    about = MEASURES[measure]
    in_use = [
        growth.rate
        for name, growth in rising.items()
        if name in MEASURES and MEASURES[name].live and MEASURES[name].on_gpu == about.on_gpu
    ]
    return about.live or rising[measure].rate > 400 * sum(in_use)


def _unheld_key(measure: str) -> str:
    return "no holder on the GPU" if MEASURES[measure].on_gpu else "no holder on the host"


def _rate(lead: Lead, case: Case | None, on_gpu: bool) -> float:
    if case and case.finding.kind == "retained_graph" and (case.finding.device != "cpu") == on_gpu:
        return case.finding.bytes_per_step
    return max(lead.rate_on(on_gpu), 1.0 * lead.is_underweighed)


def _per_validation_batch(lead: Lead, batches: int) -> Lead:
    scale = lead.streak.last_gain / batches / ((lead.host_rate + lead.gpu_rate) or 1)
    return replace(lead, host_rate=lead.host_rate * scale, gpu_rate=lead.gpu_rate * scale)


def _over_budget(finding: Finding, pressure: Pressure) -> Finding:
    limit = "most of the memory that was free" if pressure.is_default else f"max_growth ({units.size(pressure.limit)})"
    note = f"It has grown by {units.size(pressure.growth.total)}, which is past {limit}."
    return replace(finding, confirmed=True, notes=(*finding.notes, note))
