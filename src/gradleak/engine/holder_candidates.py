"""Makes a candidate of each growing holder: whether it matters, how it is traced, and how it is described."""

from __future__ import annotations

import gc
import math
import queue
import types
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.cost import GraphCost, graph_cost
from gradleak.autograd.timeline import Timeline
from gradleak.autograd.walk import BackwardDetector
from gradleak.detect.rise import Rise
from gradleak.detect.trends import Trends
from gradleak.engine.holders import Holders, tensors_of
from gradleak.engine.look import LARGE_BYTES, Candidate, Look
from gradleak.explain.holder import Holder
from gradleak.explain.holder_facts import holder_leak
from gradleak.explain.holder_lines import probes_for
from gradleak.explain.leak import Leak, Owner
from gradleak.explain.owners import is_hook_registry
from gradleak.heap import objects
from gradleak.heap.libraries import LibraryRoots
from gradleak.heap.objects import Link
from gradleak.heap.snapshot import Place, Snapshot
from gradleak.heap.unnamed import is_plain_container
from gradleak.oom.step.inventory import optimized_by
from gradleak.options import Options
from gradleak.report.finding import DESCRIPTORS, SHARED_MEMORY
from gradleak.trace import by_name
from gradleak.trace.tracing import Tracing

# Bytes per step. A list of floats for a chart is no leak, but even scalar tensors fragment the heap.
_LEAST_PYTHON_RATE = 1024
_LEAST_TENSOR_RATE = 256
_LEAST_HOOK_RATE = 50
_LEAST_COUNT_RATE = 0.05
_MOST_HEADS = 128
_MOST_SLOTS = 1024
_MANY_GROUPS = 8
_KEPT_SHARE = 0.3
_PINS_TOO_MUCH = 4
_OWNERS_OF_RESULTS = (Owner.SEQUENCE, Owner.MAPPING, Owner.TENSOR, Owner.OTHER)


