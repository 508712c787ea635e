"""The other names under which the source reaches a holder: variables, parameters and other objects' attributes."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradleak.diagnose.source import Site
from gradleak.diagnose.syntax import holder_name, last_name
from gradleak.diagnose.variables import Code

_MOST_HOPS = 4
_MOST_ALIASES = 64


class Alias(NamedTuple):
    name: str
    sites: Sequence[Site]
    """The statements that can use it."""


def aliases_of(sites: Sequence[Site], name: str, code: Code) -> list[Alias]:
    found: dict[tuple[str, str, str | None], Alias] = {}
    level = [Alias(name, sites)]
    for _ in range(_MOST_HOPS):
        links = (link for alias in level for site in alias.sites for link in _links(site, alias.name, code))
        level = []
        for other, where, function in links:
            if (other, where.file, function) not in found and len(found) < _MOST_ALIASES:
                alias = found[other, where.file, function] = Alias(other, _in_scope(other, where, function, code))
                level.append(alias)
    return list(found.values())


def variables_for(site: Site, name: str) -> list[str]:
    """`rows`, for `rows = self.name[key]` and for `for rows in self.name.values()` or `in (self.name, other)`."""
    node = site.node
    if isinstance(node, ast.For) and name in map(holder_name, _sources(node.iter)):
        return [part.id for part in ast.walk(node.target) if isinstance(part, ast.Name)]
    if isinstance(node, ast.Assign) and holder_name(node.value) == name:
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    return []


def _sources(items: ast.expr) -> list[ast.expr]:
    if isinstance(items, ast.Call) and last_name(items.func) in ("zip", "enumerate"):
        return [part for one in items.args for part in _sources(one)]
    return items.elts if isinstance(items, (ast.Tuple, ast.List)) else [items]


def may_spell(text: ast.expr, name: str, file: str, sites: Sequence[Site]) -> bool:
    """Whether the second argument of `getattr` or `setattr`, in `file`, may be `name`."""
    if isinstance(text, ast.Constant):
        return text.value == name
    if isinstance(text, ast.JoinedStr):
        parts = (re.escape(str(one.value)) if isinstance(one, ast.Constant) else ".*" for one in text.values)
        return bool(re.fullmatch("".join(parts), name))
    nearby = (part for site in sites if site.file == file for part in site.parts())
    return any(isinstance(part, ast.Constant) and part.value == name for part in nearby)


def _links(site: Site, name: str, code: Code) -> Iterator[tuple[str, Site, str | None]]:
    """Each new name, where it is given, and the function that it is local to."""
    for variable in variables_for(site, name):
        yield variable, site, site.function
    if isinstance(site.node, ast.Assign) and last_name(site.node.value) == name:
        yield from ((target.attr, site, None) for target in site.node.targets if isinstance(target, ast.Attribute))
    for called, call in site.calls():
        positions = [index for index, argument in enumerate(call.args) if holder_name(argument) == name]
        keywords = [one.arg for one in call.keywords if one.arg and holder_name(one.value) == name]
        for where, function in _definitions(called, code) if called and (positions or keywords) else ():
            parameters = [one.arg for one in function.args.args if one.arg not in ("self", "cls")]
            for parameter in (*(parameters[index] for index in positions if index < len(parameters)), *keywords):
                yield parameter, where, function.name


def _definitions(called: str, code: Code) -> Iterator[tuple[Site, ast.FunctionDef]]:
    for site in (*code.sites(f"def {called}"), *code.sites(f"class {called}")):
        node = site.node
        if isinstance(node, ast.FunctionDef) and node.name == called:
            yield site, node
        elif isinstance(node, ast.ClassDef) and node.name == called:
            yield from ((site, one) for one in node.body if isinstance(one, ast.FunctionDef) and one.name == "__init__")


def _in_scope(name: str, where: Site, function: str | None, code: Code) -> list[Site]:
    if function is None:
        return [site for site in code.sites(name) if code.may_share(name, where, site)]
    return [site for site in code.sites_in(name, [where.file]) if site.function == function]
