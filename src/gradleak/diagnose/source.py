"""The user's source as statements. It is read, and never run."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import re
import types
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Callable, NamedTuple

from gradleak.diagnose.syntax import last_name
from gradleak.heap import objects
from gradleak.heap.user_code import is_library_file

MOST_FILES = 300
_MOST_PARSED = 20
_LONGEST_LINE = 160
_SET_UP = {"__init__", "setup", "reset", "<module>"}
_PLAIN_DECORATOR = re.compile(r"torch\.|staticmethod|classmethod|override|rank_zero_only")
# Stands for the test of an `except` or a `case`, for a decorator that may skip the call, and for a loop that may wait.
_UNFORESEEN = ast.Call(ast.Name("unforeseen"), [], [])


@dataclass(frozen=True)
class Site:
    """A statement, and what surrounds it."""

    file: str
    node: ast.stmt
    owner: str | None = None
    function: str = "<module>"
    parameters: frozenset[str] = frozenset()
    guards: tuple[ast.expr, ...] = ()
    """The tests of the blocks around it."""
    passed: tuple[ast.expr, ...] = ()
    """What must be true to get past the early returns above it."""
    loops: tuple[int, ...] = ()
    """The first lines of the loops around it in its function, innermost first."""

    @property
    def is_set_up(self) -> bool:
        return self.function in _SET_UP and not (self.function == "<module>" and self.loops)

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
            if not _is_block_or_statement(child):
                yield from ast.walk(child)

    def calls(self) -> Iterator[tuple[str | None, ast.Call]]:
        return ((last_name(part.func), part) for part in self.parts() if isinstance(part, ast.Call))


class Running(NamedTuple):
    """A line on the stack of a loop that calls the monitor."""

    file: str
    function: str
    line: int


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
    texts = ((file, text_of(file)) for file in list(dict.fromkeys(files))[:MOST_FILES])
    for file, text in itertools.islice(((file, text) for file, text in texts if word in text), _MOST_PARSED):
        yield from parse(file, text)


def text_of(file: str) -> str:
    was_cached = file in linecache.cache
    text = "".join(linecache.getlines(file))
    if not was_cached:
        linecache.cache.pop(file, None)
    return text


def parse(file: str, text: str) -> Iterator[Site]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return iter(())  # The file has been edited since it was imported.
    return _statements(tree, Site(file, ast.Pass()))


def sites_in(function: types.FunctionType) -> list[Site]:
    return sites_of(function.__code__)


def sites_of(code: types.CodeType) -> list[Site]:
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


def _statements(parent: ast.AST, around: Site) -> Iterator[Site]:
    passed = around.passed + (_UNFORESEEN,) * isinstance(parent, ast.While)
    loops = (parent.lineno, *around.loops) if isinstance(parent, (ast.For, ast.While)) else around.loops
    for node in ast.iter_child_nodes(parent):
        if not _is_block_or_statement(node):
            continue
        guards = around.guards
        if isinstance(parent, (ast.If, ast.While)):
            guards += (ast.UnaryOp(ast.Not(), parent.test) if node in parent.orelse else parent.test,)
        elif not isinstance(node, ast.stmt):
            guards += (_UNFORESEEN,)
        site = Site(around.file, node, around.owner, around.function, around.parameters, guards, passed, loops)  # type: ignore[arg-type]
        if isinstance(node, ast.stmt):
            yield site
        if isinstance(node, ast.ClassDef):
            yield from _statements(node, Site(site.file, node, node.name))
        elif isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            names = frozenset(one.arg for one in (*node.args.args, *node.args.kwonlyargs))
            is_gated = not all(_PLAIN_DECORATOR.match(ast.unparse(one)) for one in node.decorator_list)
            inside = Site(site.file, node, site.owner, node.name, names - {"self", "cls"})
            yield from _statements(node, replace(inside, passed=(_UNFORESEEN,) * is_gated))
        elif hasattr(node, "body") or hasattr(node, "cases"):
            yield from _statements(node, site)
        if isinstance(node, ast.If) and isinstance(node.body[-1], (ast.Return, ast.Continue)):
            passed += (ast.UnaryOp(ast.Not(), node.test),)


def _is_block_or_statement(node: ast.AST) -> bool:
    return isinstance(node, ast.stmt) or (hasattr(node, "body") and not isinstance(node, ast.expr))


def best(candidates: Iterable[Site], score: Callable[[Site], float]) -> Site | None:
    """The first site with the highest score, if any is above zero."""
    top, site = max(((score(site), site) for site in candidates), key=lambda pair: pair[0], default=(0, None))
    return site if top > 0 else None
