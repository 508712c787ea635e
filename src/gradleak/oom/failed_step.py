"""The step that failed, measured as the error left it. Numbers and names only."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import Linear, ModuleList, Sequential
from torch.optim import Optimizer

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.snapshot import Snapshot
from gradleak.oom.call_stack import CallStack
from gradleak.oom.pool import Pool
from gradleak.oom.step.batches import Batch
from gradleak.oom.step.inventory import Inventory, optimized_by, state_of
from gradleak.oom.step.meter import StepMeter
from gradleak.oom.step.profile import Profile, activations_among, profile_by_weights, profile_of
from gradleak.oom.step.recording import Recording
from gradleak.oom.step.saved import look_into
from gradleak.oom.step.storages import Tally, own_bytes, plain_tensors
from gradleak.trace.lines import Line

# Tensors of a parameter's size that an optimizer keeps for it, for when it has made none yet.
_STATES = {
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "Adamax", "SparseAdam", "Adadelta", "Rprop"), 2),
    **dict.fromkeys(("RMSprop", "Adagrad", "ASGD", "Lion", "Muon"), 1),
}


@dataclass(frozen=True)
class Layer:
    kind: str
    is_leaf: bool
    is_list: bool
    """Whether its children are a series, as those of a ModuleList are."""
    is_sequential: bool
    features: tuple[int, int] | None = None
    """Those that go into a Linear, and those that come out."""


@dataclass
class FailedStep:
    stage: str = "step"
    line: Line | None = None
    running: list[str] = field(default_factory=list)
    """The paths of the modules that were running, outermost first."""
    layers: dict[str, Layer] = field(default_factory=dict)
    """Every module, in the order of `named_modules()`."""
    is_evaluating: bool = False
    parts: dict[str, int] = field(default_factory=dict)
    in_flight: int = 0
    """Of the other tensors, those that the step was working on."""
    so_far: Profile = field(default_factory=Profile)
    """What was saved at the error."""
    whole: Profile | None = None
    """What was saved when backward began, if the step was traced and got that far."""
    batch: Batch = field(default_factory=dict)
    batch_name: str = "batch"
    fitted: list[Batch] = field(default_factory=list)
    """Earlier batches that compare with `batch`."""
    measured_batch: Batch = field(default_factory=dict)
    """Likewise, that of the step whose activations are known."""
    weights: int = 0
    """Of the models, on whatever device they are."""
    weights_in_half_precision: int = 0
    trainable: int = 0
    full_precision_weights: int = 0
    optimizer: str | None = None
    full_state: int = 0
    """What the optimizers' state takes once it is complete."""


def measure_failure(call_stack: CallStack, pool: Pool, snapshot: Snapshot, meter: StepMeter) -> FailedStep:
    recording = meter.recording or Recording()
    stepped = [*meter.optimizers(), *filter(None, [call_stack.optimizer])]
    inventory = Inventory(snapshot, [*meter.models(), *recording.outermost(), *call_stack.modules[:1]], stepped)
    failure = FailedStep(call_stack.stage, call_stack.line)
    failure.running = [inventory.paths[id(module)] for module in call_stack.modules if id(module) in inventory.paths]
    failure.layers = {path: _layer(module) for path, module in inventory.modules.items()}
    # A frozen teacher is always in evaluation mode, so all of the step's models must be.
    models = [*call_stack.modules[:1], *meter.models()]
    failure.is_evaluating = bool(models) and not any(vars(module).get("training") for module in models)
    _measure_parts(failure, call_stack, pool, inventory, recording, snapshot)
    _compare_batch(failure, call_stack, meter)
    _weigh_models(failure, inventory)
    _foresee_state(failure, inventory, pool.device)
    return failure


def _layer(module: object) -> Layer:
    kind = type(module)
    own = vars(module)
    return Layer(
        objects.name_of(kind),
        is_leaf=not torch_private.module_registries(module)[0],
        is_list=issubclass(kind, (ModuleList, Sequential)),
        is_sequential=issubclass(kind, Sequential),
        features=(own["in_features"], own["out_features"]) if issubclass(kind, Linear) else None,
    )


