"""Names what holds tensors that no Python path leads to. Each cause is given only on evidence from those tensors."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from typing import Callable

from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.cost import graph_cost
from gradleak.autograd.timeline import Timeline
from gradleak.autograd.walk import SIZING_CAP, Walk, walk
from gradleak.explain.function_cycles import leads_to
from gradleak.explain.leak import Cause, Leak, at_lines
from gradleak.heap import objects
from gradleak.heap.gradients import grad_of, grads_of
from gradleak.heap.objects import Category, Shapes
from gradleak.heap.reach import tensors_in
from gradleak.heap.snapshot import Snapshot
from gradleak.torch_private import Node
from gradleak.trace import by_name
from gradleak.trace.lines import Origin
from gradleak.trace.record import Trace

_MOST_NODES = 5_000
_HOOKS_TRIED = 4


@dataclass(frozen=True)
class Evidence:
    tensors: list[Tensor]
    """A sample of those that pile up."""
    snapshot: Snapshot
    timeline: Timeline
    trace: Trace | None
    is_unexplained: bool
    """Whether nothing else accounts for the growth. Circumstantial evidence needs this."""

    def line_with(self, word: str, beside: str = "") -> Origin | None:
        """The traced line that has `word`. Of several, one that has `beside` too, or else one of the user's."""
        trace = self.trace
        ran = [line for line in by_name.mentions(trace.lines_run, word) if trace.has_run(line)] if trace else []
        found = ran or by_name.mentions(self.snapshot.code.values(), word)
        best = (
            [line for line in found if beside in line.words] or [line for line in found if line.line.is_users] or found
        )
        if not best:
            return None
        return trace.origin_of(best[0], len(best) == 1) if trace and ran else Origin(best[0].line, is_certain=False)

    def graph_of(self, heads: list[Tensor]) -> Walk:
        return walk(heads, cap=SIZING_CAP, oldest=self.timeline.first_number, most=_MOST_NODES)


def sort_of(tensor: Tensor) -> str:
    """Tensors of one sort may have the same holder. It touches no node: thousands of these may lie on one chain."""
    if not torch_private.requires_grad(tensor):
        return "plain"
    if torch_private.hooks_of(tensor):
        return "hooked"
    if torch_private.has_graph(tensor):
        return "graph" if torch_private.base_of(tensor) is None else "view"
    grad = grad_of(tensor)
    return "graph in grad" if grad is not None and torch_private.has_graph(grad) else "leaf"


def cycle_through_cpp(sort: str, evidence: Evidence) -> Leak | None:
    for prove in _PROOFS.get(sort, ()):
        if leak := prove(evidence):
            return leak
    return None


def _cycle(
    cause: Cause,
    culprit: str,
    name: str,
    chain: tuple[str, ...],
    heads: list[Tensor],
    origin: Origin | None,
    evidence: Evidence,
) -> Leak:
    cost = graph_cost(heads, evidence.timeline)
    return Leak(
        cause,
        kind="retained_graph",
        culprit=culprit,
        name=name,
        chain=chain,
        device=cost.device,
        bytes_per_step=cost.bytes,
        nodes_per_step=cost.nodes if cost.spans_steps else 0.0,
        is_lower_bound=not (cost.spans_steps and torch_private.shows_saved_tensors()),
        bulk=cost.bulk,
        **at_lines(origin),
    )


def _tensor_hook(evidence: Evidence) -> Leak | None:
    shapes, tensors = Shapes(), evidence.tensors
    for tensor in tensors[:_HOOKS_TRIED] + tensors[-_HOOKS_TRIED:]:
        node = torch_private.node_of(tensor)
        for hook in list((torch_private.hooks_of(tensor) or {}).values()):
            # A route through a long-lived object, such as the module, is not the hook's own.
            for held, _ in tensors_in(hook, shapes, lambda obj: shapes.of(obj).category is not Category.MODULE):
                if held is tensor or (node is not None and torch_private.has_graph(held) and leads_to(held, node)):
                    return _hook_leak(hook, _registration_of(hook, evidence), evidence)
    return None


def _registration_of(hook: object, evidence: Evidence) -> Origin | None:
    def code_of(function: object) -> object:
        return getattr(objects.plain_function(function), "__code__", type(function))

    for hooks, origin in evidence.trace.surviving_hooks() if evidence.trace else []:
        if any(code_of(other) is code_of(hook) for other in list(hooks.values())):
            return origin
    return evidence.line_with("register_hook")


def _node_hook(evidence: Evidence) -> Leak | None:
    """A node does not show its hooks. But one that was seen being registered lives on, and holds a graph."""
    if evidence.trace is None or not evidence.is_unexplained:
        return None
    shapes, seen = Shapes(), evidence.snapshot.sizer.seen
    for hooks, origin in evidence.trace.surviving_hooks():
        if id(hooks) in seen:
            continue
        for hook in list(hooks.values()):
            held = (tensor for tensor, _ in tensors_in(hook, shapes, lambda obj: id(obj) not in seen))
            if any(id(tensor) not in seen and torch_private.has_graph(tensor) for tensor in held):
                return _hook_leak(hook, origin, evidence)
    return None


def _name_of_function(hook: object) -> str:
    function = objects.plain_function(hook)
    return function.__name__ if function else objects.name_of(type(hook))


def _hook_leak(hook: object, origin: Origin | None, evidence: Evidence) -> Leak:
    name = _name_of_function(hook)
    chain = ("tensor", "register_hook", name, "tensor")
    return _cycle(Cause.GRADIENT_HOOK, f"hook {name}", name, chain, evidence.tensors, origin, evidence)


