"""Puts a Leak into words. This is the last stage: nothing reads the words back."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from gradleak.detect.trends import MEASURES
from gradleak.explain.fixed_line import fixed_line
from gradleak.explain.fixes import fix_for
from gradleak.explain.leak import CYCLES_THROUGH_CPP, Cause, Leak, Owner
from gradleak.options import Options
from gradleak.report import units
from gradleak.report.finding import HOST, Finding
from gradleak.trace.lines import Line

_MOST_PLACES = 4
_MOST_FIELDS = 3
_SUMMARIES = {
    Cause.FUNCTION_CYCLE: "{name} leaks its graph on every {unit}",
    Cause.GRADIENT_HOOK: "The gradient hook {name} holds the tensor that it is registered on",
    Cause.CREATE_GRAPH: "backward(create_graph=True) ties each {unit}'s leaf to its own gradient",
    Cause.PACK_HOOK: "The pack hook {name} keeps the tensor that it is given, on a branch that gets no backward",
    Cause.WRITE_OVER_VIEW: "An in-place write goes over a view that the graph has saved, and no backward frees it",
    Cause.AUTOCAST_CACHE: "An autocast region stays open across {unit}s, and its cache keeps every leaf that it casts",
    Cause.SETUP_CONTEXT: "{name}.setup_context returns a value, and this torch never frees it",
    Cause.PYTHON_CYCLE: "Each {unit} leaves {name} in a reference cycle, which pins tensors until a collection",
    Cause.HELD_BY_C: "No variable leads to what piles up: {culprit}",
    Cause.NATIVE_LINE: "One line leaks native memory{where}",
    Cause.PROFILER: "A running torch profiler keeps growing",
    Cause.COPIED_PAGES: "Loader workers copy {culprit} as they read it",
    Cause.NO_HOLDER: "Memory grows{where}, and no holder was found",
}


class Forecast(NamedTuple):
    steps: int | None = None
    """Until the first resource runs out, from the step that the figures are for."""
    seconds: float | None = None
    resource: str | None = None
    steps_left: int | None = None
    """Of the run, where its end is known."""


def finding_for(leak: Leak, options: Options, unit: str = "step", forecast: Forecast = Forecast()) -> Finding:  # noqa: B008
    """`unit` is what the rates are for: "step", "call" or "run"."""
    fix, origin = fix_for(leak), leak.origin
    action = fix.action
    if leak.bulk and leak.cause is Cause.HOLDER and leak.holder.backward_ran:
        action += f" Backward does not free {leak.bulk}: pass it to ctx.save_for_backward() too."
    notes = (_cost(leak, unit), *_evidence(leak, unit), fix.reason, *_state(leak, options, unit))
    others = [other.line for other in leak.origins[1:]][: _MOST_PLACES - 2]
    callers = origin.callers[: _MOST_PLACES - 1 - len(others)] if origin else []
    since_confirmed = (leak.measured_at or leak.step) - leak.step if leak.is_confirmed else 0
    return Finding(
        kind=leak.kind,
        culprit=leak.culprit,
        confirmed=leak.is_confirmed,
        step=leak.step,
        device=leak.device,
        phase=leak.phase,
        location=origin.line.location if origin else None,
        source=origin.line.text if origin else None,
        callers=tuple(map(_shown, callers)),
        other_lines=tuple(map(_shown, others)),
        is_line_certain=origin is None or origin.is_certain,
        bytes_per_step=leak.bytes_per_step,
        nodes_per_step=leak.nodes_per_step,
        bytes_so_far=leak.bytes_so_far,
        steps_to_oom=None if forecast.steps is None else forecast.steps + since_confirmed,
        seconds_to_oom=forecast.seconds,
        steps_left=forecast.steps_left,
        limit=_limit(forecast.resource, leak.device),
        began_at=leak.began_at,
        suspected_at=leak.suspected_at,
        measured_at=leak.measured_at,
        repaired=leak.is_repaired,
        is_released=leak.is_released,
        is_urgent=leak.is_urgent,
        summary=_summary(leak, unit),
        chain=_chain(leak, unit),
        notes=tuple(filter(None, notes)),
        fix=action,
        fix_id=fix.id,
        fixed_source=fixed_line(leak, fix.id),
    )


def _shown(line: Line) -> str:
    return f"{line.location}    {line.text}".rstrip()


def _limit(resource: str | None, device: str) -> str | None:
    if resource in (None, device):
        return None
    return "host memory" if resource == HOST else resource


def _summary(leak: Leak, unit: str) -> str:
    where = " inside the loader workers" if leak.in_workers else ""
    if leak.cause is Cause.HELD_BY_C and leak.measures.has_weights:
        return "Old models stay alive, and no variable leads to them"
    if leak.cause is not Cause.HOLDER:
        return _SUMMARIES[leak.cause].format(name=leak.name, culprit=leak.culprit, unit=unit, where=where)
    if leak.is_released:
        return f"{leak.culprit} grew and was released"
    if leak.has_unused_graphs:
        return f"{leak.culprit} keeps graphs that no backward uses"
    if leak.holder.model:
        return f"{leak.culprit} keeps old {leak.holder.model} models alive"
    when = " during validation" if leak.phase == "validation" and leak.culprit.startswith("pl_module") else ""
    if leak.holder.has_graph:
        return f"{leak.culprit} keeps the graphs of finished {unit}s{when}"
    return f"{leak.culprit} keeps growing{when}{where}"


def _chain(leak: Leak, unit: str) -> tuple[str, ...]:
    holder = leak.holder
    if leak.cause is not Cause.HOLDER:
        return leak.chain
    if holder.model and not leak.has_unused_graphs:
        return (*leak.chain, f"every earlier {holder.model}")
    if holder.has_graph:
        return (*leak.chain, "grad_fn", f"every earlier {unit}" if holder.is_chain else f"each {unit}'s graph")
    if holder.item_type is None:
        return leak.chain
    return (
        *leak.chain,
        f"ever more items of type {holder.item_type}" if holder.items else f"a growing {holder.item_type}",
    )


def _cost(leak: Leak, unit: str) -> str:
    size = ("at least " if leak.is_lower_bound else "") + units.size(leak.bytes_per_step)
    if leak.in_workers:
        return f"The workers' private memory grows by {size} a {unit}. The main process does not show it."
    if leak.cause in (Cause.NO_HOLDER, Cause.NATIVE_LINE, Cause.PROFILER):
        return _measures(leak, size, unit)
    bulk = f", most of it in {leak.bulk}" if leak.bulk else ""
    if leak.nodes_per_step:
        return f"Each {unit} leaves {units.counted(leak.nodes_per_step, 'node')} and {size} on {leak.device}{bulk}."
    if leak.tensors_per_step >= 1:
        return f"Each {unit} adds {size} on {leak.device}, in {units.counted(leak.tensors_per_step, 'tensor')}."
    return f"Each {unit} adds {size} on {leak.device}, on average."


def _measures(leak: Leak, size: str, unit: str) -> str:
    facts = leak.measures
    sentences = [f"Growing by {size} a {unit}: {MEASURES[facts.measure].title}."]
    for lead, names in (("Also growing", facts.also_rising), ("Not growing", facts.flat)):
        if names:
            sentences.append(f"{lead}: {', '.join(MEASURES[name].title for name in names)}.")
    return " ".join(sentences)


def _evidence(leak: Leak, unit: str) -> Iterator[str]:
    if leak.cause is Cause.HOLDER:
        yield from _about_holder(leak, unit)
    elif leak.cause is Cause.FUNCTION_CYCLE:
        yield from _about_function(leak, unit)
    elif leak.cause in CYCLES_THROUGH_CPP:
        yield "The cycle runs through C++, so gc.collect() cannot free it."
    elif leak.cause in (Cause.HELD_BY_C, Cause.NATIVE_LINE, Cause.NO_HOLDER):
        yield _about_search(leak)
    if leak.other_rates.get(HOST, 0) > leak.bytes_per_step and leak.device == HOST:
        yield f"Resident memory grows faster, by {units.size(leak.other_rates[HOST])} a {unit}, as the heap fragments."
    if leak.is_without_backward and not leak.cycle.needs_backward:
        yield "It leaks whenever backward does not run, as in a metric or an unused branch."
    if leak.library and not leak.holder.is_result:
        yield f"That line is in {leak.library}."


def _about_holder(leak: Leak, unit: str) -> Iterator[str]:
    holder = leak.holder
    if holder.graph_fields and holder.backward_ran:
        fields = ", ".join(holder.graph_fields[:_MOST_FIELDS])
        more = " and more" if len(holder.graph_fields) > _MOST_FIELDS else ""
        yield f"What to detach is inside the {holder.item_type}: {fields}{more}."
    if leak.threads_per_step:
        yield f"It gains {units.counted(leak.threads_per_step * 100, 'running thread')} in 100 {unit}s."
    if holder.captured_by:
        yield f"That is the variable {holder.variable} of the function {holder.captured_by}."
    if holder.root_type:
        yield f"It is in an object of class {holder.root_type}."
    if holder.keeps_alive:
        yield f"Each item keeps a {holder.keeps_alive} alive."
    if holder.other_paths:
        more = f" and {len(holder.other_paths) - 1} more" if len(holder.other_paths) > 1 else ""
        yield f"The figures include {holder.other_paths[0]}{more}, with the same cause."
    is_unsure = (
        holder.owner is not Owner.EXCEPTIONS
        and not (holder.was_checked and holder.gets_backward)
        and leak.phase not in ("call", "between_runs")
    )
    if holder.has_graph and holder.backward_ran and is_unsure:
        yield "If a later loss is meant to be computed from what it keeps, release it after that backward instead."


def _about_function(leak: Leak, unit: str) -> Iterator[str]:
    cycle = leak.cycle
    if not leak.is_repaired:
        yield _about_collector(leak)
    if leak.aliases:
        yield f"It is closed by {' and '.join(leak.aliases)} too."
    if cycle.kept_at:
        yield f"The library keeps your function at {cycle.kept_at.location}."
    if cycle.needs_backward:
        yield "Backward would release it, so it leaks whenever backward does not run, as it does not here."
    if leak.is_repaired:
        yield f"Repaired: the cycle is now broken after each {unit}, so the run can go on."
    if cycle.unrepairable:
        yield f"It cannot be repaired safely and is left alone: {cycle.unrepairable}."


def _about_collector(leak: Leak) -> str:
    cycle = leak.cycle
    if not cycle.collectable_share:
        return "gc.collect() cannot free this cycle while C++ owns part of it."
    if cycle.collectable_share < 1:
        return "gc.collect() frees only the last of these cycles in each graph, as each one pins the one before."
    if leak.phase == "call":
        return "gc.collect() frees this cycle, if it runs in time."
    if not cycle.is_collector_on:
        return "gc.collect() frees this cycle, but the collector is switched off."
    sentences = [f"gc.collect() frees this cycle, so memory is a sawtooth of up to about {units.size(cycle.height)}."]
    if cycle.height_seen:
        sentences.append(f"It has reached {units.size(cycle.height_seen)}.")
    if cycle.free_bytes and cycle.height >= cycle.free_bytes:
        sentences.append("Its top is above what is free, as Python runs the collector too rarely.")
    elif cycle.free_bytes and cycle.free_bytes < math.inf:
        sentences.append(
            f"Its top is {units.share(cycle.height, cycle.free_bytes)} of the free memory, which will not run out."
        )
    return " ".join(sentences)


def _about_search(leak: Leak) -> str:
    facts, origin = leak.measures, leak.origin
    if leak.cause is Cause.HELD_BY_C:
        if facts.holders:
            return f"No Python object refers to the start of this chain: {' -> '.join(facts.holders[::-1])} -> tensor."
        return "C++ has a reference to the one that was searched for." if facts.has_cpp_owner else ""
    if leak.cause is Cause.NATIVE_LINE:
        if origin and origin.is_certain:
            return "The line allocates that much outside Python's variables and torch's tensors, and it is never freed."
        return "The line's allocations match that rate, though another line may free them."
    if origin and facts.measure == "gpu_allocated":
        return "This line allocates the blocks that survive, as torch's allocator history shows."
    if facts.may_be_garbage:
        return "Objects in reference cycles pile up. Only a full collection frees them, and none has run since."
    if not facts.was_searched:
        return "No search for a holder could be made."
    if not facts.was_search_complete:
        return "The process has more objects than a search visits, so the holder may have been missed."
    if facts.has_growing_tensors:
        return "Live tensors pile up too, and the search from them reached no holder."
    return "Your variables and globals, the containers of libraries and all live tensors were ruled out."


def _state(leak: Leak, options: Options, unit: str) -> Iterator[str]:
    if leak.final_bytes is not None:
        yield f"It will stop at about {units.size(leak.final_bytes)}, which fits."
    if leak.is_released:
        yield from _about_release(leak)
    elif leak.spent:
        yield _about_budget(leak)
    elif leak.has_stopped and not leak.is_confirmed:
        yield f"It rose to at least {units.size(leak.bytes_so_far)}, and needed none of that."
    elif leak.phase == "between_runs":
        yield f"This never halts a run. If it is meant to grow, ignore {leak.culprit!r}."
    elif not leak.is_confirmed and options.on_leak != "warn":
        yield _when_it_halts(options)
    if leak.has_stopped and leak.is_confirmed:
        yield f"It has not grown since {unit} {leak.measured_at}."
    if pattern := options.near_miss(leak.culprit):
        yield f"ignore={pattern!r} does not match it. If it is meant to grow, pass {leak.culprit!r}."


def _about_release(leak: Leak) -> Iterator[str]:
    height = f"It rose to at least {units.size(leak.bytes_so_far)}"
    if leak.cause is Cause.PYTHON_CYCLE:
        yield f"{height}, which only Python's collector frees."
    elif line := leak.holder.releasing_line:
        yield f"{height}, and was released, probably by {line.location}."
    else:
        yield f"{height}, and was released."
    yield "Its peak may be what ends a larger run."


def _about_budget(leak: Leak) -> str:
    assert leak.spent is not None
    if leak.spent.resource:
        return f"It has used up most of the {leak.spent.resource} that this process may have."
    grown = f"It was confirmed when memory had grown by {units.size(leak.spent.grown)}"
    if leak.spent.max_growth is None:
        return f"{grown}, and was about to run out."
    return f"{grown}, which is past max_growth ({units.size(leak.spent.max_growth)})."


def _when_it_halts(options: Options) -> str:
    if options.max_growth:
        return f"It halts the run if it grows past max_growth ({units.size(options.max_growth)})."
    return 'It halts the run when memory is about to run out. To halt sooner: max_growth="1GiB", or --max-growth 1GiB.'
