"""Fills a Trace from the tracer's events."""

from __future__ import annotations

import gc
import inspect
import weakref
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.walk import SIZING_CAP, walk
from gradleak.heap import objects
from gradleak.heap.collector import all_tensors
from gradleak.heap.frames import forget_locals, frames_from, has_other_working_threads
from gradleak.heap.user_code import is_standard_file
from gradleak.trace.lines import Line, Origin, users_line_above
from gradleak.trace.probe import Gain, Probe
from gradleak.trace.record import PackHook, Store, Stored, Trace
from gradleak.trace.tracer import Call, LineTracer

_MOST_NODES_WALKED = 20_000
_MOST_PENDING = 256
_MOST_RECORDED = 20_000
_NEAREST_NODES = 8
_YOUNGEST = 50
_OBJECTS_PER_EVENT = 100
_EVENTS_PER_GAIN = 30


class _Kept(NamedTuple):
    """A tensor with a graph that a store has kept, as numbers."""

    store: Store
    node: int
    nearest: list[int]
    """That node and the next few below it. A running total has the loss among them."""
    next_node: int
    step: int
    call: Call | None
    """Of the helper or library that the user's line called."""

    @property
    def first_node(self) -> int:
        start = self.call.first_node if self.call else None
        return min(*self.nearest, start or self.node)


