"""What was seen while a few steps were traced. It holds code and numbers, and no object of the user's."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from dataclasses import dataclass, field
from enum import Enum, auto
from types import CodeType
from typing import NamedTuple

from torch import Tensor

from gradleak.trace.by_name import Mention
from gradleak.trace.lines import Line, Origin


class Stored(Enum):
    SCALAR = auto()
    """A tensor with one element."""
    TENSOR = auto()
    OTHER = auto()


@dataclass
class Store:
    """One line that added to a holder, under one chain of callers."""

    origin: Origin
    functions: tuple[CodeType, ...]
    """Those on the stack within the step, innermost first."""
    first_step: int
    nodes: int = 0
    bytes: float = 0.0
    gets_backward: bool = False
    is_used_later_in_step: bool = False
    """The step's loss was computed from the stored tensor, after the store."""
    is_used_by_later_step: bool = False
    is_passed_in: bool = False
    """Its graph came from the user's calling line, and the call itself adds nothing to a loss."""
    was_checked: bool = False
    """Whether a backward was seen, and its graph could be walked. If not, the four above say nothing."""
    stored: Stored = Stored.OTHER
    graph_variables: dict[Line, frozenset[str]] = field(default_factory=dict)
    """For the line and its callers: their local variables that were tensors with a graph."""
    is_in_standard_library: bool = False
    """The line had just called Python's own library, such as `logging`, which builds no graph of its own."""
    had_other_threads: bool = False
    """Another thread was at work, and so may have made the store while this line ran."""
    lines_run: set[int] = field(default_factory=set)
    """Of the function that the line is in."""
    opened: str | None = None
    """The class of an object with a `close` method, which the line had just made."""


class PackHook(NamedTuple):
    name: str
    unpack: CodeType | None
    origin: Origin


@dataclass
class Trace:
    steps: int = 0
    backwards: int = 0
    """Calls of `backward` and of `autograd.grad`."""
    model_call: Line | None = None
    """The user's line that called an outermost module with gradients on."""
    stores: dict[str, dict[Origin, Store]] = field(default_factory=dict)
    """By the key of the holder."""
    lines_run: dict[CodeType, set[int]] = field(default_factory=dict)
    callers: dict[CodeType, tuple[Line, ...]] = field(default_factory=dict)
    """Of each function's first call."""
    retains_graph: Origin | None = None
    """A backward that was given `retain_graph=True`."""
    hooks: list[tuple[weakref.ref[dict[int, object]], Origin, int]] = field(default_factory=list)
    """Each dict that a hook was registered in, with the line and the step."""
    pack_hooks: dict[Origin, PackHook] = field(default_factory=dict)
    node_numbers: list[int] = field(default_factory=list)
    node_origins: list[Origin | None] = field(default_factory=list)
    """The line that made the nodes from each of `node_numbers` up to the next."""
    lines_on_loss: set[Line] = field(default_factory=set)
    """Those that made a node of a loss, and their callers."""
    tensors: dict[int, tuple[weakref.ref[Tensor], Origin]] = field(default_factory=dict)
    """The tensors that were made, by identity."""

    def stores_into(self, key: str, of_graphs: bool) -> list[Store]:
        """The one that adds most comes first."""
        stores = list(self.stores.get(key, {}).values())
        # A line that gives a variable an older tensor, as `for` does, matters only if no other adds anything.
        stores = [store for store in stores if store.nodes or store.bytes] or stores
        if of_graphs:
            return sorted(stores, key=lambda store: (store.nodes, store.bytes), reverse=True)
        return sorted(stores, key=lambda store: (store.bytes, store.nodes), reverse=True)

    def has_run(self, mention: Mention) -> bool:
        return mention.line.number in self.lines_run.get(mention.code, ())

    def origin_of(self, mention: Mention, is_certain: bool = True) -> Origin:
        return Origin(mention.line, self.callers.get(mention.code, ()), is_certain)

    def origin_of_node(self, number: int) -> Origin | None:
        index = bisect_right(self.node_numbers, number) - 1
        return self.node_origins[index] if 0 <= index < len(self.node_origins) else None

    def surviving_hooks(self) -> list[tuple[dict[int, object], Origin]]:
        """Those of a step before the last, which a healthy run has dropped with its graph."""
        earlier = ((ref(), origin) for ref, origin, step in self.hooks if step < self.steps - 1)
        return [(hooks, origin) for hooks, origin in earlier if hooks]

    def survivors(self) -> list[tuple[Tensor, Origin]]:
        return [(tensor, origin) for ref, origin in self.tensors.values() if (tensor := ref()) is not None]
