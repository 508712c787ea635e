"""Finds the line of source that stores a thing, by reading the code and never running it."""

from __future__ import annotations

import ast
import linecache
import os
import re
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Callable

from gradleak.diagnose import objects
from gradleak.diagnose.user_code import is_library_file

_MOST_FILES = 300
_MOST_PARSED = 20
_LONGEST_LINE = 160
_ADDS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait", "push"}
_EMPTIES = {"clear", "reset", "zero_", "detach_"}
_TRIMS = {"pop", "popleft", "popitem", "remove"}
_FRESH = {"detach", "zeros", "zeros_like", "empty", "tensor", "list", "dict", "deque", "defaultdict"}
_SET_UP = {"__init__", "setup", "reset", "<module>"}


@dataclass(frozen=True)
class Site:
    """A statement, and what surrounds it."""

    file: str
    node: ast.stmt
    owner: str | None
    function: str
    guards: tuple[ast.expr, ...]

    @property
    def location(self) -> str:
        return location(self.file, self.node.lineno)

    @property
    def text(self) -> str:
        return line_at(self.file, self.node.lineno)

    def parts(self) -> Iterator[ast.AST]:
        """The statement's own expressions, without those of any block under it."""
        yield self.node
        for child in ast.iter_child_nodes(self.node):
            if not isinstance(child, (ast.stmt, ast.ExceptHandler)):
                yield from ast.walk(child)

    def calls(self) -> Iterator[tuple[str | None, ast.Call]]:
        return ((_last_name(part.func), part) for part in self.parts() if isinstance(part, ast.Call))


def location(file: str, line: int) -> str:
    here = os.path.join(os.getcwd(), "")
    return f"{file.removeprefix(here)}:{line}"


def line_at(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    return text if len(text) <= _LONGEST_LINE else text[:_LONGEST_LINE] + " ..."


def files_of(kind: type) -> list[str]:
    """The files that hold the methods of a class. Unlike `inspect`, this also finds a notebook's cells."""
    files: dict[str, None] = {}
    for function in filter(None, map(plain_function, objects.members(kind).values())):
        file = function.__code__.co_filename
        # A library may have lent the class its methods, as `namedtuple` does.
        if not is_library_file(file) or function.__globals__.get("__name__") == objects.module_of(kind):
            files[file] = None
    return list(files)


def plain_function(member: Any) -> types.FunctionType | None:
    """The function under a static or bound method, and under decorators."""
    while type(member) in (staticmethod, classmethod, types.MethodType):
        member = member.__func__
    while type(member) is types.FunctionType and "__wrapped__" in vars(member):
        member = vars(member)["__wrapped__"]
    return member if type(member) is types.FunctionType else None


def sites(files: Iterable[str], word: str) -> Iterator[Site]:
    """Every statement in those of `files` that contain `word`."""
    parsed = 0
    for file in list(dict.fromkeys(files))[:_MOST_FILES]:
        was_cached = file in linecache.cache
        text = "".join(linecache.getlines(file))
        if word not in text:
            if not was_cached:
                linecache.cache.pop(file, None)
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError):
            continue  # The file has been edited since it was imported.
        yield from _statements(file, tree, None, "<module>", ())
        if (parsed := parsed + 1) >= _MOST_PARSED:
            return


def sites_in(function: types.FunctionType) -> list[Site]:
    code = function.__code__
    found = [site for site in sites([code.co_filename], "") if site.node.lineno >= code.co_firstlineno]
    definition = next((site.node for site in found if getattr(site.node, "name", None) == code.co_name), None)
    return [site for site in found if definition and site.node.lineno <= (definition.end_lineno or 0)]


def sites_sharing(function: types.FunctionType, variable: str) -> list[Site]:
    """The statements of the outermost function around `function`, which can all reach a variable that it captures."""
    code = function.__code__
    found = list(sites([code.co_filename], variable))
    for site in found:
        first, last = site.node.lineno, site.node.end_lineno or 0
        if isinstance(site.node, ast.FunctionDef) and first - 1 <= code.co_firstlineno <= last:
            return [one for one in found if first <= one.node.lineno <= last]
    return found


def _statements(
    file: str, parent: ast.AST, owner: str | None, function: str, guards: tuple[ast.expr, ...]
) -> Iterator[Site]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.expr):
            continue
        if isinstance(node, ast.stmt):
            yield Site(file, node, owner, function, guards)
        if isinstance(node, ast.ClassDef):
            yield from _statements(file, node, node.name, "<module>", ())
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield from _statements(file, node, owner, node.name, ())
        else:
            inner = (*guards, node.test) if isinstance(node, (ast.If, ast.While)) else guards
            yield from _statements(file, node, owner, function, inner)


def best(candidates: Iterable[Site], score: Callable[[Site], float]) -> Site | None:
    """The first site with the highest score, if any is above zero."""
    top, site = max(((score(site), site) for site in candidates), key=lambda pair: pair[0], default=(0, None))
    return site if top > 0 else None


