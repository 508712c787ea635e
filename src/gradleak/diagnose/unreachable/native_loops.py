"""Names what closes a loop through C++. Each mechanism is reported only on evidence from the orphans themselves."""

from __future__ import annotations

import ast
import functools
import types
from collections.abc import Iterable, Set
from dataclasses import dataclass, replace
from typing import Callable

from torch import Tensor

from gradleak import torch_private
from gradleak.detect.timeline import Timeline
from gradleak.diagnose import source
from gradleak.diagnose.cycles.proof import leads_to
from gradleak.diagnose.graph_cost import describe_cost, graph_cost
from gradleak.diagnose.source import Site
from gradleak.diagnose.suspect import Diagnosis
from gradleak.diagnose.syntax import targets_of
from gradleak.diagnose.unreachable.orphans import OrphanGroup
from gradleak.graph.walk import WEIGHING_CAP, walk
from gradleak.heap import objects
from gradleak.heap.objects import Shapes
from gradleak.heap.reach import tensors_in
from gradleak.report import units
from gradleak.report.finding import Finding
from gradleak.torch_private import Node

_MOST_NODES = 5_000
_HOOKS_TRIED = 8
_MOST_SLICES = 8


@dataclass(frozen=True)
class Evidence:
    """What the proofs may consult."""

    files: Iterable[str]
    timeline: Timeline
    functions_seen: Set[str]
    is_unexplained: bool
    """Whether no other suspect accounts for the growth. Circumstantial proofs need this."""


