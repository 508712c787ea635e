"""Gathers the facts about a growing holder into a Leak."""

from __future__ import annotations

import threading
import types
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.cost import GraphCost
from gradleak.explain import holder_lines
from gradleak.explain.holder import Holder
from gradleak.explain.leak import Cause, HolderFacts, Leak, Owner, at_lines
from gradleak.explain.owners import is_metric, owner_of
from gradleak.heap import objects
from gradleak.heap.objects import Link, Shapes
from gradleak.heap.reach import objects_in, tensors_in
from gradleak.heap.sizes import size_of, storages_of
from gradleak.heap.snapshot import Place, Snapshot
from gradleak.heap.unnamed import is_plain_container
from gradleak.report.finding import DESCRIPTORS, HOST, SHARED_MEMORY
from gradleak.trace.lines import Origin
from gradleak.trace.record import Store, Stored, Trace

_TENSORS_SAMPLED = 16
# A holder keeps old models if this share of its growth is in parameters.
_SHARE_IN_WEIGHTS = 0.1


def holder_leak(holder: Holder, cost: GraphCost | None, snapshot: Snapshot, trace: Trace | None) -> Leak:
    """`cost` is that of the graphs behind its tensors, if it keeps any."""
    all_stores = trace.stores_into(holder.key, holder.has_graph) if trace else []
    stores = holder_lines.credible_stores(holder, all_stores)
    origins = holder_lines.origins_of(holder, stores, all_stores, snapshot)
    origin = origins[0] if origins else None
    facts = _facts(holder, snapshot, origin, trace)
    if trace and stores:
        facts = _with_trace(facts, holder, stores[0], trace)
    if trace:
        facts = replace(facts, model_call=trace.model_call)

    rate, graph = holder.rate, cost or GraphCost()
    host_bytes = rate.host_bytes + graph.host_bytes
    gpu_bytes = rate.gpu_bytes + graph.gpu_bytes
    device = HOST
    other_rates = {DESCRIPTORS: rate.descriptors, SHARED_MEMORY: rate.shared_bytes}
    if gpu_bytes > 0:
        device = _main_gpu(holder.tensors) or graph.gpu or snapshot.sizer.gpu or HOST
        other_rates[HOST] = host_bytes
    in_tensors = rate.tensors > 0 or rate.cpu_bytes + rate.gpu_bytes > 0
    return Leak(
        Cause.HOLDER,
        kind="retained_graph" if holder.has_graph else "tensor_growth" if in_tensors else "host_growth",
        culprit=holder.culprit,
        chain=(holder.culprit, *_inner_names(holder, snapshot.sizer.shapes)),
        holder=facts,
        device=device,
        bytes_per_step=host_bytes if device == HOST else gpu_bytes,
        nodes_per_step=graph.nodes if graph.spans_steps else 0.0,
        tensors_per_step=rate.tensors,
        threads_per_step=rate.threads,
        other_rates=other_rates,
        is_lower_bound=holder.has_graph and not (graph.spans_steps and torch_private.shows_saved_tensors()),
        bulk=graph.bulk,
        phase=holder.rise.phase,
        **at_lines(*origins),
    )


