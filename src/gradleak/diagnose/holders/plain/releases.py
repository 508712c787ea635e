"""Checks that no line could release a holder, or any of the objects that own it."""

from __future__ import annotations

import ast
import builtins
import types
from collections.abc import Container
from typing import Any

from gradleak.diagnose.holders.plain.source import LOOPS, Doubt, Source, is_self, is_written, name_of, root_of
from gradleak.heap import objects
from gradleak.heap.census import Census, Place
from gradleak.heap.objects import Link
from gradleak.locate.by_name import CONSTRUCTORS
from gradleak.locate.lines import Line

_BY_TEXT = ("setattr", "delattr", "getattr", "vars")
_REFLECTION = ("__dict__", "__setattr__", "_buffers", "_parameters", "_modules", "register_buffer", *CONSTRUCTORS)
_NEW_CONTAINERS = ("list", "dict", "defaultdict", "OrderedDict", "field")
_READS = (ast.For, ast.comprehension, ast.Compare, ast.BinOp, ast.UnaryOp, ast.If, ast.Assert, ast.FormattedValue)
_BUILTINS = vars(builtins).keys() - _BY_TEXT
_MAY_RELEASE = "could release it"


class Releases:
    """
    Args:
        store: The line that was seen to add to it.
        checked: The identities of the functions that are known to do the same on every step.
    """

    def __init__(self, source: Source, census: Census, place: Place, store: Line, checked: Container[int]) -> None:
        self._source, self._census, self._store, self._checked = source, census, store, checked
        self._path = list(place.ancestry())
        self._is_chain = not issubclass(type(place.obj), list)
        kinds = [base for one in self._path for base in objects.lineage(type(one.obj))]
        self._classes = {
            (objects.name_of(kind), file)
            for kind in kinds
            for file in [one.__code__.co_filename for one in objects.methods_of(kind).values()] or [""]
        }

    def check(self) -> None:
        """Raises Doubt."""
        containers, leads_to_holder = 0, True
        for index, place in enumerate(self._path):
            # Whoever reaches a container can empty it. An object keeps its attributes until a line assigns them.
            containers += issubclass(type(place.obj), (list, dict, tuple) if containers else (list, dict))
            if place.name and (place.parent or place.scope is not None):
                self._check_name(place, containers, leads_to_holder)
                containers, leads_to_holder = 0, False
            elif not place.is_item and (place.parent or containers or index == 0):
                raise Doubt("the code has no name for it")
        # No attribute leads to a local variable, or to the items in it.
        if type(self._path[-1].scope) is not types.CodeType or not all(one.is_item for one in self._path[:-1]):
            self._check_reflection()
        if self._is_chain and (cuts := self._source.uses("detach_")):
            raise self._source.doubt(cuts[0], _MAY_RELEASE)

    def _check_name(self, place: Place, containers: int, leads_to_holder: bool) -> None:
        source, uses = self._source, self._uses(place)
        is_variable = place.link is not Link.ATTRIBUTE and not issubclass(type(place.scope), type)
        made = [use for use in uses if is_written(use) and source.line(use) != self._store]
        if not is_variable:
            made = list(filter(self._is_set_up, made))
        elif len(made) > 1 or any(source.is_in_loop(use) or self._may_run_again(use, place) for use in made):
            raise source.doubt(made[-1], _MAY_RELEASE)
        for use in made:
            if containers and not _is_new(self._value_given_to(use)):
                raise source.doubt(use, "may share it with other code")
        if containers and not made:
            raise Doubt("it was made where it may be shared with other code")
        for use in uses:
            if use not in made and not self._is_safe(use, containers, leads_to_holder):
                raise source.doubt(use, _MAY_RELEASE)

    def _is_set_up(self, use: Any) -> bool:
        """An owner's constructor may also reach down into its parts, as in `self.head.losses = []`."""
        in_constructor = getattr(self._source.scope(use), "name", None) in CONSTRUCTORS
        if not (in_constructor and root_of(use) == "self"):
            return self._source.is_in_constructor(use)
        return self._may_be_on_path(next(filter(is_self, ast.walk(use))))

    def _value_given_to(self, target: ast.AST) -> ast.AST | None:
        """None where the value goes to another target too."""
        above = self._source.parent(target)
        if isinstance(above, ast.Tuple) and isinstance(values := self._value_given_to(above), ast.Tuple):
            return values.elts[above.elts.index(target)] if len(values.elts) == len(above.elts) else None  # type: ignore[arg-type]
        return getattr(above, "value", None) if len(getattr(above, "targets", ())) <= 1 else None

    def _uses(self, place: Place) -> list[Any]:
        source, uses = self._source, self._source.uses(str(place.name))
        if type(place.scope) is types.CodeType:
            inside = set(map(id, ast.walk(source.definition(place.scope))))
            return [use for use in uses if isinstance(use, ast.Name) and id(use) in inside]
        if type(place.scope) is dict:
            file = place.scope.get("__file__", self._store.file)
            elsewhere = [use for use in uses if isinstance(use, ast.Attribute) and not is_self(use.value)]
            imported = [use for use in uses if isinstance(use, ast.Name) and not self._is_local(use)]
            return [
                use
                for use in (*elsewhere, *imported)
                if source.line(use).file == file or not is_written(use) or use in elsewhere
            ]
        if place.link is not Link.ATTRIBUTE and place.parent:
            return [use for use in uses if isinstance(use, ast.Name)]
        own = [use for use in uses if isinstance(use, ast.Attribute) or source.is_in_constructor(use)]
        return own if place.parent is None else list(filter(self._may_be_on_path, own))

    def _is_local(self, use: ast.Name) -> bool:
        scope = self._source.scope(use)
        if isinstance(scope, (ast.Module, ast.ClassDef)):
            return False
        nodes = list(ast.walk(scope))
        if any(isinstance(one, ast.Global) and use.id in one.names for one in nodes):
            return False
        return any(
            getattr(one, "arg", None) == use.id
            if isinstance(one, ast.arg)
            else isinstance(one, ast.Name) and one.id == use.id and is_written(one)
            for one in nodes
        )

    def _may_be_on_path(self, node: Any) -> bool:
        """`self` in a class that no object on the path belongs to is some other object."""
        subject = node if is_self(node) else getattr(node, "value", None)
        kind = self._source.around(node, ast.ClassDef)
        if kind is None or not (subject is None or is_self(subject)):
            return True
        return not self._classes.isdisjoint({(kind.name, self._source.line(node).file), (kind.name, "")})

    def _may_run_again(self, use: ast.Name, place: Place) -> bool:
        """For the one line that makes a variable. A local also dies when its function returns."""
        if type(place.scope) is not types.CodeType:
            scope = self._source.scope(use)
            return not (isinstance(scope, ast.Module) or getattr(scope, "name", None) in CONSTRUCTORS)
        running = self._census.running
        index = next(index for index, one in enumerate(running) if one.code is place.scope)
        return not running[index].spans_the_run or any(
            self._is_looping(one.code, one.line) for one in running[index + 1 :]
        )

    def _is_looping(self, code: types.CodeType, line: int) -> bool:
        if code.co_name in ("<listcomp>", "<genexpr>", "<dictcomp>"):
            return True
        loops = (one for one in ast.walk(self._source.definition(code)) if isinstance(one, LOOPS))
        return any(loop.lineno <= line <= (loop.end_lineno or line) for loop in loops)

    def _is_safe(self, node: Any, containers: int, leads_to_holder: bool) -> bool:
        """`node` stands for an object that is so many containers above the holder, or above its next owner."""
        above = self._source.parent(node)
        if is_written(node):
            is_extended = isinstance(above, ast.AugAssign) and isinstance(above.op, ast.Add)
            is_stored = self._source.line(node) == self._store and isinstance(node.ctx, ast.Store)
            return leads_to_holder and (is_stored if self._is_chain else is_extended and containers == 1)
        if getattr(above, "func", None) is node and (containers or leads_to_holder):
            return True  # A method that shares its name, such as a tensor's `sum`.
        if not containers and isinstance(above, ast.Subscript) and is_written(above) and not leads_to_holder:
            return False  # A child of a ModuleList is replaced.
        if not containers:
            return not (leads_to_holder and self._is_chain) or self._keeps_its_history(node, above)
        is_list = leads_to_holder and not self._is_chain and containers == 1
        if isinstance(above, ast.Subscript) and above.value is node:
            return not is_written(above) if is_list else self._is_safe(above, containers - 1, leads_to_holder)
        if isinstance(above, ast.Attribute) and isinstance(call := self._source.parent(above), ast.Call):
            if above.attr in ("get", "setdefault") and not is_list:
                return self._is_safe(call, containers - 1, leads_to_holder)
            return above.attr in (
                ("append", "extend") if is_list else ("keys", *("values", "items") * (containers == 1))
            )
        if isinstance(above, ast.Call) and name_of(above.func) == "len":
            return True
        # What is read out of the last container cannot empty it.
        return containers == 1 and (isinstance(above, (*_READS, ast.Starred)) or _is_library_call(above))

    def _keeps_its_history(self, tensor: ast.AST, above: Any) -> bool:
        if isinstance(above, (ast.Attribute, ast.Subscript)) and above.value is tensor:
            is_in_place = is_written(above) or (name_of(above) or "").endswith("_")
            return not is_in_place or id(self._source.scope(tensor)) in self._checked
        return isinstance(above, _READS) or _is_library_call(above) or id(self._source.scope(tensor)) in self._checked

    def _check_reflection(self) -> None:
        """Code that reaches attributes by their text could reach any of the path's."""
        source, names = self._source, {place.name for place in self._path}
        for use in (use for name in _BY_TEXT for use in source.uses(name) if isinstance(use, ast.Name)):
            call = source.parent(use)
            if isinstance(call, ast.Call) and call.args and self._may_reach(call, names):
                raise source.doubt(use, "could release it by its name")
        for member in (use for name in _REFLECTION for use in source.uses(name) if isinstance(use, ast.Attribute)):
            is_set_up = getattr(source.scope(member), "name", None) in CONSTRUCTORS
            if not is_set_up and self._may_be_on_path(member):
                raise source.doubt(member, "could release it by its name")
        if type(self._path[-1].scope) is dict and (uses := source.uses("globals")):
            raise source.doubt(uses[0], "could release it by its name")

    def _may_reach(self, call: ast.Call, names: Container[str | None]) -> bool:
        subject, text = call.args[0], next(iter(call.args[1:]), None)
        if isinstance(text, ast.Constant) and text.value not in names:
            return False
        modules = (variables.get(str(root_of(subject))) for variables in self._census.namespaces.values())
        is_of_a_library = not is_self(subject) and any(type(one) is types.ModuleType for one in modules)
        # What a method does is judged where it is defined.
        is_method = getattr(self._source.parent(call), "func", None) is call
        return not (is_of_a_library or is_method) and (not is_self(subject) or self._may_be_on_path(subject))


def _is_new(value: Any) -> bool:
    if isinstance(value, ast.Call):
        return name_of(value.func) in _NEW_CONTAINERS
    parts = value.values if isinstance(value, ast.Dict) else [value.value] if isinstance(value, ast.DictComp) else []
    is_literal = isinstance(value, (ast.List, ast.Dict, ast.ListComp, ast.DictComp))
    return is_literal and not any(map(name_of, parts))


def _is_library_call(node: Any) -> bool:
    """A builtin or a torch function, which only read what they are given."""
    if not isinstance(node, ast.Call):
        return False
    return root_of(node.func) == "torch" or (isinstance(node.func, ast.Name) and node.func.id in _BUILTINS)
