"""What the test of an `if` may do as a run goes on."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

from gradleak.diagnose.source import Site
from gradleak.diagnose.syntax import last_name, targets_of

_BELOW, _ABOVE = (ast.Lt, ast.LtE), (ast.Gt, ast.GtE)
_COUNTER = re.compile(r"step|epoch|iter|count|seen|batch|calls|idx|index|\b(i|n|t)\b|(\b|_)(n|num)_")
# `warmup_steps < global_step` has a counter's name on both sides.
_RUNNING = ("global_step", "current_epoch", "step", "epoch")


class Conditions:
    def __init__(self, sites: Sequence[Site]) -> None:
        assigned = [(site, one) for site in sites if not site.is_set_up for one in targets_of(site.node)]
        self._attributes = {one.attr for _, one in assigned if isinstance(one, ast.Attribute)}
        self._locals = {(site.function, one.id) for site, one in assigned if isinstance(one, ast.Name)}

    def may_come_true(self, site: Site, *own_tests: ast.expr) -> bool:
        """Whether a statement that has not run so far may run later. Settings and first-use checks never change."""
        for term, _ in _terms((*site.guards, *site.passed, *own_tests)):
            if isinstance(term, (ast.Name, ast.Attribute)):
                if self._is_variable(term, site):
                    return True
            elif not _is_first_use(term):
                return True
        return False

    def may_stop(self, site: Site) -> bool:
        """Whether a statement that has run so far may never run again."""
        return any(
            _holds_only_early(term, is_negated) if isinstance(term, ast.Compare) else self._is_variable(term, site)
            for term, is_negated in _terms((*site.guards, *site.passed))
        )

    def _is_variable(self, term: ast.expr, site: Site) -> bool:
        if isinstance(term, ast.Name):
            return (site.function, term.id) in self._locals
        return isinstance(term, ast.Attribute) and term.attr in self._attributes


def _terms(tests: Sequence[ast.expr], is_negated: bool = False) -> Iterator[tuple[ast.expr, bool]]:
    for test in tests:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            yield from _terms([test.operand], not is_negated)
        elif isinstance(test, ast.BoolOp):
            yield from _terms(test.values, is_negated)
        else:
            yield test, is_negated


def _is_first_use(term: ast.expr) -> bool:
    if isinstance(term, ast.Call):
        return last_name(term.func) in ("hasattr", "isinstance")
    if not isinstance(term, ast.Compare) or isinstance(term.left, ast.BinOp):
        return False
    value = term.comparators[0]
    return isinstance(value, ast.Constant) and value.value in (None, 0) and not isinstance(term.ops[0], _BELOW)


def _holds_only_early(test: ast.Compare, is_negated: bool) -> bool:
    """`step < limit`, however it is turned, `epoch in (0, 1)` and `key not in cache`."""
    sides = [test.left, *test.comparators]
    for left, comparison, right in zip(sides, test.ops, sides[1:]):
        if isinstance(comparison, (ast.In, ast.NotIn)):
            return True
        if isinstance(comparison, (*_BELOW, *_ABOVE)):
            smaller, larger = (left, right) if isinstance(comparison, _BELOW) != is_negated else (right, left)
            if _COUNTER.search(ast.unparse(smaller)) and last_name(larger) not in _RUNNING:
                return True
    return False
