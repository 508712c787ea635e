"""What a step takes beside all that is always there, as a function of the size of its batch."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import torch

from gradleak import torch_private
from gradleak.oom.step.backward import square_key
from gradleak.oom.step.batches import Batch, batch_size
from gradleak.oom.step.inventory import Inventory
from gradleak.oom.step.profile import HALF_PRECISION
from gradleak.oom.step.recording import Pass, Recording
from gradleak.oom.step.saved import Saved, squares_in
from gradleak.oom.step.storages import shape_of
from gradleak.sensors.usage import Usage

# Libraries start up in the first step, so resident memory says nothing exact about a smaller climb.
HOST_NOISE = 64 * 1024**2
# glibc maps a block from this size on. Smaller ones leave holes in its heap, which a step cannot fill again.
_ALWAYS_MAPPED = 32 * 1024**2


class Moment(NamedTuple):
    """What is alive at one moment of the measured step, in bytes."""

    fixed: float
    """Gradients and copies of weights."""
    scaling: float
    """In proportion to the batch size."""
    square: float = 0.0
    """The part of `scaling` that grows with the square of the length."""

    def scaling_at(self, length_ratio: float) -> float:
        return length_ratio * (self.scaling + (length_ratio - 1) * self.square)


@dataclass
class Demand:
    """Numbers only. Which moment is the peak depends on the batch, as backward trades activations for gradients."""

    device: str
    batch: Batch
    size: int
    moments: list[Moment] = field(default_factory=list)
    lasting: int = 0
    """Of the moments' bytes, those that are still there when the step ends, as the batch is."""
    gradients: int = 0
    unexplained: float | None = None
    """What the peak counter showed beyond the moments. None if the step did not move it."""
    doubtful: float = 0.0
    """The part of `unexplained` that may not grow with the batch."""
    needs_peak: bool = False
    """Whether the moments are known to miss a part of the step."""
    storages: list[int] = field(default_factory=list)
    """The bytes of each activation."""

    def holes_at(self, size: float, length_ratio: float) -> float:
        """What glibc's heap wastes at this batch size, as fitted to an MLP, a convolutional net and a transformer."""
        scale = length_ratio * size / self.size
        in_heap = scale * sum(storage for storage in self.storages if scale * storage < _ALWAYS_MAPPED)
        return min(1.2 * in_heap, 56 * 1024**2 + 0.15 * in_heap)

    def bytes_at(self, length_ratio: float = 1.0) -> float:
        """The peak for a batch of the same size."""
        highest = max(moment.fixed + moment.scaling_at(length_ratio) for moment in self.moments)
        return highest + length_ratio * ((self.unexplained or 0) - self.doubtful) + self.doubtful

    def size_for(self, room: float, length_ratio: float = 1.0, is_hopeful: bool = False) -> float:
        """The batch size whose peak just fills `room`. `is_hopeful` takes it that the doubtful bytes do not grow."""
        fixed = self.doubtful if is_hopeful else 0.0
        scaling = length_ratio * ((self.unexplained or 0) - fixed)
        return self.size * min(
            (room - moment.fixed - fixed) / max(1.0, moment.scaling_at(length_ratio) + scaling)
            for moment in self.moments
        )


def demand_of(recording: Recording, inventory: Inventory, batch: Batch, device: str) -> Demand | None:
    """Call it when the recorded step has just ended. None if its memory does not go with the batch's first axis."""
    size = batch_size(batch)
    if not size or not recording.is_whole or any(shape[0] == size != shape[1] for shape in recording.sequences_first):
        return None
    parts, resident = inventory.parts(device)
    weights = parts["parameters"]
    demand = Demand(device, batch, size)
    if not recording.passes:
        return _of_inference(demand, recording, weights)
    lasting: dict[int, int] = {}
    for recorded in recording.passes:
        if recorded.backward is None or (size > 1 and size in recorded.backward.pairs):
            return None
        demand.gradients = max(demand.gradients, recorded.backward.gradients)
        # A data set that the batch is cut from is there anyway.
        saved = [storage for storage in recorded.saved.values() if _is_own(storage, device, resident.seen)]
        held = [storage for storage in recorded.held if _is_own(storage, device, resident.seen)]
        held = [storage for storage in held if storage.has_graph or storage.shape in batch.values()]
        copies = _copies_of_weights(saved, inventory)
        demand.storages = max(demand.storages, [storage.bytes for storage in saved], key=sum)
        lasting.update((storage.identity, storage.bytes) for storage in held if not storage.is_freed())
        moments = list(_moments(recorded, saved, held, copies, recorded.gradients_in_backward))
        _compare_with_peak(demand, recorded, moments, held, weights)
        # The first step begins with no gradients. Later ones have those that the loop has not cleared by then.
        carried = recorded.backward.gradients if inventory.gradients else 0
        in_forward = 0 if recorded.cleared_before_forward and recording.optimizers else carried
        in_backward = 0 if recorded.cleared_before_backward and recording.optimizers else carried
        if in_backward > recorded.gradients_in_backward:
            moments = list(_moments(recorded, saved, held, copies, in_backward))
        demand.moments += moments
        demand.moments.append(_end_of_forward(saved, held, copies, max(in_forward, recorded.gradients_in_backward)))
    demand.lasting = sum(lasting.values())
    demand.moments = _highest(demand.moments)
    return demand


