"""Puts a Function's cycle into words."""

from __future__ import annotations

import types

from gradleak import torch_private
from gradleak.diagnose import source, stores
from gradleak.diagnose.cycles.proof import SAVED, Cycle, Loop
from gradleak.diagnose.graph_cost import GraphCost, describe_cost
from gradleak.diagnose.source import Site
from gradleak.heap import objects
from gradleak.heap.objects import Link
from gradleak.heap.user_code import is_library_file
from gradleak.report.finding import Finding


def culprits_of(cycle: Cycle) -> list[str]:
    name = torch_private.function_of(type(cycle.ctx)).__name__
    return list(dict.fromkeys(f"{name}.ctx.{loop.attribute}" for loop in cycle.loops))


def cycle_finding(cycles: list[Cycle], cost: GraphCost) -> Finding:
    cycle = cycles[0]
    function, loop = torch_private.function_of(type(cycle.ctx)), cycle.loops[0]
    culprit, *others = culprits_of(cycle)
    methods = _methods(function)
    site = _assignment(methods, loop)
    users_site = _users_part(loop) if site is None or is_library_file(site.file) else None
    notes = [describe_cost(cost).replace(f" {function.__name__}.ctx.", " ctx.")]
    if others:
        notes.append(f"It is closed by {' and '.join(others)} too.")
    if users_site and site:
        notes.append(f"The library keeps your function at {site.location}.")
    never_ran = not any(torch_private.backward_has_freed(one.ctx) for one in cycles)
    released = never_ran and (loop.attribute == SAVED or _backward_releases(function, loop.attribute))
    if released:
        notes.append("Backward would release it, so it leaks whenever backward does not run, as it does not here.")
    notes.append(_collector_note(cycles))
    site = users_site or site
    return Finding(
        kind="function_cycle",
        culprit=culprit,
        confirmed=True,
        summary=f"{function.__name__} leaks its graph on every step",
        chain=_chain(loop),
        location=site.location if site else None,
        source=site.text if site else None,
        device=cost.device,
        bytes_per_step=cost.bytes,
        nodes_per_step=cost.nodes,
        notes=tuple(notes),
        fix=_fix(loop, in_users_closure=users_site is not None),
    )


def _chain(loop: Loop) -> tuple[str, ...]:
    links = ["output", "grad_fn", f"ctx.{loop.attribute}"]
    for hop in loop.route:
        if hop.link in (Link.CELL, Link.DEFAULT):
            links.append(f"{hop.key[1]} (captured by {hop.holder.__name__})")
        elif links[-1].endswith(")") and hop.link is not Link.HIDDEN:
            name, _, captor = links[-1].partition(" ")
            links[-1] = f"{name}{objects.spell(hop.link, hop.key)} {captor}"
        else:
            links[-1] += objects.spell(hop.link, hop.key)
    if not loop.is_output:
        links.append("a view of it" if torch_private.base_of(loop.tensor) is not None else "a result of it")
    return (*links, "output")


def _methods(function: type, names: tuple[str, ...] = ("setup_context", "forward")) -> list[types.FunctionType]:
    """The Function's own definitions of those methods, wherever in its bases they are."""
    bases = [base for base in objects.lineage(function) if not objects.module_of(base).startswith("torch.autograd")]
    found = (source.plain_function(objects.members(base).get(name)) for base in bases for name in names)
    return [method for method in found if method]


def _assignment(methods: list[types.FunctionType], loop: Loop) -> Site | None:
    inside = [site for method in methods for site in source.sites_in(method)]
    if loop.attribute == SAVED:
        return source.best(inside, lambda site: any(name == "save_for_backward" for name, _ in site.calls()))
    hint = str(loop.route[0].key) if loop.route and isinstance(loop.route[0].key, str) else ""
    # A helper of the Function's may make the assignment.
    nearby = source.sites([method.__code__.co_filename for method in methods], loop.attribute)
    return stores.storing_site(inside, loop.attribute, hint=hint) or stores.storing_site(nearby, loop.attribute)


def _users_part(loop: Loop) -> Site | None:
    """Where the user's code puts the output into something that a function of theirs has captured."""
    for index, hop in enumerate(loop.route):
        if hop.link is Link.CELL and not is_library_file(hop.holder.__code__.co_filename):
            following = loop.route[index + 1 : index + 2]
            hint = following[0].key if following and isinstance(following[0].key, str) else ""
            nearby = source.sites_sharing(hop.holder, hop.key[1])
            return stores.storing_site(nearby, hop.key[1], hint=hint)
    return None


def _backward_releases(function: type, attribute: str) -> bool:
    inside = [site for method in _methods(function, ("backward",)) for site in source.sites_in(method)]
    return any(stores.releases(site, attribute) for site in inside)


def _collector_note(cycles: list[Cycle]) -> str:
    # The loss may still hold the newest step's graph, and with it a share of the node.
    newest = max(cycle.step for cycle in cycles)
    collectable = [cycle.is_collectable for cycle in cycles if cycle.step < newest]
    if all(collectable):
        return "gc.collect() frees this cycle, but Python runs it too rarely."
    if any(collectable):
        return "gc.collect() frees only the last of these cycles in each graph, as each one pins the one before."
    return "gc.collect() cannot free this cycle while C++ owns part of it."


def _fix(loop: Loop, in_users_closure: bool) -> str:
    if loop.attribute == SAVED:
        return "pass the output itself to ctx.save_for_backward(), and take the view in backward."
    if in_users_closure:
        return "store output.detach() there, or keep the output out of everything that the function captures."
    fix = "pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors."
    return fix + (f" Keep it out of ctx.{loop.attribute}." if loop.route or not loop.is_output else "")
