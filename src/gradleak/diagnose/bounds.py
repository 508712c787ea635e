"""Whether the code seems to bound a holder itself. That only puts off a halt, so a doubt counts as a yes."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from gradleak.diagnose.source import Site, releases, stores_in_loop
from gradleak.diagnose.syntax import holder_name, last_name, mentions, targets_of

_BELOW, _ABOVE = (ast.Lt, ast.LtE), (ast.Gt, ast.GtE)
_COUNTER = re.compile(r"step|epoch|iter|count|seen|batch|calls|idx|index|\b(i|n|t)\b|(\b|_)(n|num)_")


def is_trimmed(sites: Sequence[Site], name: str, has_slots: bool) -> bool:
    """By dropping or overwriting items, by a limit on adding them, or by a periodic reset."""
    if any(releases(site, name) == "trim" or _checks_length(site, name) for site in sites):
        return True
    if has_slots and any(_overwrites_a_slot(site, name) for site in sites):
        return True
    stores = [site for site in sites if stores_in_loop(site, name)]
    if stores and all(any(map(_holds_only_early, site.guards)) for site in stores):
        return True
    return any(map(_is_periodic, _resets(sites, name)))


def is_renewed(sites: Sequence[Site], owner: str) -> bool:
    """Whether `owner`, which the holder is part of, is reset or replaced from time to time."""
    replacements = [site for site in sites if isinstance(site.node, ast.Assign) and _assigns(site, owner)]
    return any(map(_is_periodic, (*replacements, *_resets(sites, owner))))


def is_cleared_each_epoch(sites: Sequence[Site], name: str) -> bool:
    return any("epoch" in site.function and not site.guards and releases(site, name) for site in sites)


def _resets(sites: Sequence[Site], name: str) -> Iterator[Site]:
    """The statements that empty `name`, and those that call a function which does."""
    direct = [site for site in sites if releases(site, name)]
    helpers = {site.function for site in direct} - {"__init__"}
    yield from direct
    yield from (site for site in sites if any(called in helpers for called, _ in site.calls()))


def _assigns(site: Site, name: str) -> bool:
    return any(last_name(target) == name for target in targets_of(site.node))


def _is_periodic(site: Site) -> bool:
    parts = (part for guard in site.guards for part in ast.walk(guard))
    return any(isinstance(part, (ast.Mod, *_BELOW, *_ABOVE)) or last_name(part) == "len" for part in parts)


def _checks_length(site: Site, name: str) -> bool:
    """`len(name) < limit`, where the limit is more than a test for emptiness."""
    for part in site.parts():
        if isinstance(part, ast.Compare):
            sides = [part.left, *part.comparators]
            is_limit = not any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides)
            if is_limit and any(_is_length_of(side, name) for side in sides):
                return True
    return False


def _is_length_of(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) == "len" and name in map(holder_name, node.args)


def _holds_only_early(test: ast.expr, is_negated: bool = False) -> bool:
    """`step < limit`, however it is turned."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return _holds_only_early(test.operand, not is_negated)
    if isinstance(test, ast.BoolOp):
        return any(_holds_only_early(value, is_negated) for value in test.values)
    if not isinstance(test, ast.Compare):
        return False
    sides = [test.left, *test.comparators]
    for left, comparison, right in zip(sides, test.ops, sides[1:]):
        if isinstance(comparison, (*_BELOW, *_ABOVE)):
            smaller, larger = (left, right) if isinstance(comparison, _BELOW) != is_negated else (right, left)
            if _counts(smaller) and not _is_running(larger):
                return True
    return False


def _counts(node: ast.expr) -> bool:
    return bool(_COUNTER.search(ast.unparse(node)))


def _is_running(node: ast.expr) -> bool:
    """`warmup_steps < global_step` has a counter's name on both sides."""
    return last_name(node) in ("global_step", "current_epoch", "step", "epoch")


def _overwrites_a_slot(site: Site, name: str) -> bool:
    """`name[key] = value`, with a key that is not plainly new on every step."""
    if not isinstance(site.node, ast.Assign) or mentions(site.node.value, name):
        return False
    slots = [one for one in targets_of(site.node) if isinstance(one, ast.Subscript) and holder_name(one) == name]
    keys = [ast.unparse(slot.slice) for slot in slots if not isinstance(slot.slice, ast.Constant)]
    return any("%" in key or not re.search(r"step|len\(|count|seen|total|iter|id\(", key) for key in keys)