def prove(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    for proof in _PROOFS[group.sort]:
        if diagnosis := proof(group, evidence):
            return diagnosis
    return None


def _loop(heads: list[Tensor], evidence: Evidence, site: Site | None, **words: str) -> Diagnosis:
    cost = graph_cost(heads, evidence.timeline)
    finding = Finding(
        kind="retained_graph",
        culprit=words["culprit"],
        summary=words["summary"],
        chain=tuple(words["chain"].split(" -> ")),
        location=site.location if site else None,
        source=site.text if site else None,
        device=cost.device,
        bytes_per_step=cost.bytes,
        nodes_per_step=cost.nodes,
        notes=(describe_cost(cost), "The loop runs through C++, so gc.collect() cannot free it."),
        fix=words["fix"],
    )
    return Diagnosis(finding, is_unreachable=True)


def _calling(files: Iterable[str], word: str, score: Callable[[str, ast.Call, Site], float]) -> Site | None:
    def best_call(site: Site) -> float:
        return max((score(name, call, site) for name, call in site.calls() if name), default=0)

    return source.best(source.sites(files, word), best_call)


def _names(function: types.FunctionType, argument: ast.expr) -> bool:
    """Whether an argument in source seems to be `function`."""
    if isinstance(argument, ast.Lambda):
        return argument.lineno == function.__code__.co_firstlineno
    return ast.unparse(argument).rpartition(".")[2] == function.__name__


def _tensor_hook(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    shapes, tensors = Shapes(), group.tensors()
    for tensor in tensors[: _HOOKS_TRIED // 2] + tensors[-_HOOKS_TRIED // 2 :]:
        node = torch_private.node_of(tensor)
        for hook in list((torch_private.hooks_of(tensor) or {}).values()):
            # A route through a long-lived object, such as the module, is not the hook's own.
            for held, _ in tensors_in(hook, shapes, lambda obj: shapes.of(obj).category is not objects.Category.MODULE):
                if held is tensor or (node is not None and torch_private.has_graph(held) and leads_to(held, node)):
                    return _hook_diagnosis(hook, tensors, evidence)
    return None


def _node_hook(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    hook = group.holders.hook if evidence.is_unexplained else None
    return _hook_diagnosis(hook(), group.tensors(), evidence) if hook else None


def _hook_diagnosis(hook: object, tensors: list[Tensor], evidence: Evidence) -> Diagnosis:
    function = source.plain_function(hook.func if type(hook) is functools.partial else hook)
    name = function.__name__ if function else objects.name_of(type(hook))

    def score(method: str, call: ast.Call, _: Site) -> float:
        registers = method in ("register_hook", "register_prehook")
        return registers * (1 + bool(function and any(_names(function, one) for one in call.args)))

    return _loop(
        tensors,
        evidence,
        _calling([*([function.__code__.co_filename] if function else []), *evidence.files], "register_", score),
        culprit=f"hook {name}",
        summary=f"The gradient hook {name} holds the tensor that it is registered on",
        chain=f"tensor -> register_hook -> {name} -> tensor",
        fix="let the hook capture tensor.detach() in place of the tensor, or remove its handle after backward.",
    )


def _create_graph(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    leaves = group.tensors()
    grads = [grad for leaf in leaves if (grad := torch_private.grad_of(leaf)) is not None]
    found = walk(grads, cap=WEIGHING_CAP, oldest=evidence.timeline.first_number, most=_MOST_NODES)
    if not {id(leaf.variable) for _, leaf in found.leaves} & set(map(id, leaves)):
        return None

    def score(method: str, call: ast.Call, _: Site) -> float:
        return method.endswith("backward") and any(keyword.arg == "create_graph" for keyword in call.keywords)

    return _loop(
        grads,
        evidence,
        _calling(evidence.files, "create_graph", score),
        culprit="backward(create_graph=True)",
        summary="backward(create_graph=True) ties each step's leaf to its own gradient",
        chain="leaf -> .grad -> grad_fn -> leaf",
        fix="use torch.autograd.grad(..., create_graph=True), or set the leaf's .grad to None once you have read it.",
    )


def _pack_hook(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    shapes, tensors = Shapes(), group.tensors()
    for node in walk(tensors, cap=WEIGHING_CAP, oldest=evidence.timeline.first_number, most=_MOST_NODES).nodes:
        for packed, unpack in torch_private.saved_by(node):
            held = () if unpack is None else tensors_in(packed, shapes)
            if any(torch_private.has_graph(one) and torch_private.node_of(one) is node for one, _ in held):
                return _pack_hook_diagnosis(node, source.plain_function(unpack), tensors, evidence)
    return None


def _pack_hook_diagnosis(
    node: Node, unpack: types.FunctionType | None, tensors: list[Tensor], evidence: Evidence
) -> Diagnosis:
    # Torch shows only the unpack hook. The pack hook is the argument before it.
    def arguments(call: ast.Call) -> list[ast.expr]:
        return [*call.args, *(keyword.value for keyword in sorted(call.keywords, key=lambda one: one.arg or ""))]

    def score(method: str, call: ast.Call, _: Site) -> float:
        given = arguments(call)
        is_ours = len(given) == 2 and unpack is not None and _names(unpack, given[1])
        return 2 * (is_ours and method in ("saved_tensors_hooks", "__init__", "register_hooks")) + (
            method == "saved_tensors_hooks" and len(given) == 2
        )

    site = _calling([*([unpack.__code__.co_filename] if unpack else []), *evidence.files], "hooks", score)
    call = site and max(site.calls(), key=lambda found: score(found[0] or "", found[1], site))[1]
    name = ast.unparse(arguments(call)[0]).removeprefix("self.")[:60] if call else "of saved_tensors_hooks"
    return _loop(
        tensors,
        evidence,
        site,
        culprit=f"pack hook {name}",
        summary=f"The pack hook {name} keeps the tensor that it is given, on a branch that gets no backward",
        chain=f"output -> {objects.name_of(type(node))} -> what the pack hook returned -> output",
        fix="return tensor.detach() from the pack hook, or run the branch under torch.no_grad().",
    )


def _write_over_saved_view(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    bases = {id(base): base for view in group.tensors() if (base := torch_private.base_of(view)) is not None}
    written = [base for base in bases.values() if torch_private.read(base, "_version")]
    for node in walk(written, cap=WEIGHING_CAP, oldest=evidence.timeline.first_number, most=_MOST_NODES).nodes:
        for saved, unpack in torch_private.saved_by(node):
            base = torch_private.base_of(saved) if unpack is None else None
            if id(base) in bases and base is not None and not torch_private.is_context(node) and leads_to(base, node):
                writer, saver = (objects.name_of(type(one)) for one in (torch_private.node_of(base), node))
                return _loop(
                    written,
                    evidence,
                    _write_site(evidence.files),
                    culprit=f"in-place write ({writer})",
                    summary="An in-place write goes over a view that the graph has saved, and no backward frees it",
                    chain=f"tensor -> {writer} -> {saver} -> saved view -> tensor",
                    fix="compute it under torch.no_grad() or from a detached copy, or build a new tensor with cat.",
                )
    return None


def _write_site(files: Iterable[str]) -> Site | None:
    """The statement that writes into a tensor something that was computed from a slice of the same tensor."""
    slices_behind: dict[tuple[str, str], list[ast.Subscript]] = {}

    def score(site: Site) -> float:
        value = getattr(site.node, "value", None)
        parts = list(ast.walk(value)) if value and targets_of(site.node) else []
        own = [part for part in parts if isinstance(part, ast.Subscript)]
        names = (part.id for part in parts if isinstance(part, ast.Name))
        slices = own + [one for name in names for one in slices_behind.get((site.function, name), ())]
        for target in targets_of(site.node):
            if isinstance(target, ast.Name):
                slices_behind[site.function, target.id] = slices[-_MOST_SLICES:]
            elif isinstance(target, ast.Subscript) and any(
                ast.dump(one.value) == ast.dump(target.value) for one in slices
            ):
                return 1 + any(isinstance(part, ast.Slice) for part in site.parts()) + 0.5 * bool(own)
        return 0

    return source.best(source.sites(files, "["), score)


def _group_finding(group: OrphanGroup, site: Site | None, **words: str) -> Finding:
    rate = group.per_step()
    device = group.gpu if group.gpu and rate.gpu_bytes > 0 else "cpu"
    size = rate.host_bytes if device == "cpu" else rate.gpu_bytes
    return Finding(
        kind="tensor_growth",
        culprit=words["culprit"],
        summary=words["summary"],
        chain=tuple(words["chain"].split(" -> ")),
        location=site.location if site else None,
        source=site.text if site else None,
        device=device,
        bytes_per_step=size,
        notes=(
            f"Each step leaves {units.counted(rate.tensors, 'tensor')} and at least {units.size(size)} on {device}.",
        ),
        fix=words["fix"],
    )


def _only_native_code_holds(group: OrphanGroup) -> bool:
    """A returned value may be a tuple or a list around the tensor."""
    found = group.holders
    return found.reached_top and len(found.holders) <= 1


def _autocast_cache(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    if not (torch_private.autocast_cache_is_open() and evidence.is_unexplained and _only_native_code_holds(group)):
        return None
    site = _calling(
        evidence.files, "autocast", lambda name, _, site: (name == "autocast") * (2 - ("step" in site.function))
    )
    finding = _group_finding(
        group,
        site,
        culprit="autocast cache",
        summary="An autocast region stays open across steps, and its cache keeps every leaf that it has cast",
        chain="autocast cache -> cast copy -> grad_fn -> each step's leaf",
        fix="enter autocast inside the step (or use the Trainer's precision=), or pass cache_enabled=False.",
    )
    return Diagnosis(replace(finding, nodes_per_step=group.per_step().tensors))


def _setup_context_result(group: OrphanGroup, evidence: Evidence) -> Diagnosis | None:
    if not evidence.is_unexplained or not torch_private.setup_context_leaks_its_result():
        return None
    # Torch leaks a reference to the Python object. A tensor that a graph has saved is someone else's leak.
    if 2 * sum(map(torch_private.has_native_owner, group.tensors())) > len(group.sample):
        return None
    returning = {}
    for function in map(torch_private.function_of, torch_private.context_classes()):
        method = source.plain_function(objects.members(function).get("setup_context"))
        is_ours = objects.module_of(function).startswith(("torch.", "gradleak."))
        if method and not is_ours and (site := source.best(source.sites_in(method), _returns_a_value)):
            returning[function.__name__] = site
    in_use = [name for name in returning if name in evidence.functions_seen]
    if not in_use and torch_private.shows_saved_tensors():
        in_use = list(returning)  # It may be used off the loss, where no walk sees it.
    if len(in_use) != 1 or not _only_native_code_holds(group):
        return None
    return Diagnosis(
        _group_finding(
            group,
            returning[in_use[0]],
            culprit=f"{in_use[0]}.setup_context",
            summary=f"{in_use[0]}.setup_context returns a value, and this torch never frees it",
            chain=f"torch -> what {in_use[0]}.setup_context returned",
            fix="return nothing from setup_context. What backward needs goes to ctx.save_for_backward().",
        )
    )


def _returns_a_value(site: Site) -> bool:
    value = site.node.value if isinstance(site.node, ast.Return) else None
    is_none = isinstance(value, ast.Constant) or any(name == "save_for_backward" for name, _ in site.calls())
    return value is not None and not is_none and site.function == "setup_context"


_PROOFS: dict[str, tuple[Callable[[OrphanGroup, Evidence], Diagnosis | None], ...]] = {
    "hooked": (_tensor_hook,),
    "leaf with a graph in grad": (_create_graph,),
    "view": (_write_over_saved_view, _pack_hook, _node_hook),
    "graph": (_pack_hook, _setup_context_result, _node_hook),
    "leaf": (_autocast_cache,),
    "plain": (_setup_context_result,),
}
