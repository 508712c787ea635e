"""Measures the parts of a run's first step, and adds the optimizer's state when that comes."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Callable

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from gradleak import torch_private
from gradleak.faults import Faults
from gradleak.heap.collector import collector_paused
from gradleak.heap.snapshot import Snapshot
from gradleak.oom.step.batches import Batch, Batches
from gradleak.oom.step.demand import Demand, demand_of
from gradleak.oom.step.inventory import Inventory, all_parameters_of, bare_parameters_of, optimized_by, state_of
from gradleak.oom.step.parts import in_order, measure_parts
from gradleak.oom.step.profile import Profile
from gradleak.oom.step.recording import TRACED, Recording
from gradleak.oom.step.saved import Saved
from gradleak.oom.step.storages import Tally
from gradleak.oom.step.trace import CallTracer
from gradleak.report.memory import StepMemory
from gradleak.sensors.usage import Usage

# The first step may import and load for minutes. If it does, the second is traced instead.
_FIRST_STEP_CALLS = 100_000
_LATER_STEP_CALLS = 1_000_000
_MOST_TRACED_STEPS = 8
# An allocator's pool has settled by this step.
_SETTLED = 3
_TRACING = "tracing a step"
_DEMAND = "finding the largest batch"


class StepMeter:
    """It traces the first step, so that an out-of-memory error there can be explained too.

    Call `stop` when a step ends, then `measure`, and last `start`.
    """

    def __init__(
        self,
        take_snapshot: Callable[[list[Tensor]], Snapshot],
        read_usage: Callable[[], dict[str, Usage]],
        phase: str,
        faults: Faults,
    ) -> None:
        self.demand: Demand | None = None
        self.output: Saved | None = None
        """The largest tensor that the model returned."""
        self.memory: StepMemory | None = None
        self.profile: Profile | None = None
        """Of the step that was measured, if it had a backward."""
        self.recording: Recording | None = None
        """Of the step under way, if that is traced."""
        self.batches = Batches()
        self.model_inputs: dict[str, Batch] = {}
        self.state_grew_by = 0
        """The step by which the optimizers' state had last grown."""
        self.phase = phase
        self.trains_in_training_mode = False
        """Whether the models were in training mode on the step that was measured."""
        self._take_snapshot = take_snapshot
        self._read_usage = read_usage
        self._faults = faults
        self._is_training = phase == "training"
        self._models: list[weakref.ref[Module]] = []
        self._trace: CallTracer | None = None
        self._traced_steps = self._states = 0
        self._wants_trace = True
        self._waits_for_nodes = self._has_spanning_graph = False
        self._optimizers: list[weakref.ref[Optimizer]] = []

    def models(self) -> list[Module]:
        """The outermost modules that the measured step called."""
        return [model for ref in self._models if (model := ref()) is not None]

    def optimizers(self) -> list[Optimizer]:
        return [optimizer for ref in self._optimizers if (optimizer := ref()) is not None]

    def parameters(self) -> list[Tensor]:
        found = all_parameters_of(self.models())
        return found + [parameter for optimizer in self.optimizers() for parameter in optimized_by(optimizer)]

    def start(self) -> bool:
        """Whether the next step is traced, and so must not end without a call of `stop`."""
        if self._wants_trace and self._traced_steps < _MOST_TRACED_STEPS:
            self._faults.run(_TRACING, self._start)
        return self._trace is not None

    def stop(self) -> None:
        trace = self._trace
        self._trace = None
        if trace is not None:
            self._faults.run(_TRACING, self._stop, trace)

    def pause(self) -> None:
        """Validation is no part of the next step, whose trace `start` begins again."""
        if self._trace is not None:
            self.stop()
            self._wants_trace = True
            self._traced_steps -= 1

    def measure(self, step: int, batch: object, device: str, sample: Mapping[str, float]) -> None:
        self._faults.run("measuring where a step's memory goes", self._measure, step, batch, device, sample)

    def _start(self) -> None:
        self._wants_trace = False
        self.recording = self.recording or Recording(self.profile is None, self._read_usage)
        calls = _LATER_STEP_CALLS if self._traced_steps else _FIRST_STEP_CALLS
        self._traced_steps += 1
        self._trace = CallTracer(TRACED, self.recording.on_call, calls)
        self._trace.resume()

    def _stop(self, trace: CallTracer) -> None:
        is_whole = trace.finish()
        if not is_whole:
            self.recording = None
        if trace.error is not None:
            raise trace.error
        self._wants_trace = trace.met_compiler or (not is_whole and self._traced_steps == 1)

    def _measure(self, step: int, batch: object, device: str, sample: Mapping[str, float]) -> None:
        if self._waits_for_nodes and sample.get("nodes_created"):
            self._wants_trace = True
            self._waits_for_nodes = False
        is_new = self.recording is not None or self.memory is None
        if not (is_new or step >= self.batches.due or step <= _SETTLED):
            return
        with collector_paused(), torch_private.no_overrides():
            if is_new:
                self._measure_step(step, batch, device, sample)
            elif step >= self.batches.due:
                self.batches.see(step, batch)
            if self._count_states() != self._states:
                self._update_optimizer(step)
                self._add_pool(sample)
            elif is_new or step <= _SETTLED or self._lacks_outside(sample):
                self._add_pool(sample)

    def _measure_step(self, step: int, batch: object, device: str, sample: Mapping[str, float]) -> None:
        was_traced = self.recording is not None
        recording = self.recording or Recording()
        has_nodes = bool(sample.get("nodes_created"))
        stepped = [optimizer for ref in recording.optimizers if (optimizer := ref()) is not None]
        inputs = recording.batch()
        if not self.batches.seen:
            self.batches.find_variable(batch, inputs)
        shapes = self.batches.see(step, batch)
        self._optimizers = self._optimizers or list(map(weakref.ref, stepped))
        if self.profile is None and (self.memory is None or recording.backwards or not self._is_training):
            called = recording.outermost()
            # Weights and their gradients are most of a snapshot, and the inventory finds them through their modules.
            inventory = Inventory(self._take_snapshot(bare_parameters_of(called)), called, stepped)
            awaits_backward = self._is_training and has_nodes and not recording.backwards
            allocated = int(sample.get("gpu_allocated", 0))
            self.memory, profile = measure_parts(inventory, self.recording, awaits_backward, device, allocated)
            self._remember(inventory, recording, replace(profile, batch=shapes))
            if was_traced:
                self._faults.run(_DEMAND, self._measure_demand, inventory, recording, shapes or inputs, awaits_backward)
            self.state_grew_by = step if self._states else 0
        # A graph may span several steps before its backward, and an optimizer may be hard to find until it steps.
        if was_traced and self._is_training and (self.profile is None or not self._optimizers):
            self._wants_trace = has_nodes or bool(recording.backwards)
            self._waits_for_nodes = not self._wants_trace
        if recording.backwards or not self._wants_trace or self._traced_steps >= _MOST_TRACED_STEPS:
            self.recording = None

    def _measure_demand(self, inventory: Inventory, recording: Recording, batch: Batch, awaits_backward: bool) -> None:
        assert self.memory is not None
        earlier, self.demand = self.demand, None
        # A graph that spans several steps has more than one batch in it.
        self._has_spanning_graph |= awaits_backward
        if not self._has_spanning_graph:
            self.demand = demand_of(recording, inventory, batch, self.memory.device)
        self.output = max(recording.outputs, key=lambda output: output.bytes, default=None)
        # Only the first backward may have moved the peak counter.
        if self.demand and earlier and self.demand.unexplained is None and earlier.batch == batch:
            self.demand.unexplained, self.demand.doubtful = earlier.unexplained, earlier.doubtful

    def _remember(self, inventory: Inventory, recording: Recording, profile: Profile) -> None:
        self._optimizers = list(map(weakref.ref, inventory.optimizers))
        self._models = list(map(weakref.ref, recording.outermost()))
        self._states = self._count_states()
        self.model_inputs = profile.model_inputs
        self.trains_in_training_mode = any(vars(model).get("training") for model in self.models())
        if recording.backwards and not (recording.has_missed_forward and self._traced_steps == 1):
            self.profile = profile

    def _count_states(self) -> int:
        return sum(len(vars(optimizer).get("state", ())) for optimizer in self.optimizers())

    def _update_optimizer(self, step: int) -> None:
        """Accumulated batches, a gradient scaler or a second optimizer can put the state off for many steps."""
        assert self.memory is not None
        self._states = self._count_states()
        self.state_grew_by = step
        tally = Tally(self.memory.device)
        size = sum(tally.add(state_of(optimizer)) for optimizer in self.optimizers())
        self.memory = replace(self.memory, parts={**self.memory.parts, "optimizer": size})

    def _lacks_outside(self, sample: Mapping[str, float]) -> bool:
        return "gpu_outside" in sample and self.memory is not None and "outside_torch" not in self.memory.parts

    def _add_pool(self, sample: Mapping[str, float]) -> None:
        if (memory := self.memory) is None or "gpu_reserved" not in sample:
            return
        parts = {name: size for name, size in memory.parts.items() if name != "cached"}
        tensors = sum(size for name, size in parts.items() if name != "outside_torch")
        parts["cached"] = max(0, int(sample["gpu_reserved"]) - tensors)
        if "gpu_outside" in sample:
            parts["outside_torch"] = int(sample["gpu_outside"])
        self.memory = replace(memory, parts=in_order(parts))
