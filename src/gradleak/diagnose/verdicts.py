"""The rules by which a lead is confirmed. A trend says when to look; only evidence, or a spent budget, halts a run."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradleak.detect.progress import Progress
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES
from gradleak.diagnose.lead import Case, Lead

PATIENCES_PER_EPOCH = 10
"""Stands in for an epoch of unknown length, and for a window that the source seems to trim."""
_EXPLAINING_SHARE = 0.25
# Small tensors between large ones can make resident memory grow this many times faster than they do.
_MOST_FRAGMENTATION = 400


def graph_is_confirmed(lead: Lead, case: Case, progress: Progress, patience: int, updates_seen: int) -> bool:
    streak = lead.streak
    # Until there have been updates, the graphs may all be waiting for one backward.
    if case.finding.kind != "retained_graph" or not streak.last_gain or updates_seen < 2:
        return False
    if case.is_unreachable:
        return True
    very_long = streak.span >= PATIENCES_PER_EPOCH * patience
    if lead.steps_to_full < math.inf or (case.is_trimmed and not very_long):
        return False
    if progress.last_epoch_end >= streak.first_seen:
        return True
    return very_long and progress.epoch_steps_left == math.inf and not case.is_cleared_each_epoch


def what_would_confirm(case: Case, max_growth: str | None) -> str:
    budget = f"it grows past {max_growth}" if max_growth else "it is about to exhaust memory"
    if case.finding.kind == "retained_graph":
        budget = f"the graphs are still held after an epoch's end, or {budget}"
    return f"Only suspected: it is confirmed if {budget}, and withdrawn if it levels off or is released."


def explains(leads: Sequence[Lead], measure: str, growth: Growth) -> bool:
    """Whether the leads account for a measure's growth."""
    about = MEASURES[measure]
    local = [lead for lead in leads if not lead.is_in_workers]
    rate = sum(lead.rate_on(about.on_gpu) for lead in local)
    if rate >= _EXPLAINING_SHARE * growth.rate or any(lead.is_underweighed for lead in local):
        return True
    return not about.live and rate * _MOST_FRAGMENTATION >= growth.rate


def steps_it_may_grow(lead: Lead, case: Case, progress: Progress, steps_left: float) -> float:
    lets_go = case.is_cleared_each_epoch or lead.longest_released >= 0
    return min(steps_left, lead.steps_to_full, progress.epoch_steps_left if lets_go else math.inf)
