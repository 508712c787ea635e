"""What one step was seen to do: which module made which nodes, and what its graphs saved."""

from __future__ import annotations

import weakref
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradleak import torch_private
from gradleak.heap.collector import collector_paused
from gradleak.oom.step.backward import Backward, follow_backward
from gradleak.oom.step.batches import Batch, arguments_of, frames_above, shapes_of, tensors_among, variables_of
from gradleak.oom.step.inventory import all_parameters_of
from gradleak.oom.step.saved import Saved, describe_held, look_into, squares_in
from gradleak.oom.step.storages import Tally, gradients_of, own_bytes, shape_of
from gradleak.oom.step.trace import OnReturn
from gradleak.sensors.usage import Usage

_BACKWARDS = ("backward", "grad")
_ZERO_GRAD = "zero_grad"
TRACED = frozenset({torch_private.MODULE_CALL, torch_private.OPTIMIZER_STEPPED, _ZERO_GRAD, *_BACKWARDS})
# L-BFGS and inner loops repeat one backward many times in a step.
_MOST_BACKWARDS = 6


def is_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name in _BACKWARDS and frame.f_globals is vars(torch.autograd)


class Call(NamedTuple):
    module: weakref.ref[Module]
    caller: Call | None
    input_bytes: int

    def outermost(self) -> Call:
        call = self
        while call.caller is not None:
            call = call.caller
        return call

    def modules(self) -> Iterator[Module]:
        """Innermost first. One that was made for the call alone has died."""
        call: Call | None = self
        while call is not None:
            if (module := call.module()) is not None:
                yield module
            call = call.caller


@dataclass
class Pass:
    """One backward, and the forward pass that led to it."""

    number: int
    """The sequence number of the first node after it."""
    saved: dict[int, Saved]
    held: list[Saved]
    """What the running functions' variables held, which backward cannot free."""
    backward: Backward | None
    has_packed_tensors: bool
    retains_graph: bool
    gradients_in_backward: int
    """The bytes of those that were there when it began."""
    cleared_before_forward: bool
    cleared_before_backward: bool
    usage_before: dict[str, Usage]
    usage_after: dict[str, Usage] = field(default_factory=dict)


