"""Searches the whole heap for the variable that keeps an object alive. It takes a second or so: a last resort."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Mapping

from gradleak.heap.objects import is_namespace
from gradleak.heap.user_code import globals_of

_DEEPEST = 16


def holder_of(target: object, variables: Mapping[str, object]) -> str | None:
    """The variable, or the global of any module, that is fewest references away from `target`."""
    starts = list(variables.items())
    for name, module in list(sys.modules.items()):
        prefix = "" if name == "__main__" else f"{name}."
        if name.partition(".")[0] != "gradleak":
            starts += [(f"{prefix}{key}", value) for key, value in list(globals_of(module).items())]
    seen = {id(variables)}
    for _ in range(_DEEPEST):
        level, starts = starts, []
        for path, obj in level:
            if obj is target:
                return path
            if id(obj) not in seen and not _leads_everywhere(obj):
                seen.add(id(obj))
                starts += [(path, child) for child in gc.get_referents(obj) if gc.is_tracked(child)]
    return None


def _leads_everywhere(obj: object) -> bool:
    return issubclass(type(obj), types.ModuleType) or is_namespace(obj)