def _facts(holder: Holder, snapshot: Snapshot, origin: Origin | None, trace: Trace | None) -> HolderFacts:
    place, shapes = holder.places[0], snapshot.sizer.shapes
    owner = owner_of(place, holder.gains_items)
    in_library = _is_filled_by_library(holder, snapshot, origin)
    used, pinned = _used_and_pinned(holder.tensors[:_TENSORS_SAMPLED])
    array_used, array_pinned = _array_views(place, shapes)
    # The array that `numpy()` makes of a view has that view behind it, but it is the array that the user stores.
    is_array_view = 2 * array_pinned > max(0, pinned - used)
    default = next((above for above in place.ancestry() if above.link in (Link.DEFAULT, Link.CELL)), None)
    with_models = _places_with_models(holder, snapshot)
    model = with_models[0].model if with_models else None
    outermost = [inner.obj for inner in with_models if not (inner.parent and inner.parent.model)]
    facts = HolderFacts(
        owner=owner,
        variable=default.name if default else place.nearest_name,
        has_graph=holder.has_graph,
        is_chain=holder.is_chain,
        stored=Stored.TENSOR if issubclass(type(holder.place.obj), Tensor) else Stored.OTHER,
        graph_fields=_graph_fields(holder, shapes),
        item_type=_item_type(holder, shapes),
        model=model,
        model_identities=frozenset(map(id, outermost)),
        in_library=in_library,
        release_call=holder_lines.release_call(holder, trace) if in_library else None,
        releasing_line=holder_lines.releasing_line(holder, snapshot, origin.line if origin else None),
        bound=objects.capacity(place.obj),
        items=0 if shapes.of(place.obj).is_array_like else place.items,
        has_tensor_keys=_has_tensor_keys(place, shapes),
        used_bytes=array_used if is_array_view else used,
        pinned_bytes=array_pinned if is_array_view else pinned,
        is_array_view=is_array_view,
        from_worker=holder.rate.descriptors > 0 and holder.rate.shared_bytes > 0,
        ends_with_loop=_ends_with_loop(place, snapshot, is_data=not (model or holder.has_graph)),
        is_unnamed=place.root.path in snapshot.roots.unnamed,
        is_result=owner in (Owner.PREDICTIONS, Owner.LOGITS),
        captured_by=_captor(default),
        root_type=objects.name_of(type(place.root.obj)) if place.parent and place.root.path.endswith("]") else None,
        keeps_alive=_users_class_in(place, snapshot) if place.root.path in snapshot.roots.library else None,
        other_paths=tuple(other.path for other in holder.places if not other.path.startswith(holder.place.path)),
    )
    if owner is Owner.LRU_CACHE:
        info = place.obj.cache_info()  # type: ignore[attr-defined]
        facts = replace(facts, cache_hits=info.hits, cache_calls=info.hits + info.misses)
    return facts


def _ends_with_loop(place: Place, snapshot: Snapshot, is_data: bool) -> bool:
    if place.root.path in snapshot.roots.unnamed:
        # Only a last look can tell a comprehension's results from a list that C code keeps.
        return not (is_data and is_plain_container(place.root.obj))
    is_per_thread = any(issubclass(type(above.obj), threading.local) for above in place.ancestry())
    return is_per_thread or type(place.root.scope) is types.CodeType


def _with_trace(facts: HolderFacts, holder: Holder, store: Store, trace: Trace) -> HolderFacts:
    parent = holder.place.parent
    in_helper = facts.in_library or (parent is not None and not issubclass(type(parent.obj), (torch.nn.Module, dict)))
    passing_line = None
    # A record, such as a model's output, has no detach(). The user's own helper is then mended where it reads it.
    can_detach = facts.in_library or bool(store.graph_variables.get(store.origin.line))
    if in_helper and can_detach and store.is_passed_in and store.origin.callers:
        passing_line = store.origin.callers[0]
    elif facts.in_library and store.is_in_standard_library:
        passing_line = store.origin.users_line
    return replace(
        facts,
        was_checked=store.was_checked,
        gets_backward=store.gets_backward,
        read_by_same_step=store.is_used_later_in_step and holder_lines.is_read_back(holder, store.origin, trace),
        read_by_later_loss=store.is_used_by_later_step,
        retains_graph=trace.retains_graph is not None,
        passing_line=passing_line,
        stored=store.stored,
        graph_variables=store.graph_variables,
        opened=store.opened,
    )


def _is_filled_by_library(holder: Holder, snapshot: Snapshot, origin: Origin | None) -> bool:
    """Lines of torch are not traced, so there the user's line stands in, and does not name the holder."""
    place = holder.places[0]
    if place.root.path in snapshot.roots.library or (origin is not None and not origin.line.is_users):
        return True
    named = next((above for above in place.ancestry() if above.name), None)
    if named is None or named.parent is None or named.link is not Link.ATTRIBUTE:
        return False
    name = str(named.name)
    is_on_line = origin is not None and name in origin.line.text and not name.startswith("_")
    return not (snapshot.is_owned(type(named.parent.obj)) or is_on_line or issubclass(type(place.obj), Tensor))


def _inner_names(holder: Holder, shapes: Shapes) -> list[str]:
    """The part of the culprit that grows: a metric's state, a tree's branch, or an attribute inside its items."""
    place = holder.places[0]
    if (is_metric(holder.place) or place.is_tree) and place is not holder.place:
        return [place.path.removeprefix(f"{holder.culprit}.")]
    if attribute := holder_lines.attribute_with_graph(holder, shapes):
        return [attribute]
    if shapes.of(place.obj).container and not holder.gains_items and not holder.has_graph:
        for _, route in holder_lines.growing_parts(holder, place, shapes)[:1]:
            return [hop.key for hop in route if hop.link is Link.ATTRIBUTE][-1:]
    return []


