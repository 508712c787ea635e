"""Turns the evidence on an out-of-memory error into a `Cause`, in JSON's own types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradleak.oom.causes import Evidence, Kind
from gradleak.oom.growth import Leak
from gradleak.oom.remedies import Remedy
from gradleak.oom.step.batches import Batch
from gradleak.report.cause import Cause

_OF_A_FINDING = ("summary", "culprit", "kind", "location", "source", "fix")


def cause_from(kind: Kind, evidence: Evidence, remedies: Sequence[Remedy]) -> Cause:
    pool = evidence.pool
    facts = {
        "steps": evidence.run.steps,
        "phase": evidence.run.phase,
        "trainer": evidence.settings.trainer,
        **_of_the_step(evidence),
        **_of_the_device(evidence),
        **_of_the_holders(evidence),
        "leak": evidence.leak and _of_the_leak(evidence.leak),
        "lacking": _lacking(kind, evidence),
        "is_lower_bound": evidence.need.is_lower_bound,
        "is_extrapolated": evidence.need.is_extrapolated,
        "remedies": [{"id": remedy.id, "saves": round(remedy.saves), **remedy.facts} for remedy in remedies],
    }
    is_guess = kind is Kind.UNKNOWN or (kind is Kind.OTHER_PROCESS and not pool.are_others_known)
    return Cause(kind.name.lower(), pool.device, not is_guess, facts)


def _of_the_step(evidence: Evidence) -> dict[str, Any]:
    failure = evidence.failure
    module = failure.running[-1] if failure.running else None
    return {
        "stage": failure.stage,
        "is_before_any_step": evidence.is_before_any_step,
        "module": module,
        "module_class": None if module is None else failure.layers[module].kind,
        "location": failure.line.location if failure.line else None,
        "source": failure.line.text if failure.line else None,
        "batch": _shapes(failure.batch),
        "batch_name": failure.batch_name,
        "usual_batch": _shapes(evidence.usual_batch),
        "parts": dict(failure.parts),
        "weights": failure.weights,
        "gathered": evidence.gathered,
        "usual_activations": evidence.usual_activations,
        "optimizer": failure.optimizer,
        "optimizer_state": failure.full_state,
    }


def _of_the_device(evidence: Evidence) -> dict[str, Any]:
    pool = evidence.pool
    # The host's figure is read after the error has freed the temporaries, and may then be more than was asked for.
    is_free_known = pool.is_gpu or (pool.free or 0) < (pool.asked or 0)
    return {
        "memory": pool.title or pool.device,
        "asked": pool.asked,
        "free": pool.free if is_free_known else None,
        "total": pool.total,
        "within_reach": pool.within_reach,
        "allowed": pool.allowed,
        "cached": pool.cached,
        "outside_torch": pool.outside,
        "outside_torch_gain": evidence.outside_gain,
        "others": pool.others,
        "are_others_known": pool.are_others_known,
    }


def _of_the_holders(evidence: Evidence) -> dict[str, Any]:
    held = evidence.held
    row = held.collection
    return {
        "holders": [list(pair) for pair in held.largest(sum(evidence.failure.parts.values()))],
        "collection": row and {"path": row.path, "bytes": row.bytes, "description": row.description},
        "leftovers": [leftover._asdict() for leftover in held.leftovers if not leftover.may_be_needed],
    }


def _of_the_leak(leak: Leak) -> dict[str, Any]:
    return {
        "bytes": round(leak.bytes),
        "bytes_per_step": round(leak.rate),
        "measure": leak.title,
        "since": leak.since,
        "finding": leak.finding and {name: getattr(leak.finding, name) for name in _OF_A_FINDING},
    }


def _lacking(kind: Kind, evidence: Evidence) -> int | None:
    need = evidence.need
    is_no_step = kind in (Kind.GRAPHS_IN_EVALUATION, Kind.GATHERED_LOGITS, Kind.WEIGHTS, Kind.COLLECTION)
    if need.room is None or need.fits or is_no_step or evidence.is_before_any_step:
        return None
    return need.total - need.room


def _shapes(batch: Batch) -> dict[str, list[int]]:
    return {label: list(shape) for label, shape in batch.items()}
