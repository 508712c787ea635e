"""Puts a growing holder into words: its path, the line that fills it, and the fix for its mechanism."""

from __future__ import annotations

import ast
import itertools
import re
import string
import types
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.diagnose import bounds, objects, source
from gradleak.diagnose.census import Census, Place
from gradleak.diagnose.graph_cost import GraphCost, describe_cost
from gradleak.diagnose.lead import Case
from gradleak.diagnose.source import Site
from gradleak.diagnose.tally import Tally, storages_of
from gradleak.diagnose.user_code import is_library_file
from gradleak.report import units
from gradleak.report.finding import Finding

_SMALL_TENSOR = 256
_PINNED_TIMES = 8
_MANY_ATTRIBUTES = 8


@dataclass
class Holder:
    culprit: str
    places: list[Place]
    rate: Tally
    phase: str
    is_chain: bool
    tensors: list[Tensor]

    @property
    def place(self) -> Place:
        """The place that `culprit` names."""
        return next((one for one in self.places[0].ancestry() if one.path == self.culprit), self.places[0])


def is_hook_registry(place: Place) -> bool:
    return bool(place.name and place.name.startswith("_") and place.name.endswith("_hooks"))


def holds_logged_values(place: Place) -> bool:
    """Whether this is where the Trainer keeps the last value of each name that was logged."""
    return place.path.startswith("trainer.") and bool(re.search(r"\._(logger_connector\.|results$)", place.path))


def holder_case(holder: Holder, cost: GraphCost | None, census: Census) -> Case:
    site, name, nearby = _find_site(holder, census)
    context, stem = _context(holder), _numbered_attributes(holder.place, census)
    if stem and (setter := source.best(source.sites(census.files, "setattr"), partial(_sets_attribute, stem))):
        site, holder = setter, replace(holder, culprit=f"{holder.culprit}.{stem}*")
    rate = holder.rate
    gpu_bytes = rate.gpu_bytes + (cost.gpu_bytes if cost else 0)
    device = (census.scales.gpu or (cost and cost.gpu) or "cpu") if gpu_bytes > 0 else "cpu"
    own_bytes = rate.host_bytes if device == "cpu" else rate.gpu_bytes
    when = " during validation" if holder.phase == "validation" else ""
    if cost is not None:
        kind, summary = "retained_graph", f"{holder.culprit} keeps the graphs of finished steps{when}"
        notes, fix = [describe_cost(cost, own_bytes)], _graph_fix(holder, cost)
        chain: tuple[str, ...] = (
            holder.culprit,
            "grad_fn",
            "every earlier step" if holder.is_chain else "each step's graph",
        )
    else:
        in_tensors = rate.tensors > 0 or rate.cpu_bytes + rate.gpu_bytes > 0
        kind, summary = "tensor_growth" if in_tensors else "host_growth", f"{holder.culprit} keeps growing{when}"
        count = f" in {units.counted(rate.tensors, 'tensor')}" if rate.tensors > 0 else ""
        notes = [f"Each step adds {units.size(own_bytes)}{count} on {device}."]
        note, fix = _growth_advice(holder)
        notes += [note] * bool(note)
        chain = (holder.culprit, _contents(holder))
    finding = Finding(
        kind=kind,
        culprit=holder.culprit,
        summary=summary,
        chain=chain,
        location=site.location if site else None,
        source=site.text if site else None,
        device=device,
        phase=holder.phase,
        bytes_per_step=(gpu_bytes if device != "cpu" else own_bytes + (cost.host_bytes if cost else 0)),
        nodes_per_step=(cost.nodes if cost.spans_steps else max(rate.graphs, 1.0)) if cost else 0.0,
        notes=(*notes, *context),
        fix=fix,
    )
    return Case(
        finding,
        is_weighed=bool(cost and cost.spans_steps and torch_private.shows_saved_tensors()),
        host_rate=cost.host_bytes if cost else 0.0,
        is_trimmed=cost is not None and _seems_bounded(holder, name, site, nearby, census),
        is_cleared_each_epoch=bounds.is_cleared_each_epoch(nearby, name),
    )


def _find_site(holder: Holder, census: Census) -> tuple[Site | None, str, list[Site]]:
    """The line that fills the holder, the name that it uses, and the statements around it."""
    place = holder.place
    if is_hook_registry(place):
        return _hook_site(place, census), "", []
    if holds_logged_values(place):
        return source.best(source.sites(census.files, ".log("), _logs_a_built_name), "", []
    if _is_pyplot(holder):
        makers = ("subplots", "figure")
        found = source.sites(census.files, "pyplot")
        return source.best(found, lambda site: any(name in makers for name, _ in site.calls())), "", []
    if objects.is_lru_cache(place.obj) and (cached := source.plain_function(vars(place.obj).get("__wrapped__"))):
        return next(iter(source.sites_in(cached)), None), "", []
    named = [one for one in place.ancestry() if one.name]
    fallback: tuple[Site | None, str, list[Site]] = None, "", []
    # The deepest name on the path that the user's code stores to. A root counts only if there is no other.
    for one in [one for one in named if one.parent] or named:
        name = str(one.name)
        nearby = _sites_about(one, census)
        made = type(place.obj) is itertools.cycle and source.creating_site(nearby, name)
        hint = "val" if holder.phase == "validation" else "train"
        is_attribute = bool(one.parent) and one.path.endswith(f".{name}")
        owners = list(map(objects.name_of, objects.lineage(type(one.parent.obj)))) if one.parent else []
        parent = one.parent.name if one.parent else None
        site = made or source.storing_site(nearby, name, hint, owners if is_attribute else (), parent)
        if site and (made or source.stores_in_loop(site, name)):
            return site, name, [other for other in nearby if one.parent or other.file == site.file]
        if site and not fallback[0]:
            fallback = site, name, nearby
    return fallback