def _item_type(holder: Holder, shapes: Shapes) -> str | None:
    """Of what it gains, or of the holder itself if it has no items. None if its items only get larger."""
    place = holder.places[0]
    if holder.is_chain:
        return objects.name_of(type(holder.place.obj))
    if shapes.of(place.obj).container and not holder.gains_items and not holder.has_graph:
        for part, _ in holder_lines.growing_parts(holder, place, shapes)[:1]:
            return objects.name_of(type(objects.newest_item(part, shapes.of(part))))
        return None
    has_items = place.items and not shapes.of(place.obj).is_array_like
    return objects.name_of(type(place.newest if has_items else place.obj))


def _graph_fields(holder: Holder, shapes: Shapes) -> tuple[str, ...]:
    """A record, such as a dict or a dataclass, has no detach() of its own."""
    if not holder.has_graph or (holder.is_chain and holder.places[0].items):
        return ()
    record = holder.place.obj if holder.is_chain else holder.places[0].newest
    fields = []
    for tensor, route in tensors_in(record, shapes, lambda obj: not issubclass(type(obj), torch.nn.Module)):
        if torch_private.has_graph(tensor):
            fields.append("".join(objects.spell(hop.link, hop.key) for hop in route))
    return tuple(dict.fromkeys(fields)) if all(fields) else ()


def _places_with_models(holder: Holder, snapshot: Snapshot) -> list[Place]:
    """Those inside the holder, if models are what it gains."""
    if holder.rate.weight_bytes <= _SHARE_IN_WEIGHTS * holder.rate.bytes:
        return []
    return [place for place in snapshot.places.values() if place.model and place.is_in(holder.places)]


def _captor(place: Place | None) -> str | None:
    function = place.parent.obj if place and place.parent and place.link is Link.CELL else None
    # functools.wraps gives a decorator's function the name of the one that it wraps, but leaves its code alone.
    return function.__code__.co_name if type(function) is types.FunctionType else None


def _users_class_in(place: Place, snapshot: Snapshot) -> str | None:
    kinds = (type(obj) for obj, _ in objects_in(place.newest, snapshot.sizer.shapes))
    return next((objects.name_of(kind) for kind in kinds if snapshot.is_owned(kind)), None)


def _has_tensor_keys(place: Place, shapes: Shapes) -> bool:
    """A parameter is the same object on every step, and so makes a good key."""
    if not issubclass(type(place.obj), dict):
        return False
    for key, _ in objects.newest_items(place.obj, shapes.of(place.obj), 1):
        return any(type(part) is Tensor for part in (key if type(key) is tuple else (key,)))
    return False


def _used_and_pinned(tensors: list[Tensor]) -> tuple[float, float]:
    """The mean bytes of a tensor's own elements, and of the storage behind it."""
    storages = {identity: size for tensor in tensors for identity, size, _ in storages_of(tensor)}
    used = sum(
        torch_private.read(tensor, "numel")() * torch_private.read(tensor, "element_size")() for tensor in tensors
    )
    count = max(1, len(tensors))
    # Views of one storage pin nothing new.
    return used / count, (sum(storages.values()) if len(storages) > 1 else used) / count


def _array_views(place: Place, shapes: Shapes) -> tuple[float, float]:
    """Likewise for the NumPy views in its newest item."""
    arrays = [obj for obj, _ in objects_in(place.newest, shapes) if type(obj) is np.ndarray]
    views = [array for array in arrays if array.base is not None and not any(array is other.base for other in arrays)]
    if not views:
        return 0, 0
    pinned = min(size_of([view.base for view in views]), place.size.bytes / max(1, place.items) or float("inf"))
    return sum(view.nbytes for view in views), pinned


def _main_gpu(tensors: list[Tensor]) -> str | None:
    """The one with most of their bytes, as the process may use several."""
    sizes: Counter[str] = Counter()
    for tensor in tensors:
        for _, size, device in storages_of(tensor):
            sizes[device] += size
    return next((device for device, _ in sizes.most_common() if device != HOST), None)