def _create_graph(evidence: Evidence) -> Leak | None:
    grads = [grad for grad in grads_of(evidence.tensors) if grad is not None]
    reached = {id(leaf.variable) for _, leaf in evidence.graph_of(grads).leaves}
    if reached.isdisjoint(map(id, evidence.tensors)):
        return None
    origin = evidence.line_with("create_graph", beside="backward")
    chain = ("leaf", ".grad", "grad_fn", "leaf")
    return _cycle(Cause.CREATE_GRAPH, "backward(create_graph=True)", "", chain, grads, origin, evidence)


def _pack_hook(evidence: Evidence) -> Leak | None:
    shapes = Shapes()
    for node in evidence.graph_of(evidence.tensors).nodes:
        for packed, unpack in torch_private.saved_by(node):
            held = [] if unpack is None else [tensor for tensor, _ in tensors_in(packed, shapes)]
            if any(torch_private.has_graph(tensor) and torch_private.node_of(tensor) is node for tensor in held):
                return _pack_hook_leak(node, unpack, evidence)
    return None


def _pack_hook_leak(node: Node, unpack: object, evidence: Evidence) -> Leak:
    # A node shows only its unpack hook. The pack hook was seen beside that when the step was traced.
    code = getattr(objects.plain_function(unpack), "__code__", None)
    seen = evidence.trace.pack_hooks.values() if evidence.trace else []
    hook = next((hook for hook in seen if hook.unpack is code), None)
    name = hook.name if hook else "of saved_tensors_hooks"
    origin = hook.origin if hook else evidence.line_with("saved_tensors_hooks")
    chain = ("output", objects.name_of(type(node)), "what the pack hook returned", "output")
    return _cycle(Cause.PACK_HOOK, f"pack hook {name}", name, chain, evidence.tensors, origin, evidence)


def _write_over_saved_view(evidence: Evidence) -> Leak | None:
    bases = {id(base): base for view in evidence.tensors if (base := torch_private.base_of(view)) is not None}
    written = [base for base in bases.values() if torch_private.read(base, "_version")]
    for node in evidence.graph_of(written).nodes:
        for saved, unpack in torch_private.saved_by(node):
            base = torch_private.base_of(saved) if unpack is None else None
            if base is not None and id(base) in bases and not torch_private.is_context(node) and leads_to(base, node):
                writer = objects.name_of(type(torch_private.node_of(base)))
                chain = ("tensor", writer, objects.name_of(type(node)), "saved view", "tensor")
                origin = _write_origin(evidence.trace) if evidence.trace else None
                return _cycle(Cause.WRITE_OVER_VIEW, f"in-place write ({writer})", "", chain, written, origin, evidence)
    return None


def _write_origin(trace: Trace) -> Origin | None:
    """The line that made the newest node of a base whose view a traced step has left behind."""
    for view, _ in trace.survivors():
        base = torch_private.base_of(view)
        if base is not None and torch_private.has_graph(base) and torch_private.read(base, "_version"):
            for number in walk([base], cap=SIZING_CAP, most=1).numbers:
                if origin := trace.origin_of_node(number):
                    return origin
    return None


_PROOFS: dict[str, tuple[Callable[[Evidence], Leak | None], ...]] = {
    "hooked": (_tensor_hook,),
    "graph in grad": (_create_graph,),
    "view": (_write_over_saved_view, _pack_hook, _node_hook),
    "graph": (_pack_hook, _node_hook),
}


def torch_as_holder(sort: str, evidence: Evidence, functions_seen: Set[str]) -> Leak | None:
    """For tensors that only C code was found to hold. The Leak has no figures yet."""
    if sort == "leaf" and torch_private.autocast_cache_is_open():
        # A region that is entered within the step also ends within it, so the open one's line was not seen to run.
        found = by_name.mentions(evidence.snapshot.code.values(), "autocast")
        idle = [line for line in found if not (evidence.trace and evidence.trace.has_run(line))]
        chain: tuple[str, ...] = ("autocast cache", "cast copy", "grad_fn", "each new leaf")
        origin = by_name.chosen(idle, found)
        return Leak(Cause.AUTOCAST_CACHE, "tensor_growth", "autocast cache", chain=chain, **at_lines(origin))
    # Torch leaks a reference to the Python object. A tensor that a graph has saved is someone else's leak.
    is_saved = 2 * sum(map(torch_private.has_native_owner, evidence.tensors)) > len(evidence.tensors)
    if is_saved or not torch_private.setup_context_leaks_its_result():
        return None
    returning = _setup_contexts_that_return()
    # One may be used off the loss, where no walk sees it.
    names = [name for name in returning if name in functions_seen] or list(returning)
    if len(names) != 1:
        return None
    culprit = f"{names[0]}.setup_context"
    chain = ("torch", f"what {culprit} returned", "its tensors")
    return Leak(
        Cause.SETUP_CONTEXT, "tensor_growth", culprit, name=names[0], chain=chain, **at_lines(returning[names[0]])
    )


def _setup_contexts_that_return() -> dict[str, Origin]:
    found = {}
    for function in map(torch_private.function_of, torch_private.context_classes()):
        method = objects.plain_function(objects.members(function).get("setup_context"))
        if method is None or objects.module_of(function).startswith(("torch.", "gradleak.")):
            continue
        if line := by_name.line_returning_a_value(method.__code__):
            found[function.__name__] = Origin(line)
    return found
