"""The rules for judging a suspect. A trend says when to look; only evidence, or a spent budget, halts a run."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradleak.detect.budget import Pressure
from gradleak.detect.progress import Progress
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES
from gradleak.diagnose.suspect import Diagnosis, Suspect
from gradleak.report import units
from gradleak.report.finding import Finding

PATIENCES_PER_EPOCH = 10
"""Stands in for an epoch of unknown length, and for a window that the source seems to trim."""
_EXPLAINING_SHARE = 0.25
_BLAMED_SHARE = 0.2
# Small tensors between large ones can make resident memory grow this many times faster than they do.
_MOST_FRAGMENTATION = 400


def graph_is_confirmed(
    suspect: Suspect, diagnosis: Diagnosis, progress: Progress, patience: int, updates_seen: int, epoch_seen_at: float
) -> bool:
    """`epoch_seen_at` is the step of the first review after an epoch's end that the suspect outlived."""
    streak = suspect.streak
    # Until there have been updates, the graphs may all be waiting for one backward.
    if diagnosis.finding.kind != "retained_graph" or not streak.last_gain or updates_seen < 2:
        return False
    if diagnosis.is_unreachable:
        return True
    very_long = streak.span >= PATIENCES_PER_EPOCH * patience
    if suspect.steps_to_full < math.inf or (diagnosis.is_trimmed and not very_long):
        return False
    # It must go on growing in the new epoch: a cache with a slot for each batch is full by then.
    if streak.last_rise > epoch_seen_at:
        return True
    return very_long and progress.epoch_steps_left == math.inf and not diagnosis.is_cleared_each_epoch


def telling(rising: Mapping[str, Growth]) -> dict[str, Growth]:
    """What an allocator keeps says something of its own only while the memory in use is all but flat."""
    known = {name: growth for name, growth in rising.items() if name in MEASURES}
    in_use = {False: 0.0, True: 0.0}
    for name, growth in known.items():
        in_use[MEASURES[name].on_gpu] += growth.rate * MEASURES[name].live
    return {
        name: growth
        for name, growth in known.items()
        if MEASURES[name].live or growth.rate > _MOST_FRAGMENTATION * in_use[MEASURES[name].on_gpu]
    }


def explains(suspects: Sequence[Suspect], measure: str, growth: Growth, share: float = _EXPLAINING_SHARE) -> bool:
    """Whether the suspects account for a measure's growth."""
    if measure == "gpu_outside":
        return False  # Suspects are weighed by their tensors, which are all inside the allocator.
    about = MEASURES[measure]
    local = [suspect for suspect in suspects if not suspect.is_in_workers]
    rate = sum(suspect.rate_on(about.on_gpu) for suspect in local)
    if rate >= share * growth.rate or any(suspect.is_underweighed for suspect in local):
        return True
    return not about.live and rate * _MOST_FRAGMENTATION >= growth.rate


def weighed(suspect: Suspect, diagnosis: Diagnosis | None) -> Suspect:
    """The lead with the rates of its graph, once that has been walked."""
    if diagnosis is None or not diagnosis.is_weighed:
        return suspect
    size, on_host = diagnosis.finding.bytes_per_step, diagnosis.finding.device == "cpu"
    if on_host:
        return replace(suspect, host_rate=size, is_underweighed=False)
    return replace(suspect, gpu_rate=size, host_rate=suspect.host_rate + diagnosis.host_rate, is_underweighed=False)


def overspenders(
    pressure: Pressure, candidates: Sequence[tuple[Suspect, Diagnosis | None]], progress: Progress, steps_left: float
) -> list[tuple[Suspect, Diagnosis]]:
    """Who has spent the budget. A suspect without a diagnosis is excused, and its share does not count."""
    on_gpu = MEASURES[pressure.measure].on_gpu
    rates = [max(suspect.rate_on(on_gpu), suspect.is_underweighed) for suspect, _ in candidates]
    blamed = [(suspect, diagnosis, rate) for (suspect, diagnosis), rate in zip(candidates, rates) if diagnosis and rate]
    if not blamed:
        return []
    share, fastest = sum(rate for _, _, rate in blamed) / sum(rates), max(rate for _, _, rate in blamed)
    return [
        (suspect, diagnosis)
        for suspect, diagnosis, rate in blamed
        if rate >= _BLAMED_SHARE * fastest
        and pressure.is_spent(share, min(steps_left, _horizon(suspect, diagnosis, progress)))
    ]


def _horizon(suspect: Suspect, diagnosis: Diagnosis, progress: Progress) -> float:
    lets_go = diagnosis.is_cleared_each_epoch or suspect.longest_released >= 0
    return min(suspect.steps_to_full, progress.epoch_steps_left if lets_go else math.inf)


def suspected(finding: Finding, max_growth: int | None, graph_rule: str = "") -> Finding:
    """`graph_rule` is what would confirm a holder of graphs."""
    budget = f"it grows past {units.size(max_growth)}" if max_growth else "it is about to exhaust memory"
    condition = f"the graphs are still held after {graph_rule}, or {budget}" if graph_rule else budget
    note = f"Only suspected. It is confirmed if {condition}, and withdrawn if it levels off."
    return replace(finding, notes=(*finding.notes, note))


def graph_rule(diagnosis: Diagnosis, progress: Progress, patience: int) -> str:
    if diagnosis.finding.kind != "retained_graph":
        return ""
    wait = f"{PATIENCES_PER_EPOCH * patience:,} batches"
    if progress.epoch_steps_left == math.inf and not diagnosis.is_cleared_each_epoch:
        return wait
    return f"an epoch's end and {wait} (the source may bound it)" if diagnosis.is_trimmed else "an epoch's end"


def over_budget(finding: Finding, pressure: Pressure) -> Finding:
    limit = "most of the memory that was free" if pressure.is_default else f"max_growth ({units.size(pressure.limit)})"
    note = f"Memory has grown by {units.size(pressure.growth.total)}, which is past {limit}."
    return replace(finding, confirmed=True, notes=(*finding.notes, note))