def storing_site(candidates: Iterable[Site], name: str, hint: str = "", owners: Sequence[str] = ()) -> Site | None:
    """The statement most likely to add to `name`. It prefers those that mention `hint`.

    `owners` are the classes that `name` is an attribute of, if it is one.
    """

    def score(site: Site) -> float:
        is_local = any(isinstance(target, ast.Name) and target.id == name for target in _targets(site.node))
        strength = 0 if owners and is_local else _store_strength(site, name)
        is_hinted = bool(hint and hint in f"{site.function} {site.text}")
        return strength and strength + 3 * (site.function not in _SET_UP) + 0.5 * is_hinted + 0.75 * (
            site.owner in owners
        )

    return best(candidates, score)


def stores_in_loop(site: Site, name: str) -> bool:
    return _store_strength(site, name) >= 3 and site.function not in _SET_UP


def adding_site(candidates: Iterable[Site], name: str) -> Site | None:
    """A statement that certainly adds to `name`."""
    return best(candidates, lambda site: _store_strength(site, name) >= 4)


def creating_site(candidates: Iterable[Site], name: str) -> Site | None:
    return best(candidates, lambda site: _store_strength(site, name) * (site.function in _SET_UP))


def _store_strength(site: Site, name: str) -> float:
    node = site.node
    if any(_holder_name(target) == name for target in _targets(node)):
        value = getattr(node, "value", None)
        if _is_fresh(value):
            return 0.5
        grows = isinstance(node, ast.AugAssign) or any(isinstance(one, ast.Subscript) for one in _targets(node))
        return 4.25 if grows or (value is not None and _mentions(value, name)) else 3.5
    for method, call in site.calls():
        receiver = _holder_name(call.func.value) if isinstance(call.func, ast.Attribute) else None
        if receiver == name and method and method not in _EMPTIES and (method in _ADDS or method.endswith("_")):
            return 4 if any(map(_is_fresh, call.args)) else 4.25
        if method == name or (method in ("next", "setattr") and _mentions(call, name)):
            return 3
    return 0.25 if any(_last_name(part) == name for part in site.parts()) and not releases(site, name) else 0


def is_trimmed(candidates: Iterable[Site], name: str, has_slots: bool) -> bool:
    """Whether the code seems to bound `name` itself: by dropping or overwriting items, or by a periodic reset."""
    for site in candidates:
        if has_slots and _overwrites_a_slot(site, name):
            return True
        release = releases(site, name)
        if release == "trim" or (release and any(map(_counts, site.guards))):
            return True
    return False


def _overwrites_a_slot(site: Site, name: str) -> bool:
    """`name[key] = value`, with a key that is not plainly new on every step."""
    if not isinstance(site.node, ast.Assign) or _mentions(site.node.value, name):
        return False
    slots = [one for one in _targets(site.node) if isinstance(one, ast.Subscript) and _holder_name(one) == name]
    keys = [ast.unparse(slot.slice) for slot in slots if not isinstance(slot.slice, ast.Constant)]
    return any("%" in key or not re.search(r"step|len\(|count|seen|total|iter|id\(", key) for key in keys)


def is_cleared_each_epoch(candidates: Iterable[Site], name: str) -> bool:
    return any("epoch" in site.function and not site.guards and releases(site, name) for site in candidates)


def releases(site: Site, name: str) -> str | None:
    node = site.node
    if isinstance(node, ast.Delete) and any(_holder_name(target) == name for target in node.targets):
        return "trim"
    for method, call in site.calls():
        if isinstance(call.func, ast.Attribute) and _holder_name(call.func.value) == name:
            if method in _TRIMS:
                return "trim"
            if method in _EMPTIES:
                return "empty"
    if isinstance(node, ast.Assign) and any(_last_name(target) == name for target in _targets(node)):
        if isinstance(node.value, ast.Subscript) and _mentions(node.value.value, name):
            return "trim"
        if any(map(_is_fresh, node.value.elts if isinstance(node.value, ast.Tuple) else [node.value])):
            return "empty"
    return None


def _counts(test: ast.expr) -> bool:
    return any(
        isinstance(part, (ast.Mod, ast.Gt, ast.GtE, ast.Lt, ast.LtE)) or _last_name(part) == "len"
        for part in ast.walk(test)
    )


def _is_fresh(value: ast.AST | None) -> bool:
    """Whether a value is empty, constant or cut off from its graph."""
    if isinstance(value, ast.Call):
        return _last_name(value.func) in _FRESH
    return isinstance(value, ast.Constant) or (isinstance(value, (ast.List, ast.Dict)) and not _children(value))


def _children(literal: ast.List | ast.Dict) -> Sequence[object]:
    return literal.elts if isinstance(literal, ast.List) else literal.keys


def _targets(node: ast.stmt) -> list[ast.expr]:
    if isinstance(node, (ast.AugAssign, ast.AnnAssign)):
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [one for target in targets for one in (target.elts if isinstance(target, ast.Tuple) else [target])]


def _last_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def _holder_name(node: ast.AST) -> str | None:
    """`log` for `self.log`, `self.log[key]` and `self.log.setdefault(key, [])`."""
    while True:
        if isinstance(node, ast.Subscript):
            node = node.value
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            node = node.func.value
        else:
            return _last_name(node)


def _mentions(node: ast.AST, name: str) -> bool:
    return any(_last_name(part) == name or getattr(part, "value", None) == name for part in ast.walk(node))