class HolderCandidates:
    def __init__(
        self, options: Options, timeline: Timeline, trends: Trends, tracing: Tracing, library: LibraryRoots
    ) -> None:
        self.holders = Holders(options.patience, timeline, options.ignores, trends.kept)
        self.backward = BackwardDetector()
        self._patience = options.patience
        self._timeline = timeline
        self._trends = trends
        self._tracing = tracing
        self._library = library
        self._final_firings = 0
        self._never_read: set[str] = set()
        """Globals that the script only fills. By the last look, its code is no longer running to be read."""

    def observe(self, snapshot: Snapshot, look: Look, library_grew_since: int) -> list[Candidate]:
        holders = self.holders.observe(snapshot, look.interval, library_grew_since)
        look.is_following |= self.holders.has_unknown_chains
        if look.progress.is_beside_training and self.backward.final_firings > self._final_firings:
            # The backward that ended this loop has used its graphs, so the loop was one long forward pass.
            holders = [holder for holder in holders if not holder.has_graph]
        self._final_firings = self.backward.final_firings
        candidates = [self._candidate(holder, snapshot, look) for holder in holders if self._is_borne_out(holder)]
        for rate, has_graph in self.holders.refilling:
            rise = Rise(look.interval, 1, self._patience)
            refilling = Candidate("", rise, rate.host_bytes, rate.gpu_bytes, lambda: None, rate.tensors)
            candidates.append(replace(refilling, has_graph=has_graph, is_size_unknown=has_graph, is_ignored=True))
        return candidates

    def _candidate(self, holder: Holder, snapshot: Snapshot, look: Look) -> Candidate:
        rate, place = holder.rate, holder.places[0]
        has_natives = rate.natives > 0 and rate.bytes >= _LEAST_PYTHON_RATE
        # No training step passes during a validation run, so there the rates are for one of its batches.
        scale = holder.rise.last_gain / look.validation_batches / (rate.bytes or 1) if look.validation_batches else 1
        if holder.has_graph and not holder.is_ignored and look.progress.has_backward is None and holder.rise.last_gain:
            for tensor in list(filter(torch_private.has_graph, tensors_of(holder, snapshot)))[:1]:
                self.backward.put_on(tensor)
        return Candidate(
            key=holder.key,
            rise=holder.rise,
            host_rate=rate.host_bytes * scale,
            gpu_rate=rate.gpu_bytes * scale,
            describe=partial(self._describe, holder, snapshot, look),
            tensor_rate=rate.tensors,
            has_graph=holder.has_graph,
            is_size_unknown=holder.has_graph or has_natives or place.is_partial,
            is_ignored=holder.is_ignored or self._follows_the_batch(holder, look) or not _matters(holder),
            longest_released=holder.longest_released,
            steps_to_full=_steps_to_full(holder, snapshot),
            is_wasteful=_is_wasteful(holder, snapshot),
            watch=partial(self._watch, holder, snapshot),
            evidence=(self._tracing.trace_of(holder.key) is not None, self._tracing.model_call, look.has_seen_backward),
            other_rates={DESCRIPTORS: rate.descriptors, SHARED_MEMORY: rate.shared_bytes},
        )

    def _is_borne_out(self, holder: Holder) -> bool:
        """Where nothing shows that the holder kept what it had, the process's own measures must."""
        rise = holder.rise
        if holder.has_graph or holder.has_kept_its_items or rise.is_young:
            return True
        middle = (rise.since + rise.last_gain_at) // 2
        return self._trends.kept(rise.since, middle) >= _KEPT_SHARE * holder.rate.bytes * (middle - rise.since)

    def _follows_the_batch(self, holder: Holder, look: Look) -> bool:
        """The last batch, or its activations, are as large as the batches have become."""
        if look.progress.batch_variable and holder.places[0].root.name == look.progress.batch_variable:
            return False  # It may be a history that each step extends, and gives to the model.
        if holder.has_graph or holder.places[0].per_item or holder.rate.tensors > 0:
            return False
        is_in_tensors = holder.rate.cpu_bytes + holder.rate.gpu_bytes > 0
        return is_in_tensors and self._trends.workload_grew(holder.rise.since, holder.rise.last_gain_at)

    def _watch(self, holder: Holder, snapshot: Snapshot) -> None:
        # Of many places with one cause, the first may be one that gains seldom.
        place = holder.places[self._tracing.tries(holder.key) % len(holder.places)]
        self._tracing.watch(holder.key, probes_for(holder, place, snapshot.sizer.shapes))

    def _describe(self, holder: Holder, snapshot: Snapshot, look: Look) -> Leak | None:
        holder.tensors = tensors_of(holder, snapshot)
        trace = self._tracing.trace_of(holder.key)
        cost = (
            graph_cost(_heads(holder, snapshot), self._timeline, snapshot.sizer.storages) if holder.has_graph else None
        )
        if cost and holder.is_chain and self._timeline.is_known and not (cost.spans_steps or cost.capped):
            self.holders.dismiss_chain(holder)
            return None
        if cost and not cost.spans_steps:
            cost = self._cost_by_measures(cost, holder, snapshot)
        elif cost and cost.hides_tensors:
            cost = max(cost, self._cost_by_measures(cost, holder, snapshot), key=lambda cost: cost.bytes)
        leak = holder_leak(holder, cost, snapshot, trace)
        had_backward = look.progress.has_backward or look.has_seen_backward
        # A loop that only calls `step` shows its backward to a trace alone.
        is_unknown = trace is None and look.progress.phase == "training"
        counts_module_calls = look.progress.has_backward is None and look.progress.phase != "training"
        facts = replace(
            leak.holder,
            model_call=leak.holder.model_call or self._tracing.model_call,
            backward_ran=cost is None or had_backward or cost.was_run_backward or is_unknown,
            awaits_backward=counts_module_calls and cost is not None and not cost.was_run_backward,
            is_result=leak.holder.is_result
            or (look.progress.phase != "training" and self._is_result(holder, leak, snapshot, look)),
        )
        return replace(leak, holder=facts)

    def _cost_by_measures(self, cost: GraphCost, holder: Holder, snapshot: Snapshot) -> GraphCost:
        """A walk cannot size its graph by step, so it answers for what the process gains beside all holders."""
        since = holder.rise.since
        held = self.holders.gained_since(since).times(1 / max(1, holder.rise.last_gain_at - since))
        gpu_rate = self._trends.mean_rate("gpu_allocated", since) - held.gpu_bytes
        host_rate = self._trends.mean_rate("host_heap", since) or self._trends.mean_rate("anonymous", since)
        host_rate -= held.host_bytes
        return replace(cost, host_bytes=max(0.0, host_rate), gpu_bytes=max(0.0, gpu_rate), gpu=snapshot.sizer.gpu)

    def _is_result(self, holder: Holder, leak: Leak, snapshot: Snapshot, look: Look) -> bool:
        """Whether it is in a variable of the loop that fills it, as the predictions of an evaluation are."""
        place = holder.places[0]
        facts = leak.holder
        pins_more = facts.pinned_bytes > _PINS_TOO_MUCH * facts.used_bytes
        if holder.has_graph or facts.model or pins_more or facts.owner not in _OWNERS_OF_RESULTS:
            return False
        if type(place.root.scope) is types.CodeType:
            return snapshot.is_local(place) and _is_read_as_a_whole(place, facts.owner, snapshot)
        if self._library.is_local(place.root.path):
            return True
        if place.root.path in snapshot.roots.unnamed and is_plain_container(place.root.obj):
            return not look.progress.ended  # A comprehension would have handed it back by then.
        is_plain_variable = all(above.link is Link.ITEM for above in place.ancestry() if above.parent)
        trace = self._tracing.trace_of(holder.key)
        stores = trace.stores_into(holder.key, of_graphs=False) if trace else []
        name = str(place.root.name)
        fillers = [store.functions[0] for store in stores]
        fillers = fillers or [mention.code for mention in by_name.adding_lines(snapshot.code.values(), name)]
        if not is_plain_variable or any(code.co_name != "<module>" for code in fillers):
            return False
        scripts = [running.code for running in snapshot.roots.running if running.code.co_name == "<module>"]
        if not all(by_name.may_read(code, name) for code in scripts if name in code.co_names):
            self._never_read.add(name)
        return name not in self._never_read


