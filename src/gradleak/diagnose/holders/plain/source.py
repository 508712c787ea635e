"""The source that a holder is judged by, as syntax trees. It is read, and never run."""

from __future__ import annotations

import ast
import linecache
import os
import re
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from gradleak.locate.by_name import CONSTRUCTORS
from gradleak.locate.lines import Line

# About half a second of parsing.
_MOST_CHARACTERS = 600_000
_MOST_FILES = 1_000
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Doubt(Exception):
    """Why a holder is not plain, as a clause that the diagnosis can show."""


class Source:
    def __init__(self, files: Iterable[str]) -> None:
        self._texts = {file: _text_of(file) for file in list(dict.fromkeys(files))[: _MOST_FILES + 1]}
        if len(self._texts) > _MOST_FILES:
            raise Doubt("there is too much source to read")
        for file in (file for file, text in self._texts.items() if not text):
            raise Doubt(f"the source of {file} could not be read")
        self._nodes: dict[str, dict[str, list[Any]]] = {}
        """By file and name. Functions stand under "def", and the module under "<module>"."""
        self._places: dict[int, tuple[ast.AST | None, str]] = {}
        self._uses: dict[str, list[Any]] = {}

    def uses(self, name: str) -> list[Any]:
        """Every variable and attribute of that name."""
        if name not in self._uses:
            word = re.compile(rf"\b{re.escape(name)}\b")
            files = [file for file, text in self._texts.items() if name in text and word.search(text)]
            self._uses[name] = [node for file in files for node in self._nodes_of(file).get(name, ())]
        return self._uses[name]

    def definition(self, code: CodeType) -> ast.AST:
        nodes = self._nodes_of(code.co_filename)
        if code.co_name == "<module>" or code.co_name.startswith("<cell"):
            return nodes["<module>"][0]  # type: ignore[no-any-return]
        found = [
            node
            for node in nodes["def"]
            if getattr(node, "name", "<lambda>") == code.co_name
            and min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))) == code.co_firstlineno
        ]
        if len(found) != 1:
            raise Doubt(f"the source of {code.co_name} could not be found")
        return found[0]  # type: ignore[no-any-return]

    def parent(self, node: ast.AST) -> Any:
        return self._places[id(node)][0]

    def line(self, node: ast.AST) -> Line:
        return Line(self._places[id(node)][1], getattr(node, "lineno", 1))

    def doubt(self, node: ast.AST, what: str) -> Doubt:
        return Doubt(f"{self.line(node).location} {what}")

    def around(self, node: ast.AST, kinds: Any) -> Any:
        """The nearest node of those kinds that contains `node`, or None."""
        above = self.parent(node)
        while above is not None and not isinstance(above, kinds):
            above = self.parent(above)
        return above

    def scope(self, node: ast.AST) -> Any:
        """The function, class or module whose own statement it is."""
        return self.around(node, (*FUNCTIONS, ast.ClassDef, ast.Module))

    def is_in_loop(self, node: ast.AST) -> bool:
        return isinstance(self.around(node, (*LOOPS, *FUNCTIONS, ast.Module)), LOOPS)

    def is_in_constructor(self, node: ast.AST) -> bool:
        """Whether it sets up a new object: `self.name` in a constructor, or a name in the body of a class."""
        scope = self.scope(node)
        if isinstance(node, ast.Name):
            return isinstance(scope, ast.ClassDef)
        return getattr(scope, "name", None) in CONSTRUCTORS and is_self(getattr(node, "value", None))

    def _nodes_of(self, file: str) -> dict[str, list[Any]]:
        if file not in self._nodes:
            text = self._texts.setdefault(file, _text_of(file))
            if sum(len(self._texts[one]) for one in (file, *self._nodes)) > _MOST_CHARACTERS:
                raise Doubt("there is too much source to read")
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    nodes: list[ast.AST] = [ast.parse(text)]
            except (SyntaxError, ValueError, RecursionError):
                raise Doubt(f"{file} has been edited since it was imported") from None
            index = self._nodes[file] = {"<module>": nodes[:1], "def": []}
            self._places[id(nodes[0])] = None, file
            for node in nodes:
                if name := "def" if isinstance(node, FUNCTIONS) else name_of(node):
                    index.setdefault(name, []).append(node)
                for child in ast.iter_child_nodes(node):
                    self._places[id(child)] = node, file
                    nodes.append(child)
        return self._nodes[file]


def name_of(node: ast.AST | None) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else None


def is_self(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Name) and node.id == "self"


def root_of(node: ast.AST) -> str | None:
    """`torch`, for `torch.nn.functional.pad`."""
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def is_written(node: ast.AST) -> bool:
    return isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del))


def own_nodes(scope: ast.AST) -> Iterator[Any]:
    """Those of a function or module, without the functions and classes that it defines."""
    body: Any = getattr(scope, "body", [])
    stack = list(body) if isinstance(body, list) else [body]
    while stack:
        if not isinstance(node := stack.pop(), (*FUNCTIONS, ast.ClassDef)):
            yield node
            stack += ast.iter_child_nodes(node)


def _text_of(file: str) -> str:
    was_cached = file in linecache.cache
    text = "".join(linecache.getlines(file))
    if not was_cached:
        linecache.cache.pop(file, None)
    # An empty `__init__.py` has been read too.
    return text or "\n" * os.path.isfile(file)
