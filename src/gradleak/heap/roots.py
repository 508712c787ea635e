"""Where a snapshot starts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple


class Running(NamedTuple):
    """A function on some thread's stack."""

    code: CodeType
    line: int
    variables: Mapping[str, object]
    is_other_thread: bool = False

    def has_made(self, obj: object) -> bool:
        """Whether one of its own variables has `obj`. An argument, or a variable of a closure, outlives the call."""
        code = self.code
        given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *code.co_freevars}
        return any(value is obj and name not in given for name, value in self.variables.items())


@dataclass
class Roots:
    own: Mapping[str, object]
    """The user's objects, under the names that the user knows them by."""
    framework: Mapping[str, object] = field(default_factory=dict)
    """Searched last, so that anything which has a name of the user's is found under that."""
    internals: Mapping[str, object] = field(default_factory=dict)
    """Likewise, but only once something grows. Before Python 3.13, an object whose `__dict__` has been read is slower
    for good, which for a Trainer's parts costs 30 microseconds a step."""
    running: tuple[Running, ...] = ()
    """Outermost first. Their variables are searched with the user's globals."""
    library: Mapping[str, object] = field(default_factory=dict)
    """Globals and variables of libraries that were seen to grow."""
    unnamed: Mapping[str, object] = field(default_factory=dict)
    """Objects that were seen to grow, and that only a `for` loop or other C code holds."""
    gathered: Mapping[str, object] = field(default_factory=dict)
    """Where the framework gathers the results of the loop that is running."""
    modules: tuple[str, ...] = ()
    """Modules whose packages count as the user's even if they are installed."""
    kept_on_purpose: tuple[str, ...] = ()
    """Paths that grow by the framework's design."""

    @property
    def variables(self) -> dict[str, object]:
        """Of this thread's functions. Where two share a name, the inner one's wins."""
        here = (function for function in self.running if not function.is_other_thread)
        return {name: value for function in here for name, value in function.variables.items()}