def _seems_bounded(holder: Holder, name: str, store: Site | None, nearby: list[Site], census: Census) -> bool:
    if any(one.parent and one.path.endswith(f".{name}") for one in holder.place.ancestry()):
        nearby = bounds.without_namesakes(nearby, name)
    owners = (one for one in holder.place.ancestry() if one.parent and one.name and one.name != name)
    return bounds.is_trimmed(nearby, name, store, has_slots=not holder.is_chain) or any(
        bounds.is_renewed(_sites_about(one, census), str(one.name)) for one in owners
    )


def _numbered_attributes(place: Place, census: Census) -> str | None:
    """`out_`, for an object that has `out_1`, `out_2` and many more."""
    names = (one.name for one in census.places.values() if one.parent is place and one.name)
    stems = Counter(name.rstrip(string.digits) for name in names if name[-1].isdigit())
    return next((stem for stem, count in stems.most_common(1) if count >= _MANY_ATTRIBUTES), None)


def _sets_attribute(stem: str, site: Site) -> bool:
    return stem in site.text and any(name == "setattr" for name, _ in site.calls())


def _sites_about(place: Place, census: Census) -> list[Site]:
    if place.parent and type(place.parent.obj) is types.FunctionType and not place.path.endswith(f".{place.name}"):
        return source.sites_sharing(place.parent.obj, str(place.name))
    bases = objects.lineage(type(place.parent.obj)) if place.parent else ()
    files = [file for base in bases if census.is_owned(base) for file in source.files_of(base)]
    owners = {objects.name_of(base) for base in bases}
    found = source.sites([*files, *census.files], str(place.name))
    is_known = bool(files) or place.parent is None
    # `self.name` in some other class is some other thing.
    return [site for site in found if not (is_known and site.owner not in owners and f"self.{place.name}" in site.text)]


def _hook_site(place: Place, census: Census) -> Site | None:
    hook = source.plain_function(place.newest)
    files = [hook.__code__.co_filename] if hook and not is_library_file(hook.__code__.co_filename) else []

    def score(site: Site) -> float:
        if not any(name and re.fullmatch(r"register_\w*hook", name) for name, _ in site.calls()):
            return 0
        is_this_hook = hook and (hook.__name__ in site.text or hook.__code__.co_firstlineno == site.node.lineno)
        return 1 + 2 * bool(is_this_hook) + (site.function != "__init__")

    return source.best(source.sites([*files, *census.files], "register_"), score)


def _logs_a_built_name(site: Site) -> bool:
    return any(name == "log" and isinstance(call.args[0], ast.JoinedStr) for name, call in site.calls() if call.args)


def _is_pyplot(holder: Holder) -> bool:
    return holder.culprit.startswith("matplotlib.") and holder.culprit.endswith(".figs")


def _contents(holder: Holder) -> str:
    place = holder.places[0]
    if _is_pyplot(holder):
        return f"{place.items:,} open Figures"
    if not place.items:
        is_numbered = holder.culprit.endswith("*")
        return "ever more attributes" if is_numbered else f"a growing {objects.name_of(type(place.obj))}"
    return f"{units.counted(place.items, 'item')} of type {objects.name_of(type(place.newest))}"


def _context(holder: Holder) -> list[str]:
    """What the path alone does not tell."""
    notes = []
    for place in holder.place.ancestry():
        owner = place.parent.obj if place.parent else None
        if type(owner) is types.FunctionType and place.name and not place.path.endswith(place.name):
            notes.append(f"That is the variable {place.name} of the function {owner.__qualname__}.")
            break
        if place.parent is None and place is not holder.place and place.path.endswith("]"):
            notes.append(f"{place.path} is the {objects.name_of(type(place.obj))}.")
    others = [place.path for place in holder.places if not place.path.startswith(holder.culprit)]
    if others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        notes.append(f"The figures include {others[0]}{more}, with the same cause.")
    return notes


def _graph_fix(holder: Holder, cost: GraphCost) -> str:
    place = holder.place
    owner = place.parent.obj if place.parent else None
    if is_hook_registry(place):
        fix = _HOOK_FIX
    elif objects.is_from(type(place.obj), "torchmetrics"):
        fix = "give the metric detached tensors, and call its reset() at the end of each epoch."
    elif objects.is_lru_cache(place.obj):
        fix = _CACHE_FIX
    elif issubclass(type(holder.places[0].newest), BaseException):
        fix = _EXCEPTION_FIX
    elif issubclass(type(owner), Tensor) and place.name == "grad":
        fix = "use torch.autograd.grad(..., create_graph=True) in place of backward, or set .grad to None each step."
    elif holder.is_chain and issubclass(type(owner), torch.nn.Module) and torch_private.is_buffer(owner, place.name):
        fix = "update the buffer under torch.no_grad(), or detach() what goes into it."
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


_HOOK_FIX = "register the hook once, or keep the handle that registering returns and call its remove() after the step."
_EXCEPTION_FIX = "store str(error), not the error: its traceback holds every local variable of the step."
_CACHE_FIX = "tensors hash by identity, so this cache never hits. Remove it, key it by plain values, or set a maxsize."


def _growth_advice(holder: Holder) -> tuple[str, str]:
    """A note, which may be empty, and the fix."""
    place, newest = holder.place, holder.places[0].newest
    if is_hook_registry(place):
        return "Every hook also runs again on each later call.", _HOOK_FIX
    if objects.is_from(type(place.obj), "torchmetrics"):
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
    if _is_pyplot(holder):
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
