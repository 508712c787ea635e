"""One cause of growth."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from gradleak.report import text

KINDS = ("function_cycle", "retained_graph", "tensor_growth", "host_growth")


@dataclass(frozen=True)
class Finding:
    """What leaks, where, how fast, and how to fix it. `str()` gives the whole diagnosis."""

    kind: str
    culprit: str
    confirmed: bool = False
    step: int = 0
    """Batches finished when it reached its present state."""
    ranks: tuple[int, ...] = (0,)
    device: str = "cpu"
    phase: str = "training"
    location: str | None = None
    bytes_per_step: float = 0.0
    nodes_per_step: float = 0.0
    steps_to_oom: int | None = None
    seconds_to_oom: float | None = None
    repaired: bool = False
    fix: str = ""
    summary: str = ""
    chain: tuple[str, ...] = ()
    """Who holds whom. It is a cycle if it ends where it starts."""
    source: str | None = None
    """The line at `location`."""
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        return text.diagnosis(self)


def calls_for_action(finding: Finding) -> bool:
    return finding.confirmed and not finding.repaired


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    def severity(finding: Finding) -> tuple[bool, bool, float, float]:
        steps = math.inf if finding.steps_to_oom is None else finding.steps_to_oom
        return finding.repaired, not finding.confirmed, steps, -finding.bytes_per_step

    return sorted(findings, key=severity)


def merged(by_rank: Iterable[Iterable[Finding]]) -> list[Finding]:
    """One finding for each cause, with the figures of its worst rank and the numbers of all that have it."""
    causes: dict[tuple[str, str], Finding] = {}
    for finding in worst_first(replace(one, ranks=(rank,)) for rank, local in enumerate(by_rank) for one in local):
        worst = causes.setdefault((finding.kind, finding.culprit), finding)
        causes[finding.kind, finding.culprit] = replace(worst, ranks=tuple(sorted({*worst.ranks, *finding.ranks})))
    return list(causes.values())
