"""What the test of an `if` may do as a run goes on. It may do anything, unless it has a form that is known not to."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradleak.diagnose.source import Site
from gradleak.diagnose.syntax import last_name
from gradleak.diagnose.variables import Code, Variables

_BELOW, _ABOVE = (ast.Lt, ast.LtE), (ast.Gt, ast.GtE)


class Conditions:
    def __init__(self, code: Code) -> None:
        self._variables = Variables(code)

    def may_come_true(self, site: Site, *own_tests: ast.expr) -> bool:
        """Whether a statement that has not run so far may run later. Settings and first-use checks never change."""
        return not all(
            self._variables.is_fixed(term, site) or self._is_first_use(term, site)
            for term, _ in _terms((*site.guards, *site.passed, *own_tests))
        )

    def may_stop(self, site: Site) -> bool:
        """Whether a statement that has run so far may never run again."""
        terms = _terms((*site.guards, *site.passed))
        return not all(self._goes_on_holding(term, is_negated, site) for term, is_negated in terms)

    def _is_first_use(self, term: ast.expr, site: Site) -> bool:
        """`x is None` or `x == 0`, for an `x` that never comes back to that."""
        if isinstance(term, ast.Call):
            return last_name(term.func) in ("hasattr", "isinstance")
        if not (isinstance(term, ast.Compare) and isinstance(start := term.comparators[0], ast.Constant)):
            return False
        if start.value is None:
            changes = self._variables.changes(term.left, site)
            return bool(last_name(term.left)) and not any(map(_may_give_none, changes))
        return start.value == 0 and self._variables.counts_up(term.left, site)

    def _goes_on_holding(self, term: ast.expr, is_negated: bool, site: Site) -> bool:
        variables = self._variables
        if variables.is_fixed(term, site) or _is_periodic(term):
            return True
        if isinstance(term, ast.Name):
            return False  # A flag that is worked out elsewhere.
        if isinstance(term, ast.Compare) and len(term.ops) == 1:
            left, comparison, right = term.left, term.ops[0], term.comparators[0]
            if isinstance(comparison, (ast.In, ast.NotIn)):
                return False
            if isinstance(comparison, (ast.Is, ast.IsNot)):
                return self._is_first_use(term, site)
            if isinstance(comparison, (*_BELOW, *_ABOVE)):
                smaller, larger = (left, right) if isinstance(comparison, _BELOW) != is_negated else (right, left)
                if variables.is_fixed(smaller, site) and variables.counts_up(larger, site):
                    return True
        return not variables.follows_progress(term, site)


def _terms(tests: Sequence[ast.expr], is_negated: bool = False) -> Iterator[tuple[ast.expr, bool]]:
    for test in tests:
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            yield from _terms([test.operand], not is_negated)
        elif isinstance(test, ast.BoolOp):
            yield from _terms(test.values, is_negated)
        else:
            yield test, is_negated


def _is_periodic(term: ast.expr) -> bool:
    remainder = term.left if isinstance(term, ast.Compare) else term
    return isinstance(remainder, ast.BinOp) and isinstance(remainder.op, ast.Mod)


def _may_give_none(change: Site) -> bool:
    is_computed = isinstance(change.node, ast.FunctionDef)
    return is_computed or any(isinstance(part, ast.Constant) and part.value is None for part in change.parts())