def _measure_parts(
    failure: FailedStep,
    call_stack: CallStack,
    pool: Pool,
    inventory: Inventory,
    recording: Recording,
    snapshot: Snapshot,
) -> None:
    parts, tally = inventory.parts(pool.device)
    failure.parts = parts
    heads = (*call_stack.tensors, *snapshot.sizer.graph_tensors)
    graph = look_into(tensor for tensor in heads if torch_private.has_graph(tensor))
    saved = activations_among(graph.saved, pool.device, tally.seen)
    failure.so_far = profile_of(saved, recording, inventory)
    if not recording.calls:
        failure.so_far = profile_by_weights(failure.so_far, graph, saved, inventory, "".join(failure.running[-1:]))
    if recording.backwards:
        at_peak = activations_among(recording.saved_at_peak(), pool.device, tally.seen)
        failure.whole = profile_of(at_peak, recording, inventory)
    if torch_private.shows_saved_tensors():
        parts["activations"] = failure.so_far.bytes
    tally.seen.update(storage.identity for storage in saved)
    failure.in_flight = tally.add(call_stack.tensors)
    parts["other_tensors"] += failure.in_flight + inventory.add_others(tally, pool.device)
    if pool.allocated is not None:
        parts["other_tensors"] += max(0, pool.allocated - sum(parts.values()))
        parts["cached"] = pool.cached
    if pool.outside is not None:
        parts["outside_torch"] = pool.outside


def _compare_batch(failure: FailedStep, call_stack: CallStack, meter: StepMeter) -> None:
    """The loop's variable is best, as it is there in backward too. But validation has variables of its own."""
    batches = meter.batches
    if call_stack.stage == "loading":
        return
    current = batches.current(call_stack.frames)
    earlier_inputs = meter.model_inputs.get(failure.running[0]) if failure.running else None
    measured = meter.profile.batch if meter.profile else {}
    have_inputs_changed = bool(earlier_inputs and call_stack.model_inputs and call_stack.model_inputs != earlier_inputs)
    if current and not (have_inputs_changed and current == measured):
        failure.batch = current
        failure.batch_name = batches.name
        failure.fitted = batches.seen
        failure.measured_batch = measured
    elif earlier_inputs and call_stack.model_inputs:
        failure.batch = call_stack.model_inputs
        failure.batch_name = "input"
        failure.fitted = [earlier_inputs]
        failure.measured_batch = earlier_inputs
    elif call_stack.named_batch:
        failure.batch = call_stack.named_batch
        failure.fitted = batches.seen
        failure.measured_batch = measured
    else:
        traced = next(iter(failure.so_far.model_inputs.values()), {})
        failure.batch = traced or call_stack.model_inputs
        failure.batch_name = "input"


def _weigh_models(failure: FailedStep, inventory: Inventory) -> None:
    """By their shapes, as a weight on the meta device has no storage yet."""
    for parameter in {id(parameter): parameter for parameter in inventory.parameters}.values():
        for weight in plain_tensors(parameter):
            size = own_bytes(weight)
            failure.weights += size
            is_full = torch_private.read(weight, "dtype") is torch.float32
            failure.weights_in_half_precision += size // 2 if is_full else size


def _foresee_state(failure: FailedStep, inventory: Inventory, device: str) -> None:
    failure.trainable = _trainable(inventory.parameters, device)
    full = (weight for weight in inventory.parameters if torch_private.read(weight, "dtype") is torch.float32)
    failure.full_precision_weights = Tally(device).add(full)
    sizes: Counter[str] = Counter()
    for optimizer in inventory.optimizers:
        weights = _trainable(optimized_by(optimizer), device)
        made = Tally(device).add(state_of(optimizer))
        sizes[objects.name_of(type(optimizer))] += max(made, weights * _states_per_weight(optimizer))
    failure.full_state = sum(sizes.values())
    failure.optimizer = next((name for name, _ in sizes.most_common(1)), None)


def _trainable(parameters: list[Tensor], device: str) -> int:
    return Tally(device).add(parameter for parameter in parameters if torch_private.requires_grad(parameter))


def _states_per_weight(optimizer: Optimizer) -> int:
    # A subclass from another library may keep its state in fewer bits, so only the class's own name counts.
    name = objects.name_of(type(optimizer))
    if name not in (*_STATES, "SGD"):
        return 0
    groups = vars(optimizer).get("param_groups", [{}])
    extras = ["amsgrad", "centered"]
    if name in ("SGD", "RMSprop"):
        extras.append("momentum")
    return _STATES.get(name, 0) + sum(bool(groups[0].get(option)) for option in extras)
