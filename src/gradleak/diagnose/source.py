"""Finds the line of source that stores a thing, by reading the code and never running it."""

from __future__ import annotations

import ast
import linecache
import os
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Callable

from gradleak.diagnose import objects
from gradleak.diagnose.syntax import holder_name, is_fresh, last_name, mentions, targets_of
from gradleak.diagnose.user_code import is_library_file

_MOST_FILES = 300
_MOST_PARSED = 20
_LONGEST_LINE = 160
_ADDS = {"append", "appendleft", "extend", "add", "insert", "update", "setdefault", "put", "put_nowait", "push"}
_EMPTIES = {"clear", "reset", "zero_", "detach_"}
_TRIMS = {"pop", "popleft", "popitem", "remove"}
_HEAP_TRIMS = {"heappop", "heappushpop", "heapreplace"}
_SET_UP = {"__init__", "setup", "reset", "<module>"}


@dataclass(frozen=True)
class Site:
    """A statement, and what surrounds it."""

    file: str
    node: ast.stmt
    owner: str | None
    function: str
    guards: tuple[ast.expr, ...]
    """The tests of the blocks around it."""
    passed: tuple[ast.expr, ...]
    """What must be true to get past the early returns above it."""

    @property
    def is_set_up(self) -> bool:
        return self.function in _SET_UP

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
        return ((last_name(part.func), part) for part in self.parts() if isinstance(part, ast.Call))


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
        yield from _statements(file, tree)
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
    file: str,
    parent: ast.AST,
    owner: str | None = None,
    function: str = "<module>",
    outer: tuple[ast.expr, ...] = (),
    passed: tuple[ast.expr, ...] = (),
) -> Iterator[Site]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.expr):
            continue
        guards = outer
        if isinstance(parent, (ast.If, ast.While)):
            guards += (ast.UnaryOp(ast.Not(), parent.test) if node in parent.orelse else parent.test,)
        if isinstance(node, ast.stmt):
            yield Site(file, node, owner, function, guards, passed)
        if isinstance(node, ast.ClassDef):
            yield from _statements(file, node, node.name)
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            yield from _statements(file, node, owner, node.name)
        else:
            yield from _statements(file, node, owner, function, guards, passed)
        if isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Return, ast.Continue)):
            passed += (ast.UnaryOp(ast.Not(), node.test),)


def best(candidates: Iterable[Site], score: Callable[[Site], float]) -> Site | None:
    """The first site with the highest score, if any is above zero."""
    top, site = max(((score(site), site) for site in candidates), key=lambda pair: pair[0], default=(0, None))
    return site if top > 0 else None


def storing_site(
    candidates: Iterable[Site], name: str, hint: str = "", owners: Sequence[str] = (), parent: str | None = None
) -> Site | None:
    """The statement most likely to add to `name`. It prefers those that mention `hint`, or spell `parent.name`.

    `owners` are the classes that `name` is an attribute of, if it is one.
    """

    def score(site: Site) -> float:
        is_local = any(isinstance(target, ast.Name) and target.id == name for target in targets_of(site.node))
        strength = 0 if owners and is_local else _store_strength(site, name)
        if not strength:
            return 0
        is_hinted = bool(hint and hint in f"{site.function} {site.text}")
        is_of_owner = site.owner in owners or f"{parent}.{name}" in site.text
        return strength + 3 * (not site.is_set_up) + 0.5 * is_hinted + 0.75 * is_of_owner

    return best(candidates, score)


def stores_in_loop(site: Site, name: str) -> bool:
    return _store_strength(site, name) >= 3 and not site.is_set_up


def adding_site(candidates: Iterable[Site], name: str) -> Site | None:
    """A statement that certainly adds to `name`."""
    return best(candidates, lambda site: _store_strength(site, name) >= 4)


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
    if isinstance(node, ast.Assign) and any(last_name(target) == name for target in targets_of(node)):
        if isinstance(node.value, ast.Subscript) and mentions(node.value.value, name):
            return "trim"
        if any(map(is_fresh, node.value.elts if isinstance(node.value, ast.Tuple) else [node.value])):
            return "empty"
    return None
