"""Small questions about one node of a syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Sequence

_FRESH = {"detach", "zeros", "zeros_like", "empty", "tensor", "list", "dict", "deque", "defaultdict"}


def is_fresh(value: ast.AST | None) -> bool:
    """Whether a value is empty, constant or cut off from its graph."""
    if isinstance(value, ast.Call):
        return last_name(value.func) in _FRESH
    return isinstance(value, ast.Constant) or (isinstance(value, (ast.List, ast.Dict)) and not _children(value))


def _children(literal: ast.List | ast.Dict) -> Sequence[object]:
    return literal.elts if isinstance(literal, ast.List) else literal.keys


def targets_of(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, (ast.AugAssign, ast.AnnAssign)):
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [one for target in targets for one in (target.elts if isinstance(target, ast.Tuple) else [target])]


def last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def holder_name(node: ast.AST) -> str | None:
    """`log` for `self.log`, `self.log[key]` and `self.log.setdefault(key, [])`."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        else:
            return last_name(node)


def mentions(node: ast.AST, name: str) -> bool:
    return any(last_name(part) == name or getattr(part, "value", None) == name for part in ast.walk(node))
