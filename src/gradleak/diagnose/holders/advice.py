"""The fix that fits a holder's mechanism."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.diagnose.graph_cost import GraphCost
from gradleak.diagnose.holders.holder import Holder, holds_logged_values, is_hook_registry, is_metric
from gradleak.heap import objects
from gradleak.heap.sizes import storages_of
from gradleak.report import units

_SMALL_TENSOR = 256
_PINNED_TIMES = 8
_HOOK_FIX = "register the hook once, or keep the handle that registering returns and call its remove() after the step."
_EXCEPTION_FIX = "store str(error), not the error: its traceback holds every local variable of the step."
_CACHE_FIX = "tensors hash by identity, so this cache never hits. Remove it, key it by plain values, or set a maxsize."


def graph_fix(holder: Holder, cost: GraphCost) -> str:
    place = holder.place
    owner = place.parent.obj if place.parent else None
    if is_hook_registry(place):
        fix = _HOOK_FIX
    elif is_metric(place):
        fix = "give the metric detached tensors, and call its reset() at the end of each epoch."
    elif objects.is_lru_cache(place.obj):
        fix = _CACHE_FIX
    elif issubclass(type(holder.places[0].newest), BaseException):
        fix = _EXCEPTION_FIX
    elif issubclass(type(owner), Tensor) and place.name == "grad":
        fix = "use torch.autograd.grad(..., create_graph=True) in place of backward, or set .grad to None each step."
    elif holder.is_chain and issubclass(type(owner), torch.nn.Module) and torch_private.is_buffer(owner, place.name):
        fix = "update the buffer under torch.no_grad(), or detach() what goes into it."
    elif holder.is_chain and issubclass(type(place.obj), torch.nn.Parameter):
        fix = "update the parameter under torch.no_grad(), or detach() what goes into it."
    elif holder.is_chain and any(issubclass(type(one.obj), torch.optim.Optimizer) for one in place.ancestry()):
        fix = "update the optimizer's state under torch.no_grad(), or detach() what goes into it."
    elif holder.is_chain:
        fix = (
            "detach() the value before you add it to a total or carry it into the next step. "
            "Any retain_graph=True that was only there to allow this can then go."
        )
    else:
        fix = "store value.item() for a number or value.detach() for a tensor, and clear the holder once it is used."
    if cost.bulk:
        fix += f" Backward does not free {cost.bulk}: pass it to ctx.save_for_backward() too."
    return fix


def growth_advice(holder: Holder) -> tuple[str, str]:
    """A note, which may be empty, and the fix."""
    place, newest = holder.place, holder.places[0].newest
    if is_hook_registry(place):
        return "Every hook also runs again on each later call.", _HOOK_FIX
    if is_metric(place):
        return "", "call the metric's reset() at the end of each epoch, or pass the metric itself to self.log."
    if holds_logged_values(place):
        return "Lightning keeps a value for every name that is logged.", "pass self.log a fixed set of names."
    if objects.is_lru_cache(place.obj):
        return "", _CACHE_FIX if holder.tensors else "give the cache a maxsize."
    if type(place.obj) is itertools.cycle:
        return (
            "itertools.cycle saves every item so that it can repeat it.",
            "use a generator in its place: `while True: yield from loader`.",
        )
    if holder.is_pyplot:
        return "pyplot keeps every Figure until it is closed.", "call plt.close(figure) once it is logged or saved."
    if issubclass(type(newest), BaseException):
        return "", _EXCEPTION_FIX
    used, pinned = _used_and_pinned(holder.tensors[:16])
    if pinned > max(_PINNED_TIMES * used, _SMALL_TENSOR):
        return (
            f"Each is a view of {units.size(used)} that pins a storage of {units.size(pinned)}.",
            "store view.clone() or view.tolist(), so that the large storage can go.",
        )
    if holder.rate.tensors > 0 and pinned <= _SMALL_TENSOR:
        return (
            "They are tiny, but tensors kept between large ones stop the heap from being reused.",
            "store value.item() or value.tolist() in place of the tensor.",
        )
    if holder.phase == "validation":
        return "", "clear it at the end of on_validation_epoch_end."
    return "", "clear it once it is used, bound it with collections.deque(maxlen=...), or keep a running summary."


def _used_and_pinned(tensors: list[Tensor]) -> tuple[float, float]:
    """The mean bytes of a tensor's own elements, and of the storage behind it."""
    storages = {identity: size for tensor in tensors for identity, size, _ in storages_of(tensor)}
    used = sum(torch_private.read(one, "numel")() * torch_private.read(one, "element_size")() for one in tensors)
    count = max(1, len(tensors))
    # Views of one storage pin nothing new.
    return used / count, (sum(storages.values()) if len(storages) > 1 else used) / count