def _of_inference(demand: Demand, recording: Recording, weights: int) -> Demand | None:
    """With no graph to read, only the peak counter shows what a forward pass takes."""
    climb = _climb(demand.device, recording.usage_before, recording.read_usage())
    if not climb:
        return None
    outputs = [storage for storage in recording.outputs if storage.device == demand.device and not storage.is_freed()]
    demand.lasting = sum({storage.identity: storage.bytes for storage in outputs}.values())
    demand.moments = [Moment(0, demand.lasting)]
    demand.unexplained = climb
    demand.doubtful = min(climb, weights / 2)  # Autocast's copies of the weights would take this much.
    return demand


def _is_own(storage: Saved, device: str, resident: Set[int]) -> bool:
    is_cut = storage.slice_bytes is not None and not storage.is_freed()
    return storage.device == device and storage.identity not in resident and not is_cut


def _copies_of_weights(saved: Sequence[Saved], inventory: Inventory) -> set[int]:
    """The storages that autocast has made of weights, at most one for each."""
    halves = [storage for storage in saved if storage.dtype in HALF_PRECISION]
    full = (
        weight for weight in inventory.parameters if halves and torch_private.read(weight, "dtype") is torch.float32
    )
    left = Counter(tuple(sorted(shape_of(weight))) for weight in full)
    found = set()
    for storage in halves:
        if left[shape := tuple(sorted(storage.shape))] > 0:
            left[shape] -= 1
            found.add(storage.identity)
    return found


def _moments(
    recorded: Pass, saved: Sequence[Saved], held: Sequence[Saved], copies: Set[int], earlier_gradients: int
) -> Iterator[Moment]:
    """A storage is freed once the oldest node that saved it has run, unless a variable holds it too."""
    assert recorded.backward is not None
    squares = squares_in(saved)
    held_bytes = {storage.identity: storage.bytes for storage in held}
    base = sum(held_bytes.values())
    freed = sorted((storage for storage in saved if storage.identity not in held_bytes), key=lambda kept: kept.number)
    numbers = [storage.number for storage in freed]
    total = [0, *accumulate(storage.bytes for storage in freed)]
    copied = [0, *accumulate(storage.bytes * (storage.identity in copies) for storage in freed)]
    square = [0, *accumulate(storage.bytes * (square_key(storage.shape) in squares) for storage in freed)]
    for point in recorded.backward.points:
        alive = len(freed) if recorded.retains_graph else bisect_right(numbers, point.number)
        yield Moment(
            max(earlier_gradients, point.finished) + point.of_weights + copied[alive],
            base + total[alive] - copied[alive] + point.of_activations,
            square[alive] + point.square,
        )


def _end_of_forward(saved: Sequence[Saved], held: Sequence[Saved], copies: Set[int], gradients: int) -> Moment:
    alive = {storage.identity: storage for storage in (*held, *saved)}.values()
    squares = squares_in(saved)
    copied = sum(storage.bytes for storage in alive if storage.identity in copies)
    # A variable of the loop holds the last step's output until this step's takes its place.
    last_outputs = sum(storage.bytes for storage in held if storage.has_graph and not storage.is_freed())
    return Moment(
        gradients + copied,
        sum(storage.bytes for storage in alive) - copied + last_outputs,
        sum(storage.bytes for storage in alive if square_key(storage.shape) in squares),
    )


def _compare_with_peak(
    demand: Demand, recorded: Pass, moments: Sequence[Moment], held: Sequence[Saved], weights: int
) -> None:
    """No graph shows an operation's own temporaries, a forward pass under `no_grad`, or what a checkpoint remakes."""
    assert recorded.backward is not None
    recomputes = recorded.backward.recomputes or recorded.has_packed_tensors
    demand.needs_peak |= recomputes
    climb = _climb(demand.device, recorded.usage_before, recorded.usage_after)
    # Where the gradients outweigh the activations, the peak comes last, and hides what was recomputed before.
    if climb is None or (recomputes and climb < recorded.backward.gradients):
        return
    at_end = max(recorded.gradients_in_backward, recorded.backward.gradients) + sum(storage.bytes for storage in held)
    unexplained = max(0.0, climb - (max(moment.fixed + moment.scaling for moment in moments) - at_end))
    if unexplained >= (demand.unexplained or 0):
        demand.unexplained = unexplained
        demand.doubtful = min(unexplained, weights / 2) if recomputes else unexplained


def _climb(device: str, before: dict[str, Usage], after: dict[str, Usage]) -> int | None:
    """How far memory was above its level at `after`. None unless that set the process's peak."""
    start, end = before.get(device, Usage(0, 0)), after.get(device)
    # cuDNN's search for the fastest algorithm takes all the workspace that it can get.
    if not before or end is None or end.peak <= start.peak or (device != "cpu" and torch.backends.cudnn.benchmark):
        return None
    climb = end.peak - end.level + max(0, end.unused - start.unused)
    return climb if device != "cpu" or climb >= HOST_NOISE else None


def _highest(moments: Sequence[Moment]) -> list[Moment]:
    """Without those that cannot be the peak at any size or length."""
    kept = []
    scaling = square = -math.inf
    for moment in sorted(moments, reverse=True):
        if moment.scaling > scaling or moment.square > square:
            kept.append(moment)
            scaling, square = max(scaling, moment.scaling), max(square, moment.square)
    return kept
