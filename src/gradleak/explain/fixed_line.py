"""The user's own line with a fix applied. It is given only where the edit is certain, and never decides anything."""

from __future__ import annotations

import ast
from collections.abc import Collection

from gradleak.explain.leak import Leak
from gradleak.faults import reraise_if_signal
from gradleak.trace.lines import Line
from gradleak.trace.record import Stored

_METHODS = {
    "store_item": "item",
    "store_detached": "detach",
    "detach_update": "detach",
    "update_without_grad": "detach",
    "clone_view": "clone",
}
_ADDS_ONE_ITEM = ("append", "appendleft", "add", "put")
_NEEDS_NO_PARENTHESES = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


def fixed_line(leak: Leak, fix_id: str) -> str | None:
    origin, holder = leak.origin, leak.holder
    if origin is None or not origin.is_certain:
        return None
    if fix_id == "detach_argument" and (line := holder.passing_line):
        return _with_method(line, "detach", _arguments(line, holder.graph_variables.get(line, ())))
    if fix_id not in _METHODS or not origin.line.is_users:
        return None
    line, method = origin.line, _METHODS[fix_id]
    if holder.stored is Stored.OTHER:
        # A record has no such method. Its fields do, and all of them must be in sight.
        fields = _arguments(line, holder.graph_variables.get(line, ()))
        return _with_method(line, method, fields) if len(fields) == len(holder.graph_fields) else None
    if method == "item" and holder.stored is not Stored.SCALAR:
        method = "tolist"
    return _with_method(line, method, _stored_value(line, is_container=holder.items > 0))


def _statement(line: Line) -> ast.stmt | None:
    """None for a part of a longer statement."""
    try:
        body = ast.parse(line.text).body
    except (SyntaxError, ValueError) as error:
        reraise_if_signal(error)
        return None
    return body[0] if len(body) == 1 else None


def _stored_value(line: Line, is_container: bool) -> list[ast.expr]:
    statement = _statement(line)
    if isinstance(statement, (ast.Assign, ast.AugAssign)):
        target, *others = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        if others or isinstance(target, (ast.Tuple, ast.List)):
            return []
        items = _new_items(statement.value)
        if items or (is_container and not isinstance(target, ast.Subscript)):
            return items if len(items) == 1 else []
        return [statement.value]
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call) and len(call.args) == 1:
        return call.args if getattr(call.func, "attr", None) in _ADDS_ONE_ITEM else []
    return []


def _new_items(value: ast.expr) -> list[ast.expr]:
    """What `[*old, new]`, `old + [new]` or a comprehension puts into its container."""
    if isinstance(value, ast.BinOp):
        return _new_items(value.left) + _new_items(value.right)
    if isinstance(value, (ast.List, ast.Tuple)):
        return [item for item in value.elts if not isinstance(item, ast.Starred)]
    if isinstance(value, ast.ListComp):
        return [value.elt]
    return [value.value] if isinstance(value, ast.DictComp) else []


def _arguments(line: Line, names: Collection[str]) -> list[ast.expr]:
    """Where the line's call or record is given one of these variables as it is."""
    value = getattr(_statement(line), "value", None)
    found = []
    parts = [*value.args, *(keyword.value for keyword in value.keywords)] if isinstance(value, ast.Call) else [value]
    for part in parts:
        if isinstance(part, ast.Name) and part.id in names:
            found.append(part)
        elif isinstance(part, (ast.Tuple, ast.List)):
            parts += part.elts
        elif isinstance(part, ast.Dict):
            parts += part.values
    return list(found)


def _with_method(line: Line, method: str, values: list[ast.expr]) -> str | None:
    if not values:
        return None
    # The parser counts columns in bytes.
    text = line.text.encode()
    for value in sorted(values, key=lambda value: -value.col_offset):
        if isinstance(value, ast.Call) and getattr(value.func, "attr", None) == "detach" and method == "item":
            source = text[value.col_offset : value.func.value.end_col_offset]  # type: ignore[attr-defined]
        elif isinstance(value, _NEEDS_NO_PARENTHESES):
            source = text[value.col_offset : value.end_col_offset]
        else:
            source = b"(" + text[value.col_offset : value.end_col_offset] + b")"
        text = text[: value.col_offset] + source + f".{method}()".encode() + text[value.end_col_offset :]
    return text.decode()
