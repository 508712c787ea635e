"""What the user's source says about a holder: the line that fills it."""

from __future__ import annotations

import ast
import itertools
import re
import types
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from gradleak.diagnose import source, stores
from gradleak.diagnose.aliases import aliases_of
from gradleak.diagnose.holders.holder import Holder, holds_logged_values, is_hook_registry
from gradleak.diagnose.source import Site
from gradleak.diagnose.store_fit import StoreFit
from gradleak.diagnose.variables import Code
from gradleak.heap import objects
from gradleak.heap.census import Census, Place
from gradleak.heap.user_code import is_library_file


class Origin(NamedTuple):
    """The line that fills a holder."""

    site: Site | None = None
    name: str = ""
    """What that line calls the holder."""
    nearby: Sequence[Site] = ()
    """The statements that use that name."""
    is_attribute: bool = False


def origin_of(holder: Holder, census: Census, has_graphs: bool) -> Origin:
    place = holder.place
    if holder.stem:
        return Origin(source.best(census.code.sites("setattr"), partial(_sets_attribute, holder.stem)))
    if is_hook_registry(place):
        return Origin(_hook_site(place, census))
    if holds_logged_values(place):
        return Origin(source.best(census.code.sites("log"), _logs_a_built_name))
    if holder.is_pyplot:
        makers = ("subplots", "figure")
        found = source.sites(census.files, "pyplot")
        return Origin(source.best(found, lambda site: any(name in makers for name, _ in site.calls())))
    if objects.is_lru_cache(place.obj) and (cached := source.plain_function(vars(place.obj).get("__wrapped__"))):
        return Origin(next(iter(source.sites_in(cached)), None))
    if type(place.obj) is types.GeneratorType and not is_library_file(place.obj.gi_code.co_filename):
        return _generator_origin(place.obj.gi_code)
    named = [one for one in place.ancestry() if one.name]
    fallback = Origin()
    # The deepest name on the path that the user's code stores to. A root counts only if there is no other.
    for one in [one for one in named if one.parent] or named:
        name = str(one.name)
        nearby = sites_about(one, census)
        made = type(place.obj) is itertools.cycle and stores.creating_site(nearby, name)
        hint = "val" if holder.phase == "validation" else "train"
        is_attribute = bool(one.parent) and one.path.endswith(f".{name}")
        owners = list(map(objects.name_of, objects.lineage(type(one.parent.obj)))) if one.parent else []
        parent = one.parent.name if one.parent else None
        fit = StoreFit(holder, one, has_graphs, owners, census)
        site = made or stores.storing_site(nearby, name, hint, owners if is_attribute else (), parent, fit)
        is_sure = made or (site and stores.is_sure_store(site, name, one is named[0]))
        write = None if is_sure else _write_through_an_alias(nearby, name, census)
        site = write or site
        if site and (made or write or stores.stores_in_loop(site, name)):
            return Origin(
                site, name, [other for other in nearby if one.parent or other.file == site.file], is_attribute
            )
        if site and not fallback.site:
            fallback = Origin(site, name, nearby, is_attribute)
    return fallback


def code_of(census: Census) -> Code:
    kinds = {id(type(place.obj)): type(place.obj) for place in census.places.values()}
    lineages = [set(map(objects.name_of, objects.lineage(kind))) for kind in kinds.values()]
    return Code(census.code.sites, census.code.sites_in, lineages)


def _write_through_an_alias(nearby: Sequence[Site], name: str, census: Census) -> Site | None:
    """`weight.lerp_(...)`, under `for weight in self.teacher.parameters()`."""
    found = aliases_of([site for site in nearby if not site.is_set_up], name, code_of(census))
    return next((site for alias, uses in found for site in uses if stores.writes_in_place(site, alias)), None)


def _generator_origin(code: types.CodeType) -> Origin:
    """Reading a generator's variables by name would keep them alive, so the source must say which one grows."""
    nearby = source.sites_of(code)
    found = (Origin(stores.adding_site(nearby, name), name, nearby) for name in code.co_varnames)
    return next((origin for origin in found if origin.site), Origin())


def _sets_attribute(stem: str, site: Site) -> bool:
    return stem in site.text and any(name == "setattr" for name, _ in site.calls())


def sites_about(place: Place, census: Census) -> list[Site]:
    if place.parent and type(place.parent.obj) is types.FunctionType and not place.path.endswith(f".{place.name}"):
        return source.sites_sharing(place.parent.obj, str(place.name))
    bases = objects.lineage(type(place.parent.obj)) if place.parent else _classes_sharing(place, census)
    homes = [(objects.name_of(base), file) for base in bases if census.is_owned(base) for file in source.files_of(base)]
    files = [file for _, file in homes]
    found = census.code.sites(str(place.name), files)
    is_known = bool(files) or place.parent is None
    # `self.name` in some other class is some other thing, even if that class has the same name.
    return [
        one for one in found if not is_known or (one.owner, one.file) in homes or f"self.{place.name}" not in one.text
    ]


def _classes_sharing(root: Place, census: Census) -> list[type]:
    """For a class attribute, the classes whose methods reach it through `self`."""
    kinds = {id(type(place.obj)): type(place.obj) for place in census.places.values()}
    lineages = map(objects.lineage, kinds.values())
    owner = root.path.rpartition(".")[0]
    return [base for lineage in lineages if owner in map(objects.name_of, lineage) for base in lineage]


def _hook_site(place: Place, census: Census) -> Site | None:
    hook = source.plain_function(place.newest)
    files = [hook.__code__.co_filename] if hook and not is_library_file(hook.__code__.co_filename) else []

    def score(site: Site) -> float:
        if not any(name and re.fullmatch(r"register_\w*hook", name) for name, _ in site.calls()):
            return 0
        is_this_hook = hook and (hook.__name__ in site.text or hook.__code__.co_firstlineno == site.node.lineno)
        return 1 + 2 * bool(is_this_hook) + (site.function != "__init__")

    return source.best(source.sites([*files, *census.files], "register_"), score)


def _logs_a_built_name(site: Site) -> bool:
    return any(name == "log" and isinstance(call.args[0], ast.JoinedStr) for name, call in site.calls() if call.args)