class Recording:
    """Give `on_call` to a trace of the functions in TRACED. It keeps no module, tensor or node alive.

    Args:
        measures: False only looks out for optimizers.
    """

    def __init__(self, measures: bool = True, read_usage: Callable[[], dict[str, Usage]] = dict) -> None:
        self.read_usage = read_usage
        self.usage_before: dict[str, Usage] = {}
        """When the forward pass that is under way began."""
        self.passes: list[Pass] = []
        self.outputs: list[Saved] = []
        """Of the last call of an outermost module."""
        self.sequences_first: list[tuple[int, ...]] = []
        """The inputs of modules that take the batch on their second axis."""
        self.calls: list[Call] = []
        self.inputs: list[tuple[weakref.ref[Module], Batch]] = []
        """Of each call of an outermost module."""
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.gradients: dict[int, int] = {}
        """Bytes after any backward, by the identity of the parameter."""
        self.backwards = 0
        self.is_whole = True
        """Whether each graph could be measured to its end."""
        self.has_missed_forward = False
        """Whether a graph was older than the recording, as in a loop that is first noticed at its backward."""
        self._is_cleared = self._was_cleared_before_forward = False
        self._next_number = torch_private.next_sequence_number
        self._first_number = self._next_number()
        self._numbers = [0]
        self._running: list[Call | None] = [None]
        self._measures = measures
        self._is_in_backward = False

    def on_call(self, frame: FrameType) -> OnReturn | None:
        # Checkpointing runs modules and backward again inside backward.
        if self._is_in_backward or torch_private.is_jit_tracing():
            return None
        name = frame.f_code.co_name
        if not self._measures and name != torch_private.OPTIMIZER_STEPPED:
            return None
        if name in _BACKWARDS:
            return self._start_backward(frame) if is_backward(frame) else None
        owner: Any = (variables := frame.f_locals).get("self")
        if name == _ZERO_GRAD:
            self._is_cleared |= variables.get("set_to_none") is not False
            return None
        if issubclass(type(owner), Module):
            return self._enter(owner, variables)
        if issubclass(type(owner), Optimizer) and all(known() is not owner for known in self.optimizers):
            self.optimizers.append(weakref.ref(owner))
        return None

    def outermost(self) -> list[Module]:
        return list({id(module): module for ref, _ in self.inputs if (module := ref()) is not None}.values())

    def batch(self) -> Batch:
        """The first model's inputs. If the step also evaluates it, those of the call that a backward went through."""
        calls = [call for call in self.calls if call.caller is None]
        given = [(call, inputs) for call, (_, inputs) in zip(calls, self.inputs) if inputs]
        if not given:
            return {}
        first, first_inputs = given[0]
        savers = (self.call_at(storage.number) for recorded in self.passes for storage in recorded.saved.values())
        trained = {id(call.outermost()) for call in savers if call is not None}
        for call, inputs in given:
            if call.module is first.module and id(call) in trained:
                return inputs
        return first_inputs

    def call_at(self, number: int) -> Call | None:
        """The innermost call that was running when the node with this sequence number was made."""
        return self._running[bisect_right(self._numbers, number) - 1]

    def saved_at_peak(self) -> list[Saved]:
        peaks = (list(recorded.saved.values()) for recorded in self.passes)
        return max(peaks, key=lambda saved: sum(storage.bytes for storage in saved), default=[])

    def _enter(self, module: Module, variables: dict[str, Any]) -> OnReturn:
        caller = self._running[-1]
        inputs = (*variables.get("args", ()), *variables.get("kwargs", {}).values())
        with torch_private.no_overrides():
            first = next((tensor for tensor in inputs if issubclass(type(tensor), Tensor)), None)
            call = Call(weakref.ref(module), caller, 0 if first is None else own_bytes(first))
            if caller is None:
                self.inputs.append((call.module, shapes_of(arguments_of(variables))))
            if first is not None and vars(module).get("batch_first") is False and len(shape_of(first)) == 3:
                self.sequences_first.append(shape_of(first))
        if not self.usage_before and self.backwards < _MOST_BACKWARDS:
            self.usage_before = self.read_usage()
            self._was_cleared_before_forward = self._is_cleared
        self.calls.append(call)
        self._run(call)
        return partial(self._leave, caller)

    def _leave(self, caller: Call | None, output: object) -> None:
        self._run(caller)
        if caller is None:
            with torch_private.no_overrides():
                self.outputs = describe_held(tensors_among({"output": output}))

    def _run(self, call: Call | None) -> None:
        self._numbers.append(self._next_number())
        self._running.append(call)

    def _start_backward(self, frame: FrameType) -> OnReturn:
        self.backwards += 1
        leaves: list[Tensor] = []
        if self.backwards <= _MOST_BACKWARDS:
            with collector_paused(), torch_private.no_overrides():
                leaves = self._record_pass(frame)
        self._is_in_backward = True
        return partial(self._end_backward, leaves)

    def _record_pass(self, frame: FrameType) -> list[Tensor]:
        """Returns the graph's leaves."""
        heads, retains_graph = torch_private.backward_arguments(frame)
        graph = look_into(heads)
        saved = graph.saved
        leaves = [leaf for _, leaf in graph.leaves]
        self.is_whole = self.is_whole and graph.is_whole
        self.has_missed_forward |= any(storage.number < self._first_number for storage in saved)
        # What was saved before an earlier backward, for this one, was alive beside that one's graph.
        for earlier in self.passes:
            earlier.saved.update((storage.identity, storage) for storage in saved if storage.number < earlier.number)
        held = (tensor for caller in frames_above(frame.f_back) for tensor in tensors_among(variables_of(caller)))
        self.passes.append(
            Pass(
                number=self._next_number(),
                saved={storage.identity: storage for storage in saved},
                held=describe_held(tensor for tensor in held if not issubclass(type(tensor), torch.nn.Parameter)),
                backward=follow_backward(graph.walked, squares_in(saved)),
                has_packed_tensors=graph.has_packed_tensors,
                retains_graph=retains_graph,
                gradients_in_backward=Tally().add(gradients_of(leaves).values()),
                cleared_before_forward=self._was_cleared_before_forward,
                cleared_before_backward=self._is_cleared,
                usage_before=self.usage_before or self.read_usage(),
            )
        )
        self.usage_before = {}
        self._is_cleared = False
        return leaves

    def _end_backward(self, leaves: list[Tensor], _: object) -> None:
        """The gradients are measured now, as many loops have dropped them by the end of the step."""
        self._is_in_backward = False
        if self.backwards > _MOST_BACKWARDS:
            return
        self.passes[-1].usage_after = self.read_usage()
        # Sharded parameters are no leaves of the graph, and nor are those inside a reentrant checkpoint.
        parameters = [*leaves, *all_parameters_of(self.outermost())]
        tally = Tally()
        with collector_paused(), torch_private.no_overrides():
            for identity, gradient in gradients_of(parameters).items():
                self.gradients[identity] = max(tally.add([gradient]), self.gradients.get(identity, 0))
