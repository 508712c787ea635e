"""The rule itself."""

from __future__ import annotations

import ast
from types import CodeType

from torch import Tensor

from gradleak.diagnose.holders.plain.branches import Branches
from gradleak.diagnose.holders.plain.releases import Releases
from gradleak.diagnose.holders.plain.source import Doubt, Source, is_written, name_of
from gradleak.heap import objects
from gradleak.heap.census import Census, Place
from gradleak.heap.user_code import is_framework_file, is_library_file, is_standard_file
from gradleak.locate.by_name import CONSTRUCTORS
from gradleak.locate.trace import Store, Trace

# Their code is part of the function that they stand in.
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_REGISTRIES = ("_forward_hooks", "_forward_pre_hooks", "callbacks")
_CUTS = frozenset({"detach", "detach_", "no_grad", "set_grad_enabled", "inference_mode"})


def doubt_about(place: Place | None, store: Store | None, trace: Trace | None, census: Census) -> str | None:
    """Why the holder is not plain, or None if it is."""
    if place is None or store is None or trace is None or not store.origin.is_certain or not trace.is_whole:
        return "the line that fills it was not seen to run"
    if type(place.obj) is not list and not issubclass(type(place.obj), Tensor):
        return f"a {objects.name_of(type(place.obj))} may be a ring or a cache with a bound"
    try:
        _check(place, store, trace, census)
    except Doubt as doubt:
        return str(doubt)
    return None


def _check(place: Place, store: Store, trace: Trace, census: Census) -> None:
    is_chain, storing = type(place.obj) is not list, store.origin.line
    functions = [
        *store.functions,
        *(code for code in trace.lines_run if is_chain and _may_cut(code, storing.file, trace)),
    ]
    source = Source([*census.files, storing.file, *_files_of_owners(place), *(code.co_filename for code in functions)])
    checked = {
        id(one): one for one in (source.definition(code) for code in functions if code.co_name not in _COMPREHENSIONS)
    }
    Releases(source, census, place, storing, checked).check()
    rebuilt = {name for code in trace.lines_run if code.co_name in CONSTRUCTORS for name in code.co_names}
    branches = Branches(source, census, rebuilt)
    for function in checked.values():
        branches.check(function)
    name = next(one.name for one in place.ancestry() if one.name)
    on_line = [use for use in source.uses(name) if source.line(use) == storing]
    # A write in place needs no name, and neither could it cut the chain.
    if not on_line and not is_chain:
        raise Doubt("the line that fills it knows it by another name")
    # A setter can be given a fresh value by a caller that has not run yet.
    beside = [use for use in source.uses(name) if on_line and source.scope(use) is source.scope(on_line[0])]
    if (
        is_chain
        and beside
        and all(is_written(use) and not isinstance(source.parent(use), ast.AugAssign) for use in beside)
    ):
        raise source.doubt(on_line[0], "could be given a fresh value by another caller")
    _check_hooks(source, store)


def _check_hooks(source: Source, store: Store) -> None:
    """A store in a hook ends when the hook is removed."""
    removals = [use for use in source.uses("remove") if not getattr(source.parent(use), "args", None)]
    registries = (use for name in _REGISTRIES for use in source.uses(name) if isinstance(use, ast.Attribute))
    removals += [
        use for use in registries if is_written(use) or name_of(source.parent(use)) in ("clear", "pop", "remove")
    ]
    for code in store.functions if removals else ():
        is_method = code.co_varnames[:1] == ("self",)
        uses = [use for use in source.uses(code.co_name) if isinstance(use, ast.Attribute) == is_method]
        is_handed_over = any(getattr(source.parent(use), "func", None) is not use for use in uses)
        is_callback = code.co_name.startswith("on_") and any(name_of(use) == "callbacks" for use in removals)
        if is_handed_over or is_callback or code.co_name in ("<lambda>", "__call__"):
            raise source.doubt(removals[0], "could remove the hook that fills it")


def _may_cut(code: CodeType, storing_file: str, trace: Trace) -> bool:
    """Any line of the step may detach a chain: the user's, the storing file's, or a library's that says so."""
    file = code.co_filename
    return (
        not is_library_file(file)
        or file == storing_file
        or not (_CUTS.isdisjoint(code.co_names) or code in trace.under_lightning)
    )


def _files_of_owners(place: Place) -> list[str]:
    """A base class from a library may reset its subclass's state, as a metric's does."""
    kinds = (
        base for one in place.ancestry() if one.parent or one is not place for base in objects.lineage(type(one.obj))
    )
    files = (method.__code__.co_filename for kind in kinds for method in objects.methods_of(kind).values())
    return [file for file in files if not (is_framework_file(file) or is_standard_file(file) or file.startswith("<"))]
