"""A review: take a census, gather the leads, and judge them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Callable

from gradleak.detect.budget import Budget, Pressure, steps_to_oom
from gradleak.detect.progress import Progress
from gradleak.detect.streak import Interval, Streak
from gradleak.detect.timeline import Timeline
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES, Trends
from gradleak.diagnose import unheld, verdicts
from gradleak.diagnose.census import Census, Roots
from gradleak.diagnose.holders import Holders
from gradleak.diagnose.lead import Case, Lead
from gradleak.diagnose.native_loops import Scene
from gradleak.diagnose.occasion import Occasion, Outcome
from gradleak.diagnose.unreached import Unreached
from gradleak.diagnose.user_code import UserCode
from gradleak.diagnose.worker_watch import WorkerWatch
from gradleak.measure.memory import Memory
from gradleak.options import Options
from gradleak.report import units
from gradleak.report.finding import Finding

# Leads that account for less of a measure than this leave room for a second cause.
_WHOLE_SHARE = 0.6
_SEARCHED_SHARE = 0.4


@dataclass
class _File:
    """What is remembered about a lead while its streak lasts."""

    streak: Streak
    updates_at_start: int
    epoch_seen_at: float = math.inf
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
        self._holders = Holders(options, timeline, trends)
        self._workers = WorkerWatch(options.patience)
        self._unreached = Unreached(self._user_code, options.patience, trends)
        self._unheld = unheld.Unheld(options.patience, trends, self._unreached, memory)
        self._files: dict[str, _File] = {}
        self._reviewed_at = self._validations = 0
        self._has_seen_growth = False

    def census(self, every_graph: bool = False) -> Census:
        return Census(self._roots(), self._user_code, every_graph)

    def review(self, occasion: Occasion) -> Outcome:
        progress = occasion.progress
        roots = replace(self._roots(), library=self._unreached.library.roots())
        self._has_seen_growth |= bool(occasion.rising or self._files or occasion.is_urgent or occasion.is_post_mortem)
        census = Census(roots, self._user_code, is_light=not self._has_seen_growth)
        validations = progress.validations - self._validations + bool(occasion.validation_batches)
        interval = Interval(self._reviewed_at, progress.step, validations)
        self._reviewed_at, self._validations = progress.step, progress.validations

        leads = self._holders.leads(census, roots, interval, self._unreached.growth_began)
        if occasion.validation_batches:
            leads = [_per_validation_batch(lead, occasion.validation_batches) for lead in leads]
        leads += self._workers.leads(census, progress.step, may_read=not progress.ended)
        leads += self._unreached_leads(census, occasion, leads)
        self._files = {lead.key: self._file(lead, progress) for lead in leads if not lead.is_excused}

        outcome = Outcome(has_leads=bool(self._files), wants_attention=self._unreached.is_busy)
        for lead in leads:
            if not lead.is_excused:
                self._judge(lead, occasion, outcome)
        for finding in self._unheld.suspects(census, occasion, leads, self._holders.accounts, outcome):
            if not self._options.ignores(finding.culprit):
                outcome.findings.setdefault(
                    unheld.key_of(finding), verdicts.suspected(finding, self._options.max_growth)
                )
        if occasion.pressure:
            self._spend_budget(occasion.pressure, census, occasion, leads, outcome)
        return outcome

    def without_census(self, occasion: Occasion) -> Outcome:
        """The budget holds even when the diagnosis has failed, unless the growth might be an ignored culprit's."""
        outcome = Outcome()
        if occasion.pressure and not self._options.ignore:
            self._blame_no_one(occasion.pressure, None, occasion, outcome)
        return outcome

    def _file(self, lead: Lead, progress: Progress) -> _File:
        known = self._files.get(lead.key)
        return known if known and known.streak is lead.streak else _File(lead.streak, progress.updates)

    def _case(self, lead: Lead) -> Case | None:
        if lead.is_excused:
            return None
        file = self._files[lead.key]
        case = file.case or lead.describe()
        if not lead.streak.is_young:
            file.case = case
        return None if case is None or self._options.ignores(case.finding.culprit) else case

    def _unreached_leads(self, census: Census, occasion: Occasion, leads: Sequence[Lead]) -> list[Lead]:
        # A search takes a tenth of a second, and the interpreter's own warm-up is not worth one.
        growths = {
            name: growth
            for name, growth in verdicts.telling(occasion.rising).items()
            if growth.total >= _SEARCHED_SHARE * MEASURES[name].least_total
        }
        if occasion.pressure:
            growths[occasion.pressure.measure] = occasion.pressure.growth
        known = [verdicts.weighed(one, self._file(one, occasion.progress).case) for one in leads]
        unexplained = (occasion.is_exhaustive and not leads) or any(
            not occasion.has_cycles and not verdicts.explains(known, name, growth, _WHOLE_SHARE)
            for name, growth in growths.items()
        )
        if not occasion.has_cycles and not any(lead.is_underweighed for lead in leads):
            tensors = occasion.rising.get("tensors")
            unexplained |= "stale_nodes" in occasion.rising
            unexplained |= bool(tensors and sum(lead.tensor_rate for lead in leads) < _WHOLE_SHARE * tensors.rate)
        # A proven leak may hide a smaller one.
        has_leak = occasion.has_cycles or any(
            not one.is_excused and one.streak.has_lasted(1.5 * one.steps_needed(self._options.patience))
            for one in leads
        )
        is_under_way = self._unreached.is_half_done or self._unreached.orphans.growing()
        if occasion.progress.ended or not (unexplained or (has_leak and "tensors" in occasion.rising) or is_under_way):
            self._unreached.is_busy = False
        else:
            urgent = unexplained and (occasion.is_urgent or occasion.is_exhaustive)
            growths = {**occasion.rising, **growths}
            self._unreached.search(census, occasion.progress, growths, unexplained, urgent)
            self._workers.skip_to_now()
        return self._unreached.leads(Scene(census.files, self._timeline, occasion.functions_seen, unexplained))

    def _judge(self, lead: Lead, occasion: Occasion, outcome: Outcome) -> None:
        streak, progress, patience = lead.streak, occasion.progress, self._options.patience
        file, needed = self._files[lead.key], lead.steps_needed(patience)
        if file.is_confirmed:
            return
        pressure = None if occasion.validation_batches else self._own_pressure(lead, progress, outcome)
        if not pressure and self._will_fit(lead):
            return
        rests_until = streak.last_rise + streak.pause_allowed
        if occasion.rising and not streak.last_gain and rests_until > progress.step:
            # If it has filled up, whatever still grows then is something else.
            outcome.look_at(rests_until)
        if progress.last_epoch_end >= streak.first_seen:
            file.epoch_seen_at = min(file.epoch_seen_at, progress.step)
        has_lasted = streak.has_lasted(needed)
        if not (has_lasted or pressure or (occasion.is_post_mortem and streak.last_gain and streak.rises > 1)):
            if lead.longest_released < 0:
                outcome.wants_attention |= streak.is_young and bool(streak.last_gain)
                outcome.watches_validation |= streak.phase == "validation"
            if streak.since + needed > progress.step:
                outcome.look_at(streak.since + needed)
            return
        if (case := self._case(lead)) is None:
            return
        finding = self._with_process_rate(case.finding, lead, occasion)
        updates = progress.updates - file.updates_at_start
        if pressure or (
            has_lasted and verdicts.graph_is_confirmed(lead, case, progress, patience, updates, file.epoch_seen_at)
        ):
            file.is_confirmed = True
            confirmed = verdicts.over_budget(finding, pressure) if pressure else replace(finding, confirmed=True)
            outcome.findings[lead.key] = confirmed
            return
        longest_wait = verdicts.PATIENCES_PER_EPOCH * patience
        if not occasion.is_post_mortem:
            rule = verdicts.graph_rule(case, progress, patience)
            finding = verdicts.suspected(finding, self._options.max_growth, rule)
        outcome.findings[lead.key] = finding
        outcome.longest_pause = max(outcome.longest_pause, streak.pause_allowed)
        if finding.kind == "retained_graph":
            outcome.awaits_epoch_end |= file.epoch_seen_at == math.inf
            if file.epoch_seen_at == progress.step:
                outcome.look_at(progress.step + 1)
            if streak.since + longest_wait > progress.step:
                outcome.look_at(streak.since + longest_wait)

    def _will_fit(self, lead: Lead) -> bool:
        if lead.steps_to_full == math.inf:
            return False
        on_gpu = lead.gpu_rate > 0
        return lead.rate_on(on_gpu) * lead.steps_to_full < (self._memory.headroom(on_gpu) or math.inf)

    def _with_process_rate(self, finding: Finding, lead: Lead, occasion: Occasion) -> Finding:
        """A sole holder on the host answers for what it costs beyond its own weight."""
        others = [file for key, file in self._files.items() if key != lead.key and not file.streak.is_young]
        if others or finding.device != "cpu" or lead.is_in_workers:
            return finding
        heap, resident = occasion.rising.get("host_heap"), occasion.rising.get("anonymous")
        if heap and lead.is_underweighed and finding.kind == "host_growth" and heap.rate > 2 * finding.bytes_per_step:
            note = f"With the native memory behind it, the heap grows by {units.size(heap.rate)} a step."
            finding = replace(finding, bytes_per_step=heap.rate, notes=(*finding.notes, note))
        if resident and resident.rate > 4 * max(finding.bytes_per_step, heap.rate if heap else 0):
            note = f"Resident memory grows faster, by {units.size(resident.rate)} a step, as the heap fragments."
            steps = steps_to_oom(self._memory.headroom(on_gpu=False), resident.rate)
            finding = replace(finding, steps_to_oom=steps, notes=(*finding.notes, note))
        return finding

    def _own_pressure(self, lead: Lead, progress: Progress, outcome: Outcome) -> Pressure | None:
        """The budget by the lead's own figures: no measure shows workers, or a holder that reuses a fragmented heap."""
        streak, rate, is_default = lead.streak, max(lead.host_rate, lead.gpu_rate), self._options.max_growth is None
        if (is_default and not lead.is_in_workers) or not streak.last_gain or rate <= 0 or progress.ended:
            return None
        grown, headroom = rate * streak.span, self._memory.headroom(on_gpu=False)
        limit = self._budget.limit(grown, rate, headroom)
        if grown < limit or streak.is_young:
            outcome.look_at(progress.step + max(2, (limit - grown) / rate))
            return None
        pressure = Pressure("anonymous", Growth(rate, grown, streak.since, streak.span), limit, headroom, is_default)
        return pressure if pressure.is_spent(1.0, progress.steps_left) else None

    def _spend_budget(
        self, pressure: Pressure, census: Census, occasion: Occasion, leads: Sequence[Lead], outcome: Outcome
    ) -> None:
        about, growth = MEASURES[pressure.measure], pressure.growth
        growing = [one for one in leads if not one.is_in_workers and (one.streak.last_gain or not one.streak.is_young)]
        suspects = [(verdicts.weighed(lead, case), case) for lead, case in zip(growing, map(self._case, growing))]
        known = [lead for lead, _ in suspects]
        if not verdicts.explains(known, pressure.measure, growth):
            # A holder that has since filled up is no lead any more, but its part of the growth is still its own.
            if occasion.validation_batches or not self._holders.accounts.cover(growth, about.on_gpu):
                self._blame_no_one(pressure, census, occasion, outcome)
            return
        if growth.total < about.least_total and 4 * sum(lead.rate_on(about.on_gpu) for lead in known) < growth.rate:
            return  # Little of it is the holders', and the rest could be an allocator warming up.
        for lead, case in verdicts.overspenders(pressure, suspects, occasion.progress, occasion.batches_left):
            finding = case.finding
            if occasion.validation_batches:
                finding = replace(finding, phase="validation", bytes_per_step=lead.rate_on(about.on_gpu))
            self._files[lead.key].is_confirmed = True
            outcome.findings[lead.key] = verdicts.over_budget(finding, pressure)

    def _blame_no_one(self, pressure: Pressure, census: Census | None, occasion: Occasion, outcome: Outcome) -> None:
        growth, in_validation = pressure.growth, bool(occasion.validation_batches)
        if occasion.has_cycles or growth.total < MEASURES[pressure.measure].least_total:
            return
        if not in_validation and self._trends.workload_grew(growth.since, occasion.progress.step):
            return
        if not in_validation and not pressure.is_default and self._trends.is_first_touch(pressure.measure, growth):
            return
        finding = self._unheld.describe(pressure.measure, growth, census, occasion)
        if not self._options.ignores(finding.culprit):
            finding = replace(finding, phase="validation") if in_validation else finding
            outcome.findings[unheld.key_of(finding)] = verdicts.over_budget(finding, pressure)


def _per_validation_batch(lead: Lead, batches: int) -> Lead:
    """No training step has passed, so the lead's own rates mean nothing."""
    scale = lead.streak.last_gain / batches / ((lead.host_rate + lead.gpu_rate) or 1)
    return replace(lead, host_rate=lead.host_rate * scale, gpu_rate=lead.gpu_rate * scale)
