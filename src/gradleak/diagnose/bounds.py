"""Whether the code seems to bound a holder itself. That only puts off a halt, so a doubt counts as a yes."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from gradleak.diagnose.aliases import aliases_of, may_spell
from gradleak.diagnose.conditions import Conditions
from gradleak.diagnose.source import Site
from gradleak.diagnose.stores import assigns, releases, stores_in_loop
from gradleak.diagnose.syntax import holder_name, is_fresh, last_name, mentions, targets_of
from gradleak.diagnose.variables import Code

_MOST_CALLS_DEEP = 4
# An epoch may pass without these.
_RARE_HOOKS = ("on_save_checkpoint", "train_dataloader", "val_dataloader")
_OVERWRITES = ("update", "fill_", "copy_")

Loop = tuple[str, int]
"""A file, and a loop's first line in it."""


class Bounds:
    """Each method takes the statements that mention `name`."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._conditions = Conditions(code)

    def is_trimmed(self, sites: Sequence[Site], name: str, store: Site | None, has_slots: bool) -> bool:
        """By dropping or overwriting items, by a limit on adding them, or by a reset that is yet to come."""
        if is_cut_short(sites, name):
            return True
        if has_slots and any(_reuses_a_slot(site, name) or _selects(site, name) for site in sites):
            return True
        if store and self._may_stop(store):
            return True
        for alias, uses in aliases_of(sites, name, self._code) if has_slots else ():
            if any(_trims_in_place(site, alias) for site in uses):
                return True
        stores = [site for site in sites if stores_in_loop(site, name)]
        # Beside the statement that adds to it, another that overwrites it starts it afresh.
        adding = store.node if store and _builds_on(getattr(store.node, "value", None), name) else None
        others = [site for site in stores if len(stores) > 1 and site.node is not adding]
        fresh_starts = [site for site in others if _overwrites(site, name)]
        return any(map(self._conditions.may_come_true, fresh_starts)) or self._may_be_reset(sites, name)

    def is_renewed(self, sites: Sequence[Site], name: str) -> bool:
        """Whether an object that the holder is part of is reset or replaced from time to time."""
        replacements = [site for site in sites if assigns(site, name) and not site.is_set_up]
        return any(map(self._may_run, replacements)) or self._may_be_reset(sites, name)

    def is_cleared_each_epoch(self, sites: Sequence[Site], name: str, is_owner: bool, loops: Sequence[Loop]) -> bool:
        """By an epoch hook, or by a loop around that of the steps. `loops` are the running ones, innermost first."""
        level = self._resets(sites, name) + [site for site in sites if is_owner and assigns(site, name)]
        for depth in range(_MOST_CALLS_DEEP):
            level = [site for site in level if not site.guards and site.function != "__init__"]
            above = {}
            for site in level:
                loop = next(((site.file, line) for line in site.loops if (site.file, line) in loops), None)
                # Callers are found by name alone, so among them only a hook counts.
                is_for_epochs = "epoch" in site.function and (not depth or site.function.startswith("on_"))
                if loop in loops[1:] or (loop is None and is_for_epochs):
                    return True
                if loop is None:
                    above[site.owner, site.function] = site
            level = [caller for site in above.values() for caller in self._callers(site)]
        return False

    def _may_stop(self, site: Site, depth: int = _MOST_CALLS_DEEP) -> bool:
        if self._conditions.may_stop(site) or self._may_be_unhooked(site) or self._may_be_frozen(site):
            return True
        callers = self._callers(site) if depth else []
        return bool(callers) and all(self._may_stop(one, depth - 1) for one in callers)

    def _may_be_unhooked(self, site: Site) -> bool:
        """Whether its function is one of several that a variable may hold, or a hook that is removed later."""
        for other in self._code.sites_in(site.function, [site.file]):
            if isinstance(other.node, ast.Assign) and last_name(other.node.value) == site.function:
                return True
            if any(str(called).startswith("register_") for called, _ in other.calls()):
                removals = (one for one in self._code.sites_in("remove", [site.file]) if _removes_a_hook(one))
                return any(map(self._may_run, removals))
        return False

    def _may_be_frozen(self, site: Site) -> bool:
        """Whether it runs only in training mode, and a module is put in eval() later on and left there."""
        if not any(mentions(test, "training") for test in (*site.guards, *site.passed)):
            return False
        evals = self._code.sites("eval")
        switches = [*evals, *self._code.sites_in("train", (one.file for one in (site, *evals)))]
        thawing = {one.function for one in switches if True in _modes_set(one)}
        freezes = (one for one in switches if False in _modes_set(one) and one.function not in thawing)
        return any(None in _modes_set(one) for one in switches) or any(map(self._may_run, freezes))

    def _may_run(self, site: Site) -> bool:
        """Whether a statement that has not run so far may run later, by its own guards or by those of a caller."""
        level, seen = [site], {"__init__"}
        for _ in range(_MOST_CALLS_DEEP):
            level = [one for one in level if one.function != "__init__"]
            if any(self._conditions.may_come_true(one) or one.function in _RARE_HOOKS for one in level):
                return True
            callees = {one.function: one for one in level if one.function not in seen}
            seen.update(callees)
            level = [caller for one in callees.values() for caller in self._callers(one)]
        return False

    def _may_be_reset(self, sites: Sequence[Site], name: str) -> bool:
        if any(map(self._may_run, self._resets(sites, name))):
            return True
        return any(self._conditions.may_come_true(site, test) for site in sites for test in _fresh_choices(site, name))

    def _resets(self, sites: Sequence[Site], name: str) -> list[Site]:
        named = [(name, sites), *aliases_of(sites, name, self._code)]
        files = [site.file for site in sites]
        by_text = (site for word in ("setattr", "getattr") for site in self._code.sites_in(word, files))
        return [
            *(site for one, uses in named for site in uses if releases(site, one) and not _opens_a_slot(site, one)),
            *(site for site in by_text if any(may_spell(text, name, site.file, sites) for text in _names_reset(site))),
        ]

    def _callers(self, site: Site) -> list[Site]:
        mentioning = (one for one in self._code.sites(site.function) if self._code.may_share(site.function, site, one))
        return [one for one in mentioning if any(called == site.function for called, _ in one.calls())]


def is_cut_short(sites: Sequence[Site], name: str) -> bool:
    return any(releases(site, name) == "trim" or _filters(site, name) or _checks_length(site, name) for site in sites)


def _overwrites(site: Site, name: str) -> bool:
    if isinstance(site.node, ast.Assign):
        return assigns(site, name) or not (mentions(site.node.value, name) or _opens_a_slot(site, name))
    return any(method in _OVERWRITES and holder_name(call) == name for method, call in site.calls())


def _builds_on(value: ast.expr | None, name: str) -> bool:
    """`name + x` or `0.9 * name + x`, which keeps all that `name` had."""
    operands = (value.left, value.right) if isinstance(value, ast.BinOp) else ()
    return any(last_name(one) == name or _builds_on(one, name) for one in operands)


def _fresh_choices(site: Site, name: str) -> Iterator[ast.expr]:
    """`test`, for `name = 0 if test else total` and for `total = 0 if test else name`."""
    value = site.node.value if isinstance(site.node, ast.Assign) else None
    for choice in (part for part in (ast.walk(value) if value else ()) if isinstance(part, ast.IfExp)):
        branches = (choice.body, choice.orelse)
        is_about_it = (choice is value and assigns(site, name)) or name in map(last_name, branches)
        if is_about_it and any(map(is_fresh, branches)):
            yield choice.test


def _modes_set(site: Site) -> Iterator[bool | None]:
    """True for `train()`, False for `eval()` or `train(False)`, and None for a mode that is worked out."""
    for called, call in site.calls():
        if called in ("eval", "train") and isinstance(call.func, ast.Attribute) and len(call.args) <= 1:
            mode = call.args[0] if call.args else ast.Constant(called == "train")
            if isinstance(mode, (ast.Compare, ast.UnaryOp, ast.Constant)):
                yield bool(mode.value) if isinstance(mode, ast.Constant) else None


def _removes_a_hook(site: Site) -> bool:
    return any(called == "remove" and not call.args for called, call in site.calls())


def _filters(site: Site, name: str) -> bool:
    loops = (part for part in site.parts() if isinstance(part, ast.comprehension))
    return assigns(site, name) and any(loop.ifs and mentions(loop.iter, name) for loop in loops)


def _selects(site: Site, name: str) -> bool:
    """`name = name[-limit:] + [item]`, `name[:] = name[-limit:]`, or `name = choose(name)`."""
    if not isinstance(site.node, ast.Assign) or name not in map(holder_name, targets_of(site.node)):
        return False
    value = site.node.value
    slices = (part for part in ast.walk(value) if isinstance(part, ast.Subscript) and isinstance(part.slice, ast.Slice))
    is_whole = assigns(site, name) and isinstance(value, ast.Call) and any(mentions(one, name) for one in value.args)
    return is_whole or any(mentions(part.value, name) for part in slices)


def _trims_in_place(site: Site, name: str) -> bool:
    """Assigning to an alias leaves the holder as it was."""
    return not assigns(site, name) and (releases(site, name) == "trim" or _selects(site, name))


def _opens_a_slot(site: Site, name: str) -> bool:
    """Whether it runs only `if key not in name`."""
    tests = (guard for guard in site.guards if isinstance(guard, ast.Compare))
    return any(isinstance(test.ops[0], ast.NotIn) and holder_name(test.comparators[0]) == name for test in tests)


def _names_reset(site: Site) -> Iterator[ast.expr]:
    """`text`, for `setattr(owner, text, [])` and for `getattr(owner, text).clear()`."""
    for called, call in site.calls():
        if called == "setattr" and len(call.args) == 3 and is_fresh(call.args[2]):
            yield call.args[1]
        elif called in ("clear", "reset", "pop", "popleft") and isinstance(call.func, ast.Attribute):
            inner = call.func.value
            if isinstance(inner, ast.Call) and last_name(inner.func) == "getattr":
                yield from inner.args[1:2]


def _checks_length(site: Site, name: str) -> bool:
    """`len(name) < limit`, where the limit is more than a test for emptiness."""
    for part in () if isinstance(site.node, ast.Assert) else site.parts():
        if isinstance(part, ast.Compare):
            sides = [part.left, *part.comparators]
            is_limit = not any(isinstance(side, ast.Constant) and side.value in (0, 1) for side in sides)
            if is_limit and any(_is_length_of(side, name) for side in sides):
                return True
    return False


def _is_length_of(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Call) and last_name(node.func) == "len" and name in map(holder_name, node.args)


def _reuses_a_slot(site: Site, name: str) -> bool:
    """`name[key] = value` or `name.setdefault(key, value)`, with a key that is not plainly new on every step."""
    keys = [
        call.args[0]
        for method, call in site.calls()
        if method == "setdefault" and holder_name(call) == name and len(call.args) == 2 and not is_fresh(call.args[1])
    ]
    if isinstance(site.node, ast.Assign) and not (mentions(site.node.value, name) or is_fresh(site.node.value)):
        slots = targets_of(site.node)
        keys += [one.slice for one in slots if isinstance(one, ast.Subscript) and holder_name(one) == name]
    texts = [ast.unparse(key) for key in keys if not isinstance(key, ast.Constant)]
    return any("%" in key or not re.search(r"step|len\(|count|seen|total|iter|id\(", key) for key in texts)