def _is_read_as_a_whole(place: Place, owner: Owner, snapshot: Snapshot) -> bool:
    """For what a function's variable leads to. An object's dict is a table that it looks things up in."""
    if place.parent is None:
        return by_name.may_read(place.scope, str(place.name))
    if place.link is not Link.ATTRIBUTE or not snapshot.is_owned(type(place.parent.obj)):
        return True
    return owner is not Owner.MAPPING and any(by_name.may_read(code, place.key) for code in snapshot.code.values())


def _heads(holder: Holder, snapshot: Snapshot) -> list[Tensor]:
    """The newest few graphs show what a step adds. But any slot of a container that is full may be the newest."""
    place = holder.places[0]
    shape = snapshot.sizer.shapes.of(place.obj)
    if shape.container and not holder.gains_items and objects.length(place.obj, shape) <= _MOST_SLOTS:
        items = [item for item in objects.values_of(place.obj, shape) if issubclass(type(item), Tensor)]
        tensors = {id(tensor): tensor for tensor in (*items, *holder.tensors[:_MOST_HEADS])}
        return list(filter(torch_private.has_graph, tensors.values()))
    return list(filter(torch_private.has_graph, holder.tensors))[:_MOST_HEADS]


def _matters(holder: Holder) -> bool:
    rate = holder.rate
    if holder.has_graph or max(rate.descriptors, rate.threads) > _LEAST_COUNT_RATE:
        return True
    if is_hook_registry(holder.places[0]):
        return rate.bytes > _LEAST_HOOK_RATE
    is_in_tensors = rate.tensors > 0 or rate.cpu_bytes + rate.gpu_bytes > 0
    return rate.bytes >= (_LEAST_TENSOR_RATE if is_in_tensors else _LEAST_PYTHON_RATE)


def _is_wasteful(holder: Holder, snapshot: Snapshot) -> bool:
    """Whether it keeps old models, or is a large cache that is keyed by identity or a library's, and has never hit."""
    place = holder.places[0]
    if not objects.is_lru_cache(place.obj):
        return False
    info = place.obj.cache_info()  # type: ignore[attr-defined]
    if not info.maxsize or place.size.bytes * info.maxsize < 2 * LARGE_BYTES * max(1, info.currsize):
        return False
    keys = [part for key in gc.get_referents(place.obj)[:8] if type(key) is tuple for part in key]
    if any(issubclass(type(part), torch.nn.Module) for part in keys) and holder.rate.weight_bytes:
        return True
    by_identity = any(issubclass(type(part), Tensor) or snapshot.is_owned(type(part)) for part in keys)
    return not info.hits and (by_identity or place.path in snapshot.roots.library)


def _most_states(optimizer: torch.optim.Optimizer, states: int, snapshot: Snapshot) -> int | None:
    """One for each parameter. There is no most if a loop keeps adding groups of tensors that no model has."""
    groups = vars(optimizer).get("param_groups", ())
    parameters = optimized_by(optimizer)
    if len(groups) > _MANY_GROUPS and parameters:
        in_models = (place.obj for place in snapshot.places.values() if place.parent and place.parent.model)
        if id(parameters[-1]) not in map(id, in_models):
            return None
    return len(parameters) if states <= len(parameters) else None


def _steps_to_full(holder: Holder, snapshot: Snapshot) -> float:
    place = holder.places[0]
    capacity, items = objects.capacity(place.obj), place.items
    owner = place.parent.obj if place.parent else None
    if objects.is_lru_cache(place.obj):
        items = objects.extent(place.obj, snapshot.sizer.shapes.of(place.obj))
    elif issubclass(type(owner), queue.Queue):
        capacity = object.__getattribute__(owner, "__dict__").get("maxsize") or None
    elif issubclass(type(owner), torch.optim.Optimizer) and place.name == "state":
        capacity = _most_states(cast(torch.optim.Optimizer, owner), items, snapshot) if holder.gains_items else None
    if capacity is None:
        return math.inf
    return max(0, capacity - items) * max(1, holder.rise.span) / max(1, items)
