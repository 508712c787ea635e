"""What kind of thing a holder is, by the types on its path."""

from __future__ import annotations

import io
import itertools
import logging
import queue
import re
import threading
import weakref
from collections import deque
from concurrent.futures import Executor
from typing import Callable

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.explain.leak import Owner
from gradleak.heap import objects
from gradleak.heap.objects import Link
from gradleak.heap.snapshot import Place

_GATHERED = {"trainer.predict_loop.predictions": Owner.PREDICTIONS, "trainer.evaluation_loop.all_preds": Owner.LOGITS}


def is_metric(place: Place) -> bool:
    return objects.is_from(type(place.obj), "torchmetrics")


def is_key_value_cache(place: Place) -> bool:
    return "transformers.cache_utils" in map(objects.module_of, objects.lineage(type(place.obj)))


def is_hook_registry(place: Place) -> bool:
    return bool(place.name and place.name.startswith("_") and place.name.endswith("_hooks"))


def holds_logged_values(place: Place) -> bool:
    """Whether this is where the Trainer keeps the last value of each name that was logged."""
    return place.path.startswith("trainer.") and bool(re.search(r"\._(logger_connector\.|results$)", place.path))


def _is(*kinds: type) -> Callable[[Place], bool]:
    return lambda place: issubclass(type(place.obj), kinds)


def _is_inside(*kinds: type) -> Callable[[Place], bool]:
    return lambda place: any(map(_is(*kinds), place.ancestry()))


def _holds_errors(place: Place) -> bool:
    """An error is often kept in a record, beside the job that it belongs to."""
    item = place.newest
    fields = item.values() if type(item) is dict else item if type(item) is tuple else ()
    return _holds(BaseException)(place) or any(issubclass(type(field), BaseException) for field in list(fields))


def _holds(kind: type) -> Callable[[Place], bool]:
    return lambda place: issubclass(type(place.newest), kind)


def _holds_from(module: str) -> Callable[[Place], bool]:
    return lambda place: any(objects.module_of(base) == module for base in objects.lineage(type(place.newest)))


def _is_in_collection(place: Place) -> bool:
    metrics = filter(is_metric, place.ancestry())
    return any("MetricCollection" in map(objects.name_of, objects.lineage(type(above.obj))) for above in metrics)


def _is_buffer(place: Place) -> bool:
    parent = place.parent
    return parent is not None and _is(torch.nn.Module)(parent) and torch_private.is_buffer(parent.obj, place.name)


_OWNERS: tuple[tuple[Owner, Callable[[Place], bool]], ...] = (
    (Owner.KEY_VALUE_CACHE, lambda place: any(map(is_key_value_cache, place.ancestry()))),
    (Owner.DEFAULT_ARGUMENT, lambda place: any(above.link is Link.DEFAULT for above in place.ancestry())),
    (Owner.PRUNING, _holds_from("torch.nn.utils.prune")),
    (Owner.HOOKS, is_hook_registry),
    (Owner.METRIC_COLLECTION, _is_in_collection),
    (Owner.METRIC, lambda place: any(map(is_metric, place.ancestry()))),
    (Owner.LOGGED_VALUES, holds_logged_values),
    (Owner.LRU_CACHE, lambda place: objects.is_lru_cache(place.obj)),
    (Owner.ITERTOOLS_CYCLE, _is(itertools.cycle)),
    (Owner.PYPLOT, _holds_from("matplotlib.backend_bases")),
    (Owner.EXECUTOR, _is_inside(Executor)),
    (Owner.QUEUE, _is_inside(queue.Queue, queue.SimpleQueue)),
    (Owner.FINALIZERS, lambda place: place.obj is vars(weakref.finalize)["_registry"]),
    (Owner.LOG_HANDLERS, _holds(logging.Handler)),
    (Owner.THREADS, _holds(threading.Thread)),
    (Owner.EXCEPTIONS, _holds_errors),
    (Owner.STREAM, _is(io.StringIO, io.BytesIO)),
    (Owner.GRADIENT, lambda place: place.name == "grad" and place.parent is not None and _is(Tensor)(place.parent)),
    (Owner.BUFFER, _is_buffer),
    (Owner.PARAMETER, _is(torch.nn.Parameter)),
    (Owner.OPTIMIZER, _is_inside(torch.optim.Optimizer)),
    (Owner.TENSOR, _is(Tensor)),
    (Owner.SEQUENCE, _is(list, deque, set)),
    (Owner.MAPPING, _is(dict)),
)


def owner_of(place: Place, gains_items: bool) -> Owner:
    """`gains_items` is False where the growth is inside the items that it already had."""
    if gathered := _GATHERED.get(place.root.path):
        return gathered
    for owner, fits in _OWNERS:
        if fits(place) and (gains_items or owner is not Owner.HOOKS):
            return owner
    return Owner.OTHER
