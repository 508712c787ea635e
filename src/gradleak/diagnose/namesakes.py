"""Tells an attribute from a variable that only shares its name, as in `losses = torch.stack(self.losses)`."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from gradleak.diagnose.aliases import variables_for
from gradleak.diagnose.source import Site
from gradleak.diagnose.stores import releases
from gradleak.diagnose.syntax import targets_of


def without_namesakes(sites: Sequence[Site], attribute: str) -> list[Site]:
    """The statements that can change the attribute, or that read it."""
    linked = {site.function for site in sites if attribute in variables_for(site, attribute)}
    for site in sites:
        linked.update(str(called) for called, call in site.calls() if any(_reads(one, attribute) for one in call.args))
    related = [
        site
        for site in sites
        if site.function in linked
        or any(_reads(part, attribute) for part in site.parts())
        or not any(_is_variable(part, attribute) for part in site.parts())
    ]
    values = [_without_variable(site, attribute) for site in related]
    return related if any(_may_write_back(site, attribute) for site in values) else values


def _without_variable(site: Site, attribute: str) -> Site:
    """Assigning to the variable leaves the attribute as it was, so only the value's own effects count."""
    node = site.node
    if isinstance(node, ast.Assign) and all(_is_variable(target, attribute) for target in node.targets):
        return replace(site, node=ast.copy_location(ast.Expr(node.value), node))
    return site


def _may_write_back(site: Site, attribute: str) -> bool:
    if site.function == "__init__" or (site.is_set_up and releases(site, attribute) == "empty"):
        return False
    parts = [part for target in targets_of(site.node) for part in ast.walk(target)]
    is_written = any(_reads(part, attribute) or isinstance(part, ast.Slice) for part in parts)
    return is_written or bool(releases(site, attribute)) or any(called == "setattr" for called, _ in site.calls())


def _reads(node: ast.AST, attribute: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == attribute


def _is_variable(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name
