"""Checks that a function does the same on every step: it branches only on settings."""

from __future__ import annotations

import argparse
import ast
import builtins
import types
from collections.abc import Container, Iterator
from typing import Any

import torch

from gradleak.diagnose.holders.plain.source import Source, is_written, name_of, own_nodes, root_of
from gradleak.heap import objects
from gradleak.heap.census import Census

_CONSTANT = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_FIXED = (*_CONSTANT, tuple, range, type, types.FunctionType, types.ModuleType, torch.nn.Module)
_OPERATORS = (ast.UnaryOp, ast.BoolOp, ast.BinOp, ast.Compare, ast.IfExp, ast.Tuple, ast.List)
# These decide whether a graph is built, as an `if` would.
_SWITCHES = ("set_grad_enabled", "inference_mode", "requires_grad_")
_OWNERS = ("self", "pl_module", "trainer")
_BRANCHES = "branches on something that may change"


class Branches:
    """`rebuilt` are the attributes of constructors that ran in the step, and so are no settings."""

    def __init__(self, source: Source, census: Census, rebuilt: Container[str]) -> None:
        self._source, self._census, self._rebuilt = source, census, rebuilt

    def check(self, function: ast.AST) -> None:
        """Raises Doubt."""
        for node in own_nodes(function):
            if getattr(node, "handlers", None) or type(node).__name__ == "Match":
                raise self._source.doubt(node, _BRANCHES)
            for test in _tests(node):
                if not self._is_setting(test):
                    raise self._source.doubt(test, _BRANCHES)
            if isinstance(node, (ast.For, ast.comprehension)) and self._reads_state(node.iter, set()):
                raise self._source.doubt(node.iter, "loops over something that may change")
            if isinstance(node, ast.Call) and not self._is_fixed_callee(node.func):
                raise self._source.doubt(node, "calls something that may be replaced")

    def _is_setting(self, node: Any, hops: int = 4) -> bool:
        if isinstance(node, _OPERATORS):
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            return all(self._is_setting(part, hops) for part in parts)
        if isinstance(node, ast.Name) and (given := self._assigned_locally(node)) is not None:
            return hops > 0 and all(self._is_setting(value, hops - 1) for value in given)
        if isinstance(node, ast.Attribute) and node.attr == "training":
            # A module that is left in eval() stops training.
            modes = (self._source.parent(use) for name in ("eval", "train") for use in self._attributes(name))
            return not any(
                isinstance(one, ast.Call) and (one.args or one.keywords or name_of(one.func) == "eval") for one in modes
            )
        if isinstance(node, ast.Attribute) and root_of(node) in ("torch", "math"):
            return True
        if isinstance(node, ast.Attribute) and (node.attr in self._rebuilt or not self._is_fixed_owner(node.value)):
            return False
        return isinstance(node, ast.Constant) or self._is_set_once(node, _CONSTANT)

    def _is_fixed_owner(self, node: ast.AST) -> bool:
        """Whether it is the same object on every step, as the batch is not."""
        if isinstance(node, ast.Name):
            return node.id in _OWNERS or (self._assigned_locally(node) is None and not self._is_reassigned(node))
        return isinstance(node, ast.Attribute) and not self._is_reassigned(node) and self._is_fixed_owner(node.value)

    def _is_set_once(self, node: ast.AST, kinds: tuple[type, ...]) -> bool:
        """Whether only a constructor or a module's top level assigns it, and its value is of a kind that stays."""
        if (name := name_of(node)) is None or self._is_reassigned(node):
            return False
        values, is_option = self._values(name, isinstance(node, ast.Name))
        # A library's base class may change an attribute that no line of the user's assigns.
        is_ours = is_option or name == "__name__" or any(map(is_written, self._source.uses(name)))
        is_ours |= all(
            issubclass(type(one), (type, types.FunctionType, types.ModuleType, torch.nn.Module)) for one in values
        )
        return bool(values) and is_ours and all(issubclass(type(one), kinds) for one in values)

    def _is_reassigned(self, node: ast.AST) -> bool:
        source = self._source
        for call in map(source.parent, source.uses("setattr")):
            if any(getattr(argument, "value", None) == name_of(node) for argument in getattr(call, "args", ())[1:2]):
                return True
        for use in filter(is_written, source.uses(str(name_of(node)))):
            scope = source.scope(use)
            if isinstance(use, ast.Name) and not isinstance(scope, (ast.Module, ast.ClassDef)):
                shared = (one.names for one in own_nodes(scope) if isinstance(one, (ast.Global, ast.Nonlocal)))
                if isinstance(node, ast.Name) and any(use.id in names for names in shared):
                    return True
            elif not source.is_in_constructor(use) and (not isinstance(scope, ast.Module) or source.is_in_loop(use)):
                # A global that shares an attribute's name is another thing.
                is_same = isinstance(node, ast.Name) == isinstance(use, ast.Name)
                if is_same:
                    return True
        return False

    def _is_fixed_callee(self, node: Any) -> bool:
        if isinstance(node, ast.Name) and (given := self._assigned_locally(node)) is not None:
            # A loop's variable is as fixed as what the loop runs over, which is checked by itself.
            return all(
                isinstance(one, (ast.For, ast.comprehension)) or (one is not None and self._is_fixed_callee_of(one))
                for one in given
            )
        if isinstance(node, ast.Subscript):
            return (
                self._is_fixed_callee(node.value)
                and not self._reads_state(node.slice, set())
                and not _compares(node.slice)
            )
        return not self._is_reassigned(node) if name_of(node) else self._is_fixed_callee_of(node)

    def _is_fixed_callee_of(self, value: ast.AST) -> bool:
        """For the value of a variable that is called."""
        if isinstance(value, ast.IfExp):
            return self._is_fixed_callee_of(value.body) and self._is_fixed_callee_of(value.orelse)
        return not self._reads_state(value, set()) and not _compares(value) and not self._is_reassigned(value)

    def _reads_state(self, node: ast.AST, seen: set[str]) -> bool:
        """Whether it depends on an attribute that may change, and not only on settings, modules and the batch."""
        for part in ast.walk(node):
            if isinstance(part, ast.Attribute) and root_of(part) in _OWNERS:
                above = self._source.parent(part)
                is_called = isinstance(above, ast.Call) and above.func is part
                if not (is_called or name_of(part) == "hparams" or self._is_set_once(part, _FIXED)):
                    return True
            elif isinstance(part, ast.Name) and part.id not in seen:
                seen.add(part.id)
                given = self._assigned_locally(part) or ()
                if any(self._reads_state(one, seen) for one in given if isinstance(one, ast.expr)):
                    return True
        return False

    def _assigned_locally(self, node: ast.Name) -> list[Any] | None:
        """What a function's variable is given: values, loops, and None for anything else. None for a global."""
        scope = self._source.scope(node)
        while not isinstance(scope, ast.Module):
            if not isinstance(scope, ast.ClassDef):
                parameters = [one for one in ast.walk(scope.args) if isinstance(one, ast.arg) and one.arg == node.id]
                writes = [
                    one
                    for one in ast.walk(scope)
                    if isinstance(one, ast.Name) and one.id == node.id and is_written(one)
                ]
                if parameters or writes:
                    return [None] * len(parameters) + [self._given_by(one) for one in writes]
            scope = self._source.scope(scope)
        return None

    def _given_by(self, target: ast.Name) -> ast.AST | None:
        statement = self._source.around(target, (ast.stmt, ast.comprehension, ast.NamedExpr))
        if isinstance(statement, (ast.For, ast.comprehension)):
            return statement
        return statement.value if isinstance(statement, ast.Assign) else None

    def _attributes(self, name: str) -> list[ast.Attribute]:
        return [use for use in self._source.uses(name) if isinstance(use, ast.Attribute)]

    def _values(self, name: str, is_global: bool) -> tuple[list[object], bool]:
        """All that the name stands for now, and whether it is an option on a namespace or in `hparams`."""
        census, shapes = self._census, self._census.sizer.shapes
        holders = [*census.namespaces.values(), *([vars(builtins)] if is_global else ())]
        options: list[dict[str, Any]] = []
        kinds: dict[int, type] = {}
        for place in () if is_global else census.places.values():
            kind, own = type(place.obj), objects.attributes(place.obj, shapes.of(place.obj))
            if issubclass(kind, (argparse.Namespace, types.SimpleNamespace)):
                options.append(own)
            elif place.name == "_hparams" and issubclass(kind, dict):
                options.append(dict(dict.items(place.obj)))  # type: ignore[arg-type]
            elif census.is_owned(kind):
                kinds.update((id(base), base) for base in objects.lineage(kind))
                holders.append({**own, **own.get("_modules", {})})
        holders += map(objects.members, kinds.values())
        return [one[name] for one in (*holders, *options) if name in one], any(name in one for one in options)


def _tests(node: Any) -> Iterator[ast.expr]:
    if isinstance(node, (ast.If, ast.IfExp, ast.While)):
        yield node.test
    elif isinstance(node, ast.comprehension):
        yield from node.ifs
    elif isinstance(node, ast.BoolOp):
        yield from node.values[:-1]
    elif isinstance(node, ast.Subscript) and isinstance(node.value, (ast.List, ast.Tuple, ast.Dict)):
        yield node.slice
    elif isinstance(node, ast.Call) and name_of(node.func) in _SWITCHES:
        yield from (*node.args, *(keyword.value for keyword in node.keywords))
    elif isinstance(node, ast.Assign) and "requires_grad" in map(name_of, node.targets):
        yield node.value


def _compares(node: ast.AST) -> bool:
    return any(isinstance(part, (ast.Compare, ast.Mod)) for part in ast.walk(node))
