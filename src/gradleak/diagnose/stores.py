"""Which statements add to a holder, and which release it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Callable

from gradleak.diagnose.source import Site, best
from gradleak.diagnose.syntax import holder_name, is_fresh, last_name, mentions, targets_of

_ADDS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait", "push"}
_EMPTIES = {"clear", "reset", "zero_", "detach_"}
_TRIMS = {"pop", "popleft", "popitem", "remove"}
_HEAP_TRIMS = {"heappop", "heappushpop", "heapreplace"}


def storing_site(
    candidates: Iterable[Site],
    name: str,
    hint: str = "",
    owners: Sequence[str] = (),
    parent: str | None = None,
    fit: Callable[[Site], float] = lambda _: 0,
) -> Site | None:
    """The statement most likely to add to `name`. It prefers those that mention `hint`, or spell `parent.name`.

    `owners` are the classes that `name` is an attribute of, if it is one. `fit` adds to a statement's score.
    """

    def score(site: Site) -> float:
        is_local = any(isinstance(target, ast.Name) and target.id == name for target in targets_of(site.node))
        strength = 0 if owners and is_local else _store_strength(site, name)
        if not strength:
            return 0
        is_hinted = bool(hint and hint in f"{site.function} {site.text}")
        is_of_owner = site.owner in owners or f"{parent}.{name}" in site.text
        return strength + 3 * (not site.is_set_up) + 0.5 * is_hinted + 0.75 * is_of_owner + fit(site)

    return best(candidates, score)


def assigns(site: Site, name: str) -> bool:
    return isinstance(site.node, ast.Assign) and name in map(last_name, targets_of(site.node))


def stores_in_loop(site: Site, name: str) -> bool:
    return _store_strength(site, name) >= 3 and not site.is_set_up


def adding_site(candidates: Iterable[Site], name: str) -> Site | None:
    """A statement that certainly adds to `name`."""
    return best(candidates, lambda site: _store_strength(site, name) >= 4)


def writes_in_place(site: Site, name: str) -> bool:
    """Whether it changes what `name` refers to, and not just the name."""
    return not assigns(site, name) and _store_strength(site, name) >= 4


def is_sure_store(site: Site, name: str, is_holder: bool) -> bool:
    """Assigning to an object that the holder is only a part of may just set it up."""
    return _store_strength(site, name) > (3 if is_holder else 3.5) and not site.is_set_up


def creating_site(candidates: Iterable[Site], name: str) -> Site | None:
    return best(candidates, lambda site: _store_strength(site, name) * site.is_set_up)


def _store_strength(site: Site, name: str) -> float:
    node = site.node
    if any(holder_name(target) == name for target in targets_of(node)):
        value = getattr(node, "value", None)
        if is_fresh(value):
            return 0.5
        grows = isinstance(node, ast.AugAssign) or any(isinstance(one, ast.Subscript) for one in targets_of(node))
        return 4.25 if grows or (value is not None and mentions(value, name)) else 3.5
    for method, call in site.calls():
        receiver = holder_name(call.func.value) if isinstance(call.func, ast.Attribute) else None
        if receiver == name and method and method not in _EMPTIES and (method in _ADDS or method.endswith("_")):
            return 4 if any(map(is_fresh, call.args)) else 4.25
        if method == name or (method in ("next", "setattr") and mentions(call, name)):
            return 3
    return 0.25 if any(last_name(part) == name for part in site.parts()) and not releases(site, name) else 0


def releases(site: Site, name: str) -> str | None:
    node = site.node
    if isinstance(node, ast.Delete) and any(holder_name(target) == name for target in node.targets):
        return "trim"
    for method, call in site.calls():
        if method in _HEAP_TRIMS and call.args and holder_name(call.args[0]) == name:
            return "trim"
        if isinstance(call.func, ast.Attribute) and holder_name(call.func.value) == name:
            if method in _TRIMS:
                return "trim"
            if method in _EMPTIES:
                return "empty"
    if isinstance(node, ast.Assign) and assigns(site, name):
        if isinstance(node.value, ast.Subscript) and mentions(node.value.value, name):
            return "trim"
        if any(map(is_fresh, node.value.elts if isinstance(node.value, ast.Tuple) else [node.value])):
            return "empty"
    elif isinstance(node, ast.Assign) and any(holder_name(target) == name for target in targets_of(node)):
        is_new_item = isinstance(node.value, ast.Call) and last_name(node.value.func) == "detach"
        if is_fresh(node.value) and (not is_new_item or mentions(node.value, name)):
            return "empty"
    return None