class Recorder:
    """
    Args:
        probes: By the key of the holder that they look at.
        notes_tensors: Also note the line that makes each tensor, for those that no holder has.
    """

    def __init__(self, probes: Mapping[str, Sequence[Probe]], notes_tensors: bool) -> None:
        self.trace = Trace()
        self.tracer = LineTracer(self)
        self._probes = [(key, probe) for key, some in probes.items() for probe in some]
        self._notes_tensors = notes_tensors
        self._step_began = self._step_before_began = self._next_node = torch_private.next_sequence_number()
        self._kept: list[_Kept] = []
        self._losses: set[int] = set()
        self._has_copies = False
        self._opened: str | None = None
        self._has_called_standard_library = False
        self._young: dict[int, weakref.ref[Tensor]] = {}
        self._take_baseline()

    def step_ended(self) -> None:
        # In a plain loop, the line that calls the monitor may have stored something first.
        self.line_ended(inspect.currentframe())
        for kept in self._kept:
            kept.store.gets_backward |= not self._losses.isdisjoint(kept.nearest)
            kept.store.is_passed_in &= kept.call is not None and kept.call.is_self_contained
        self.trace.steps += 1
        self._step_before_began, self._step_began = self._step_began, torch_private.next_sequence_number()
        self._kept = [kept for kept in self._kept if kept.step >= self.trace.steps - 1]
        for _, probe in self._probes:
            probe.step_ended()
        self._forget_locals()

    def close(self) -> None:
        self.tracer.stop()
        self._forget_locals()
        self._probes, self._kept, self._young = [], [], {}

    def line_began(self, frame: FrameType) -> None:
        code, trace = frame.f_code, self.trace
        if code not in trace.callers:
            trace.callers[code] = self.tracer.lines(frame.f_back)
        trace.lines_run.setdefault(code, set()).add(frame.f_lineno)
        self._opened = None
        self._has_called_standard_library = False
        if self.tracer.was_running(frame):
            # Python may have taken a copy of the loop's variables. Renewing it keeps no old value alive.
            self._has_copies = frame.f_locals is not None

    def line_ended(self, frame: FrameType | None) -> None:
        for key, probe in self._probes:
            if gain := probe.look(frame, self._step_began):
                self._note_store(key, gain, frame)
        self._note_nodes(frame)
        if self._notes_tensors:
            self._note_new_tensors(frame)

    def called(self, frame: FrameType) -> None:
        code = frame.f_code
        if frame.f_back is not None and frame.f_back.f_trace is not None:
            self._has_called_standard_library |= is_standard_file(code.co_filename)
        if code is torch_private.HOOK_REGISTRATION:
            if len(self.trace.hooks) < _MOST_RECORDED and (origin := self._origin(frame)):
                self.trace.hooks.append((weakref.ref(frame.f_locals["hooks_dict"]), origin, self.trace.steps))
        elif code.co_name == torch_private.MODULE_CALL:
            if self.trace.model_call is None and torch.is_grad_enabled() and _is_outermost_module_call(frame):
                self.trace.model_call = users_line_above(frame)
        elif code.co_name == "__init__":
            self._note_constructor(frame)
        elif torch_private.starts_backward(code):
            self._note_backward(frame)
        elif torch_private.installs_pack_hook(code) and (origin := self._origin(frame)):
            hooks = frame.f_locals["self"]
            pack = objects.plain_function(hooks.pack_hook)
            unpack = objects.plain_function(hooks.unpack_hook)
            name = pack.__name__ if pack else objects.name_of(type(hooks.pack_hook))
            self.trace.pack_hooks[origin] = PackHook(name, unpack.__code__ if unpack else None, origin)

    def _note_constructor(self, frame: FrameType) -> None:
        if self._opened is None and frame.f_code.co_varnames[:1] == ("self",):
            kind = type(frame.f_locals.get("self"))
            if any(objects.member(base, "close") for base in objects.lineage(kind)):
                self._opened = objects.name_of(kind)

    def _take_baseline(self) -> None:
        for _, probe in self._probes:
            probe.look(inspect.currentframe(), self._step_began)
        self._forget_locals()
        if self._notes_tensors:
            self._note_new_tensors(None)

    def _forget_locals(self) -> None:
        if self._has_copies or any(probe.reads_locals for _, probe in self._probes):
            forget_locals()

    def _origin(self, frame: FrameType | None) -> Origin | None:
        lines = self.tracer.lines(frame)
        if frame is None or not lines:
            return None
        # Dynamo makes a compiled function's stores at its end, whatever their lines.
        return Origin(lines[0], lines[1:], is_certain=not torch_private.is_rewritten(frame.f_code))

    def _note_store(self, key: str, gain: Gain, frame: FrameType | None) -> None:
        self.tracer.events_left -= _EVENTS_PER_GAIN
        if (origin := self._origin(frame)) is None:
            return
        stack = list(self.tracer.stack(frame))
        functions = tuple(running.f_code for running, _ in stack)
        store = self.trace.stores.setdefault(key, {}).setdefault(origin, Store(origin, functions, self.trace.steps))
        is_first = not store.nodes
        store.nodes += gain.nodes
        store.bytes += gain.bytes
        store.lines_run = self.trace.lines_run.setdefault(functions[0], set())
        store.is_in_standard_library = self._has_called_standard_library
        store.had_other_threads = store.had_other_threads or has_other_working_threads()
        store.opened = store.opened or self._opened
        if is_first:
            self._note_what_is_stored(store, gain, stack)
        if not gain.heads or len(self._kept) >= _MOST_PENDING:
            return
        call = _call_from_user(stack, origin)
        with torch_private.no_overrides():
            newest = walk(gain.heads, cap=SIZING_CAP, most=_NEAREST_NODES).numbers
            if is_first and call is not None and call.first_node is not None:
                # If the helper reaches the weights by itself, no argument of the call brings the graph.
                inside = walk(gain.heads, cap=SIZING_CAP, oldest=call.first_node, most=_MOST_NODES_WALKED)
                store.is_passed_in = not (inside.leaves or inside.capped)
        next_node = torch_private.next_sequence_number()
        self._kept += [_Kept(store, newest[0], newest, next_node, self.trace.steps, call)] if newest else []

    def _note_what_is_stored(self, store: Store, gain: Gain, stack: Sequence[tuple[FrameType, Call]]) -> None:
        with torch_private.no_overrides():
            store.stored = _kind_of(gain.item)
            if gain.heads:
                self._has_copies = True
                for frame, call in stack:
                    store.graph_variables[Line(frame.f_code.co_filename, call.line)] = _graph_variables(frame)

    def _note_backward(self, frame: FrameType) -> None:
        """Tells which kept tensors a loss depends on: detaching those would change the gradients."""
        self.trace.backwards += 1
        losses, retains_graph = torch_private.backward_arguments(frame)
        for _, running in self.tracer.stack(frame):
            running.is_self_contained = False
        if retains_graph:
            self.trace.retains_graph = self._origin(frame)
        with torch_private.no_overrides():
            self._losses.update(walk(losses, cap=SIZING_CAP, most=_NEAREST_NODES).numbers)
        if not self._kept:
            return
        oldest = max(self._step_before_began, min(kept.first_node for kept in self._kept))
        with torch_private.no_overrides():
            found = walk(losses, cap=SIZING_CAP, oldest=oldest, most=_MOST_NODES_WALKED)
        self.tracer.events_left -= len(found.numbers)
        reached, newest = set(found.numbers), max(found.numbers, default=0)
        for origin in filter(None, set(map(self.trace.origin_of_node, reached))):
            self.trace.lines_on_loss.update((origin.line, *origin.above))
        for store, node, nearest, next_node, step, call in self._kept:
            store.was_checked |= not found.capped and len(found.numbers) < _MOST_NODES_WALKED
            store.gets_backward |= not reached.isdisjoint(nearest)
            if node in reached:
                store.is_used_by_later_step |= step < self.trace.steps
                store.is_used_later_in_step |= step == self.trace.steps and newest >= next_node
            if store.is_passed_in and call is not None and call.first_node is not None:
                store.is_passed_in = not any(call.first_node <= number < call.last_node for number in reached)

    def _note_nodes(self, frame: FrameType | None) -> None:
        if (next_node := torch_private.next_sequence_number()) != self._next_node:
            if len(self.trace.node_numbers) < _MOST_RECORDED:
                self.trace.node_numbers[-1:] = [self._next_node, next_node]
                self.trace.node_origins.append(self._origin(frame))
            self._next_node = next_node

    def _note_new_tensors(self, frame: FrameType | None) -> None:
        trace, origin = self.trace, None
        # What was made last stands at the end of the collector's youngest generation.
        young = all_tensors(generation=0)
        self.tracer.events_left -= 1 + gc.get_count()[0] // _OBJECTS_PER_EVENT
        for tensor in young[-_YOUNGEST:]:
            if (known := self._young.get(id(tensor))) is None or known() is not tensor:
                ref = self._young[id(tensor)] = weakref.ref(tensor)
                if (origin := origin or self._origin(frame)) and len(trace.tensors) < _MOST_RECORDED:
                    trace.tensors[id(tensor)] = ref, origin


def _is_outermost_module_call(frame: FrameType) -> bool:
    return all(outer.f_code is not frame.f_code for outer in frames_from(frame.f_back))


def _kind_of(item: object) -> Stored:
    if not issubclass(type(item), Tensor):
        return Stored.OTHER
    return Stored.SCALAR if torch_private.read(item, "dim")() == 0 else Stored.TENSOR  # type: ignore[arg-type]


def _graph_variables(frame: FrameType) -> frozenset[str]:
    tensors = [(name, value) for name, value in list(frame.f_locals.items()) if issubclass(type(value), Tensor)]
    return frozenset(name for name, tensor in tensors if torch_private.has_graph(tensor))


def _call_from_user(stack: Sequence[tuple[FrameType, Call]], origin: Origin) -> Call | None:
    """The function that the user's nearest calling line called. None if torch called it, as it calls a hook."""
    for (frame, call), (above, _), line in zip(stack, stack[1:], origin.above):
        if frame.f_back is not above:
            return None
        if line.is_users:
            return call
    return None
