"""What would make the failed step fit, and about how much each change saves."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gradleak.oom.causes import Evidence, Kind
from gradleak.oom.earlier import Leftover
from gradleak.oom.need import largest_in, longer_axis, resized, scaling_of
from gradleak.oom.step.batches import batch_size
from gradleak.oom.step.profile import HALF_PRECISION

_MOST_REMEDIES = 3
# An allocator rounds and fragments, so a step is not planned to fill all of its room.
_USABLE_SHARE = 0.9
_SHARE_IF_UNSURE = 0.7
_LEAST_SHARE = 0.05
_NOT_OF_THE_STEP = (Kind.LEAK, Kind.OUTSIDE_TORCH, Kind.GRAPHS_IN_EVALUATION, Kind.GATHERED_LOGITS, Kind.COLLECTION)
# Autocast runs these in float32 on a GPU. On the host it leaves all but the losses the type of their input.
_FULL_PRECISION = re.compile(r"LayerNorm|GroupNorm|Softmax|Loss|Pow|Exp|Log|Sum|Rsqrt")
_FULL_PRECISION_ON_HOST = re.compile(r"LayerNorm|LogSoftmax|Loss")


class Remedy(NamedTuple):
    id: str
    """Its key in `report.remedies`, which has the words."""
    saves: float
    facts: dict[str, Any]


def remedies_for(kind: Kind, evidence: Evidence) -> list[Remedy]:
    """The one that answers the cause, and then those that save most."""
    if kind is Kind.WEIGHTS:
        return list(_smaller_weights(evidence))
    direct = [*_answers(kind, evidence), *_free_leftovers(evidence.held.leftovers), *_gather_less(evidence)]
    need = evidence.need
    failure = evidence.failure
    # Nothing shows that a request far beyond any tensor of the usual steps has to do with the model or the batch.
    is_unrelated = kind is Kind.ONE_STEP and (evidence.pool.asked or 0) > 2 * largest_in(need.profile)
    if kind in _NOT_OF_THE_STEP or is_unrelated or evidence.is_before_any_step:
        return direct
    general = [*_smaller_batch(evidence)]
    if evidence.is_evaluating:
        general += _half_weights(evidence)
    else:
        general += _smaller_state(evidence)
        if failure.stage != "optimizer":
            general += (*_checkpointing(evidence), *_mixed_precision(evidence))
    worthwhile = [remedy for remedy in general if remedy.saves >= _LEAST_SHARE * need.total]
    return [*direct, *sorted(worthwhile, key=lambda remedy: -remedy.saves)][:_MOST_REMEDIES]


def _remedy(name: str, saves: float, **facts: Any) -> Remedy:
    return Remedy(name, saves, facts)


def _answers(kind: Kind, evidence: Evidence) -> Iterator[Remedy]:
    pool = evidence.pool
    failure = evidence.failure
    if kind is Kind.GRAPHS_IN_EVALUATION:
        yield _remedy("no_grad", failure.parts["activations"])
    elif kind is Kind.FRAGMENTATION and not _has_expandable_segments():
        yield _remedy("expandable_segments", pool.cached)
    elif kind is Kind.BATCH:
        yield from _shorter_batch(evidence)
    elif kind is Kind.COLLECTION and (row := evidence.held.collection):
        yield _remedy("detach" if row.has_graph else "keep_less", 0, path=row.path)
    if kind is Kind.OTHER_PROCESS or (
        pool.are_others_known and pool.others > max(pool.shortfall, 0.2 * (pool.total or 0))
    ):
        yield _remedy("other_gpu", pool.others)


def _free_leftovers(leftovers: Sequence[Leftover]) -> Iterator[Remedy]:
    checkpoints = [leftover for leftover in leftovers if leftover.path and leftover.kind == "checkpoint"]
    named = [leftover for leftover in leftovers if leftover.path and leftover.kind != "checkpoint"]
    for name, some in (("delete", named), ("delete_checkpoint", checkpoints)):
        if some:
            yield _remedy(name, sum(leftover.bytes for leftover in some), paths=[leftover.path for leftover in some])
    for garbage in (leftover for leftover in leftovers if leftover.path is None):
        yield _remedy("collect", garbage.bytes)


def _gather_less(evidence: Evidence) -> Iterator[Remedy]:
    if evidence.gathered <= _LEAST_SHARE * sum(evidence.failure.parts.values()):
        return
    yield _remedy("gather_less", 0)
    is_host_too_small = any(risk.facts.get("fits_on_host") is False for risk in evidence.run.risks)
    if evidence.pool.is_gpu and not (evidence.settings.gathers_on_host or is_host_too_small):
        yield _remedy("gather_on_host", 0)


def _smaller_weights(evidence: Evidence) -> Iterator[Remedy]:
    failure = evidence.failure
    if failure.weights_in_half_precision <= _USABLE_SHARE * evidence.pool.within_reach:
        yield _remedy("half_weights", failure.weights - failure.weights_in_half_precision)
    yield _remedy("shard_weights", 0)


def _half_weights(evidence: Evidence) -> Iterator[Remedy]:
    """Only for a process that does not train them."""
    failure = evidence.failure
    if failure.optimizer is None and failure.full_precision_weights:
        yield _remedy("half_weights", failure.full_precision_weights / 2)


def _has_expandable_segments() -> bool:
    settings = (os.environ.get(name, "") for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))
    return any("expandable_segments:True" in setting.replace(" ", "") for setting in settings)


def _room_to_scale(evidence: Evidence) -> float:
    need = evidence.need
    pool = evidence.pool
    # The cache that the failed request could not use may be in the way again.
    room = _USABLE_SHARE * ((need.room or 0) - pool.cached / 2)
    return room - need.fixed - need.weight_copies


def _smaller_batch(evidence: Evidence) -> Iterator[Remedy]:
    need = evidence.need
    size = batch_size(evidence.failure.batch)
    if need.room is None or not need.scaling or evidence.failure.stage == "optimizer":
        return
    # The step did fail, whatever the estimate says.
    share = min(_room_to_scale(evidence) / need.scaling, 1 - evidence.pool.shortfall / need.scaling, 0.75)
    if need.is_lower_bound:
        share *= _SHARE_IF_UNSURE
    if size is None and share >= 0.01:
        yield _remedy("cut_batch", need.scaling * (1 - share), percent=math.floor(100 * share))
    elif size is not None and (fitting := math.floor(size * share)) >= 1:
        yield _remedy(
            "smaller_inference_batch" if evidence.is_evaluating else "smaller_batch",
            need.scaling * (1 - fitting / size),
            size=fitting,
            was=size,
            is_upper_bound=need.is_lower_bound,
            accumulation=math.ceil(evidence.settings.accumulation * size / fitting),
        )


def _shorter_batch(evidence: Evidence) -> Iterator[Remedy]:
    failure = evidence.failure
    measured = evidence.meter.profile
    changed = longer_axis(evidence.usual_batch, failure.batch)
    if changed is None or measured is None or evidence.need.room is None or evidence.is_evaluating:
        return
    axis, fits, too_long = changed
    length = too_long
    room = _room_to_scale(evidence)

    def scaling_at(cut: int) -> int:
        batch = {
            label: tuple(cut if (index, size) == (axis, length) else size for index, size in enumerate(shape))
            for label, shape in failure.batch.items()
        }
        return scaling_of(resized(measured, failure, batch))

    if fits >= too_long or scaling_at(fits) > room:
        return
    while too_long - fits > 1:
        middle = (fits + too_long) // 2
        if scaling_at(middle) <= room:
            fits = middle
        else:
            too_long = middle
    # If the estimate finds room for the batch that failed, it has missed something.
    if too_long < length:
        yield _remedy("shorter_batch", evidence.need.scaling - scaling_at(fits), length=fits, axis=axis)


def _smaller_state(evidence: Evidence) -> Iterator[Remedy]:
    failure = evidence.failure
    state = failure.full_state
    name = failure.optimizer
    if state >= 0.9 * failure.trainable > 0:
        yield _remedy("lighter_optimizer", state, optimizer=name)
        yield _remedy("8_bit_state", 0.75 * state, optimizer=name)
    if failure.stage == "optimizer" and evidence.pool.is_gpu and state > failure.trainable:
        yield _remedy("fused_optimizer", failure.trainable, optimizer=name)
    if evidence.need.fixed > _USABLE_SHARE * (evidence.need.room or math.inf):
        yield _remedy("freeze", evidence.need.fixed / 2)


def _checkpointing(evidence: Evidence) -> Iterator[Remedy]:
    """A checkpoint keeps only its input. Backward then brings back the activations of one at a time."""
    profile = evidence.need.profile
    layers = evidence.failure.layers
    below: Counter[str] = Counter()
    for activation in profile.activations:
        names = activation.module.split(".")
        for depth in range(1, len(names) + 1):
            below[".".join(names[:depth])] += activation.bytes
    blocks: dict[str, list[str]] = {}
    for path in layers:
        parent = path.rpartition(".")[0]
        if path and path in profile.input_bytes and parent in layers and layers[parent].is_list:
            blocks.setdefault(parent, []).append(path)

    def saving(paths: list[str], length: int) -> int:
        segments = [paths[start : start + length] for start in range(0, len(paths), length)]
        freed = [max(0, sum(below[path] for path in segment) - profile.input_bytes[segment[0]]) for segment in segments]
        return sum(freed) - max(freed)

    # Lists in the same place of several stages, as a ResNet has them, are checkpointed together.
    alike: dict[str, list[str]] = {}
    for parent, paths in blocks.items():
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", parent), []).extend(paths)
    found = []
    for pattern, paths in alike.items():
        if not any(layers[path].is_leaf and layers[path.rpartition(".")[0]].is_sequential for path in paths):
            name = "gradient_checkpointing" if evidence.settings.can_checkpoint else "checkpoint"
            found.append(_remedy(name, saving(paths, 1), block=layers[paths[-1]].kind, module=pattern))
    for parent, paths in blocks.items():
        if layers[parent].is_sequential and any(layers[path].is_leaf for path in paths) and len(paths) >= 4:
            count = round(math.sqrt(len(paths)))
            saves = saving(paths, math.ceil(len(paths) / count))
            found.append(_remedy("checkpoint_sequential", saves, module=parent, segments=count))
    if found:
        yield max(found, key=lambda remedy: remedy.saves)


def _mixed_precision(evidence: Evidence) -> Iterator[Remedy]:
    activations = evidence.need.profile.activations
    if any(activation.dtype in HALF_PRECISION for activation in activations):
        return
    kept = _FULL_PRECISION if evidence.pool.is_gpu else _FULL_PRECISION_ON_HOST
    halved = sum(
        activation.bytes
        for activation in activations
        if activation.dtype is torch.float32 and not kept.search(activation.operation)
    )
    # Autocast saves a copy of each weight in half precision.
    # On a GPU it copies the attention weights too, for the product that follows their softmax.
    copied = sum(
        activation.bytes
        for activation in activations
        if evidence.pool.is_gpu and activation.operation.startswith("Softmax")
    )
    saves = (halved - copied - evidence.failure.parts.get("parameters", 0)) / 2
    yield _remedy("mixed_precision", saves)
