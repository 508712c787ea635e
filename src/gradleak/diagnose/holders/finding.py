"""Puts a growing holder into words: its path, the line that fills it, and the fix for its mechanism."""

from __future__ import annotations

import types

from gradleak import torch_private
from gradleak.diagnose.graph_cost import GraphCost, describe_cost
from gradleak.diagnose.holder_limits import Limits
from gradleak.diagnose.holder_source import origin_of
from gradleak.diagnose.holders.advice import graph_fix, growth_advice
from gradleak.diagnose.holders.holder import Holder, is_metric
from gradleak.diagnose.suspect import Diagnosis
from gradleak.heap import objects
from gradleak.heap.census import Census
from gradleak.report import units
from gradleak.report.finding import Finding


def holder_diagnosis(holder: Holder, cost: GraphCost | None, census: Census) -> Diagnosis:
    origin = origin_of(holder, census, has_graphs=cost is not None)
    site, limits = origin.site, Limits(holder, origin, census)
    rate = holder.rate
    gpu_bytes = rate.gpu_bytes + (cost.gpu_bytes if cost else 0)
    device = (census.sizer.gpu or (cost and cost.gpu) or "cpu") if gpu_bytes > 0 else "cpu"
    own_bytes = rate.host_bytes if device == "cpu" else rate.gpu_bytes
    when = " during validation" if holder.phase == "validation" else ""
    if cost is not None:
        kind, summary = "retained_graph", f"{holder.culprit} keeps the graphs of finished steps{when}"
        notes, fix = [describe_cost(cost, own_bytes)], graph_fix(holder, cost)
        chain: tuple[str, ...] = (
            holder.culprit,
            *_state_name(holder),
            "grad_fn",
            "every earlier step" if holder.is_chain else "each step's graph",
        )
    else:
        in_tensors = rate.tensors > 0 or rate.cpu_bytes + rate.gpu_bytes > 0
        kind, summary = "tensor_growth" if in_tensors else "host_growth", f"{holder.culprit} keeps growing{when}"
        count = f" in {units.counted(rate.tensors, 'tensor')}" if rate.tensors > 0 else ""
        notes = [f"Each step adds {units.size(own_bytes)}{count} on {device}."]
        if when:
            notes[0] += " That is its gain in validation, spread over the training steps."
        note, fix = growth_advice(holder)
        notes += [note] * bool(note)
        chain = (holder.culprit, *_state_name(holder), _contents(holder))
    finding = Finding(
        kind=kind,
        culprit=holder.culprit,
        summary=summary,
        chain=chain,
        location=site.location if site else None,
        source=site.text if site else None,
        device=device,
        phase=holder.phase,
        bytes_per_step=(gpu_bytes if device != "cpu" else own_bytes + (cost.host_bytes if cost else 0)),
        nodes_per_step=(cost.nodes if cost.spans_steps else max(rate.graphs, 1.0)) if cost else 0.0,
        notes=(*notes, *_context(holder)),
        fix=fix,
    )
    return Diagnosis(
        finding,
        is_weighed=bool(cost and cost.spans_steps and torch_private.shows_saved_tensors()),
        host_rate=cost.host_bytes if cost else 0.0,
        is_trimmed=cost is not None and limits.seems_bounded(),
        is_cleared_each_epoch=limits.is_cleared_each_epoch(),
    )


def _state_name(holder: Holder) -> list[str]:
    """A metric is reset as a whole, and so is the culprit. This is the part of it that grows."""
    inner = holder.places[0]
    is_state = is_metric(holder.place) and inner is not holder.place
    return [inner.path.removeprefix(f"{holder.culprit}.")] if is_state else []


def _contents(holder: Holder) -> str:
    place = holder.places[0]
    if holder.is_pyplot:
        return "ever more open Figures"
    if not place.items:
        return "ever more attributes" if holder.stem else f"a growing {objects.name_of(type(place.obj))}"
    return f"ever more items of type {objects.name_of(type(place.newest))}"


def _context(holder: Holder) -> list[str]:
    """What the path alone does not tell."""
    notes = []
    for place in holder.place.ancestry():
        owner = place.parent.obj if place.parent else None
        if type(owner) is types.FunctionType and place.name and not place.path.endswith(place.name):
            notes.append(f"That is the variable {place.name} of the function {owner.__qualname__}.")
            break
        if place.parent is None and place is not holder.place and place.path.endswith("]"):
            notes.append(f"{place.path} is the {objects.name_of(type(place.obj))}.")
    if type(holder.place.obj) is types.GeneratorType:
        notes.append(f"That is the generator {holder.place.obj.__qualname__}, and one of its variables grows.")
    others = [place.path for place in holder.places if not place.path.startswith(holder.place.path)]
    if others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        notes.append(f"The figures include {others[0]}{more}, with the same cause.")
    return notes
