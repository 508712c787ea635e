"""What a retained graph costs per step: its nodes, and the storages that they still hold."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass

from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.timeline import Timeline
from gradleak.autograd.walk import SIZING_CAP, Walk, walk
from gradleak.heap.gradients import grads_of
from gradleak.heap.objects import Shapes
from gradleak.heap.reach import held_by_node
from gradleak.heap.sizes import BYTES_PER_TENSOR, storages_of

# A node, its edges and its input metadata.
BYTES_PER_NODE = 600
_STEPS_WALKED = 5
_LEAST_NODES = 200
_MOST_NODES = 100_000
_BULK_SHARE = 0.45


@dataclass(frozen=True)
class GraphCost:
    """All per step."""

    nodes: float = 0.0
    host_bytes: float = 0.0
    gpu_bytes: float = 0.0
    gpu: str | None = None
    bulk: str | None = None
    """The `ctx` attribute that holds most of the bytes, if one does."""
    spans_steps: bool = False
    """Whether the graph holds nodes from three steps or more."""
    capped: bool = False
    was_run_backward: bool = False
    """Whether a backward has freed any of its saved tensors."""
    hides_tensors: bool = False
    """Whether some of its nodes do not show what they have saved."""

    @property
    def device(self) -> str:
        return self.gpu if self.gpu and self.gpu_bytes else "cpu"

    @property
    def bytes(self) -> float:
        return self.gpu_bytes or self.host_bytes


def graph_cost(heads: Sequence[Tensor], timeline: Timeline, counted: Set[int] = frozenset()) -> GraphCost:
    """Measure the last few steps of what `heads` keep alive, without the storages that are already `counted`."""
    most = min(_MOST_NODES, max(_LEAST_NODES, _STEPS_WALKED * timeline.busiest_recent_step()))
    found = walk(heads, cap=SIZING_CAP, oldest=timeline.first_number, most=most, heads_are_alike=True)
    was_run_backward = any(map(torch_private.was_run_backward, found.nodes[:_LEAST_NODES]))
    births = [timeline.step_of(position) for position in found.positions]
    steps = sorted(set(births), reverse=True)
    if len(steps) < 3:
        is_capped = found.capped or len(births) == _MOST_NODES
        return GraphCost(nodes=len(births), capped=is_capped, was_run_backward=was_run_backward)

    # The newest step may still be in use and the oldest may be cut short, so only those between are counted.
    whole = set(steps[1:-1])
    span = len(whole) * statistics.median_low(newer - older for newer, older in zip(steps, steps[1:]))
    nodes = sum(birth in whole for birth in births)
    by_device: Counter[str] = Counter({"cpu": nodes * BYTES_PER_NODE})
    by_attribute: Counter[str] = Counter()
    seen = set(counted)
    for birth, tensor, attribute in _held(heads, found, births, timeline):
        for identity, size, device in storages_of(tensor):
            if identity not in seen and birth in whole:
                by_device[device] += size + (BYTES_PER_TENSOR if device == "cpu" else 0)
                by_attribute[attribute] += size
            seen.add(identity)
    host_bytes = by_device.pop("cpu")
    gpu, gpu_bytes = max(by_device.items(), key=lambda item: item[1], default=(None, 0))
    least_bulk = _BULK_SHARE * (gpu_bytes or host_bytes)
    return GraphCost(
        nodes=nodes / span,
        host_bytes=host_bytes / span,
        gpu_bytes=gpu_bytes / span,
        gpu=gpu,
        bulk=next((name for name, size in by_attribute.items() if name and size >= least_bulk), None),
        spans_steps=True,
        capped=found.capped,
        hides_tensors=any(map(torch_private.hides_what_it_saves, found.kinds)),
        was_run_backward=was_run_backward,
    )


def _held(heads: Sequence[Tensor], found: Walk, births: list[int], timeline: Timeline) -> list[tuple[int, Tensor, str]]:
    """Newest first, so that the newest step takes what all steps share, such as the weights."""
    shapes = Shapes()
    held = [(timeline.step_of(position), leaf.variable, "") for position, leaf in found.leaves]
    # A leaf that a step makes for itself, as a reentrant checkpoint does, keeps its gradient too.
    grads = grads_of([leaf for _, leaf, _ in held])
    held += [(birth, grad, "") for (birth, _, _), grad in zip(held, grads) if grad is not None]
    birth_of = dict(zip(map(id, found.nodes), births))
    if not found.capped:
        held += [(birth_of.get(id(torch_private.node_of(head)), 0), head, "") for head in heads]
    for node, birth in zip(found.nodes, births):
        for tensor, attribute in held_by_node(node, shapes):
            name = f"{torch_private.function_name(type(node))}.ctx.{attribute}" if attribute else ""
            held.append((birth, tensor, name))
    return sorted(held, key=lambda entry: (-entry[0], not entry[2]))
