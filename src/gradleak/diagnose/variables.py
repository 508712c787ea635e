"""Which names in the source change as a run goes on, and which are settings."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from typing import Callable, NamedTuple

from gradleak.diagnose.source import Site
from gradleak.diagnose.syntax import holder_name, last_name, mentions, targets_of

_COUNTER = re.compile(r"step|epoch|iter|count|seen|calls|idx|index|^(i|n|t)$|(^|_)(n|num)_")
_LIGHTNINGS_COUNTERS = ("global_step", "current_epoch", "total_batch_idx")
_MUTATORS = re.compile(r"(append|extend|add|insert|update|put|pop|remove|discard|clear|step|set).*|.*[a-z]_")
# What these return moves with their arguments. Other calls compute from the batch.
_ARITHMETIC = ("min", "max", "int", "float", "len", "abs", "round", "divmod", "bool", "next")
_CLOCKS = ("time", "monotonic", "perf_counter", "now", "get_last_lr")
_MOST_HOPS = 4


class Code(NamedTuple):
    sites: Callable[[str], Sequence[Site]]
    """Gives the user's statements that have a word in them."""
    sites_in: Callable[[str, Iterable[str]], Sequence[Site]]
    """Likewise in a few files, for a word so common that it would have every file parsed."""
    lineages: Sequence[Set[str]]
    """For each class that has an instance, its name and those of its bases."""

    def may_share(self, member: str, site: Site, other: Site) -> bool:
        """Whether `other` may mean the same `member` as the class of `site`. Another class's `self.member` does not."""
        is_own = f"self.{member}" in other.text or getattr(other.node, "name", None) == member
        if not (is_own and site.owner and other.owner) or site.owner == other.owner:
            return True
        return any(site.owner in names and other.owner in names for names in self.lineages)


class Variables:
    def __init__(self, code: Code) -> None:
        self._code = code
        self._changes: dict[str, dict[str | None, list[Site]]] = {}

    def changes(self, node: ast.expr, site: Site) -> list[Site]:
        """The statements outside set-up that change a name or an attribute. A method counts as its own change."""
        name = last_name(node)
        if name is None:
            return []
        if name not in self._changes:
            self._changes[name] = _changes_by_scope(self._code.sites(name), name)
        found = self._changes[name]
        if isinstance(node, ast.Attribute):
            is_own = last_name(node.value) == "self"
            return [one for one in found[None] if not is_own or self._code.may_share(name, site, one)]
        return found[site.function] + found[""]

    def is_fixed(self, node: ast.AST, site: Site) -> bool:
        """Whether it is made of constants and settings alone."""
        if isinstance(node, ast.Call):
            is_plain = last_name(node.func) in (*_ARITHMETIC, "getattr", "get")
            return is_plain and all(self.is_fixed(part, site) for part in (node.func, *node.args))
        if isinstance(node, (ast.Name, ast.Attribute)):
            is_given = isinstance(node, ast.Name) and node.id in site.parameters
            return not (is_given or last_name(node) in _LIGHTNINGS_COUNTERS or self.changes(node, site))
        return all(self.is_fixed(part, site) for part in ast.iter_child_nodes(node))

    def counts_up(self, node: ast.expr, site: Site) -> bool:
        if last_name(node) in _LIGHTNINGS_COUNTERS:
            return True
        if changes := self.changes(node, site):
            return all(_is_increment(change.node) or _starts_the_run(change) for change in changes)
        return isinstance(node, ast.Name) and node.id in site.parameters and bool(_COUNTER.search(node.id))

    def follows_progress(self, node: ast.AST, site: Site, hops: int = _MOST_HOPS) -> bool:
        """Whether it moves with the run's counters, state or clock, and not just with the batch."""
        if isinstance(node, ast.Call):
            if last_name(node.func) in _ARITHMETIC:
                return any(self.follows_progress(one, site, hops) for one in node.args)
            # The model's output follows the batch, but a method that a test calls may answer anything.
            is_asked = hops == _MOST_HOPS and self.follows_progress(node.func, site, hops)
            return is_asked or last_name(node.func) in _CLOCKS
        if isinstance(node, ast.Attribute):
            return not self.is_fixed(node, site)
        if isinstance(node, ast.Name):
            return self.counts_up(node, site) or any(
                self._makes_progress(change, site, hops) for change in self.changes(node, site)
            )
        return any(self.follows_progress(part, site, hops) for part in ast.iter_child_nodes(node))

    def _makes_progress(self, change: Site, site: Site, hops: int) -> bool:
        if not isinstance(change.node, ast.Assign) or change.function != site.function or not hops:
            return True
        return self.follows_progress(change.node.value, change, hops - 1)


def _changes_by_scope(sites: Sequence[Site], name: str) -> dict[str | None, list[Site]]:
    """None holds the changes of an attribute, "" those of a shared variable, and a function's name its local's."""
    found: dict[str | None, list[Site]] = defaultdict(list)
    shared = {site.function for site in sites if isinstance(site.node, (ast.Global, ast.Nonlocal))}
    for site in sites:
        if isinstance(site.node, ast.FunctionDef) and site.node.name == name:
            found[None if site.owner else ""].append(site)
        if site.function in ("__init__", "<module>", "setup"):
            continue
        for target in targets_of(site.node):
            if isinstance(target, ast.Name) and target.id == name:
                found["" if site.function in shared else site.function].append(site)
            elif holder_name(target) == name:
                found[None].append(site)
                found[""] += [site] * isinstance(target, ast.Subscript)
        if any(called == "setattr" and mentions(call, name) for called, call in site.calls()):
            found[None].append(site)
        if any(_MUTATORS.fullmatch(str(method)) and holder_name(call) == name for method, call in site.calls()):
            found[None].append(site)
            found[""].append(site)
    return found


def _is_increment(node: ast.stmt) -> bool:
    return isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and not isinstance(node.value, ast.UnaryOp)


def _starts_the_run(site: Site) -> bool:
    return site.function in ("on_fit_start", "on_train_start")
