"""Every private torch name that gradleak uses, and the start-up checks that they still work."""

from __future__ import annotations

import functools
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import CodeType, FrameType
from typing import Any, Callable, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradleak.faults import reraise_if_signal

Node = Any
_F = TypeVar("_F", bound=Callable[..., Any])

_USED_FOR: dict[str, str] = {}
"""By each name that `check_names` looks for, what is lost without it."""


def _find(path: str, fallback: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError as error:
        reraise_if_signal(error)
        return fallback


def _optional(path: str, fallback: Any, used_for: str) -> Any:
    """`torch.<path>`, or `fallback` in a release that has no such name."""
    _USED_FOR[path] = used_for
    return _find(path, fallback)


def check_names() -> None:
    """Call it when a run starts. All names that are missing make one error, and so one warning."""
    missing = [f"torch.{path} ({used_for})" for path, used_for in _USED_FOR.items() if _find(path) is None]
    if missing:
        raise RuntimeError(f"going on without {', '.join(missing)}, which torch {torch.__version__} does not have")


no_overrides: Callable[[], AbstractContextManager[Any]] = _optional(
    "_C.DisableTorchFunction", nullcontext, "bypassing tensor subclasses"
)
"""Keeps `__torch_function__` of subclasses and modes from running."""
graph_task_id: Callable[[], int] = _optional("_C._current_graph_task_id", lambda: -1, "noticing a nested backward")
_storage_use_count = _optional("_C._storage_Use_Count", None, "telling a view from its storage's owner")
_StorageWeakRef = _optional("multiprocessing.reductions.StorageWeakRef", None, "seeing a storage freed")
_profiler_enabled = _optional("_C._autograd._profiler_enabled", bool, "noticing torch's profiler")
_tracing_state = _optional("_C._get_tracing_state", lambda: None, "noticing torch.jit.trace")
_dispatch_modes = _optional("_C._len_torch_dispatch_stack", int, "noticing dispatch modes")
_transform = _optional("_C._functorch.peek_interpreter_stack", lambda: None, "noticing torch.func")
_has_dispatch_key = _optional("_C._dispatch_tls_is_dispatch_key_included", lambda _: False, "noticing torch.export")
_PRE_DISPATCH = _optional("_C.DispatchKey.PreDispatch", None, "noticing torch.export")
_eval_frame = _optional("_C._dynamo.eval_frame", None, "keeping torch.compile out of the monitor")
_SavedTensor = _optional("_C._autograd.SavedTensor", None, "sizing what a graph has saved")
# `check_nodes` looks for these two.
next_sequence_number: Callable[[], int] = _find("autograd._get_sequence_nr", int)
"""The number that this thread's next node will get."""
_AccumulateGrad = _find("_C._functions.AccumulateGrad")

# Reading through the C base class skips whatever a tensor subclass overrides.
_TensorBase: Any = Tensor.__mro__[1]
requires_grad: Callable[[Tensor], bool] = _TensorBase.requires_grad.__get__
is_leaf: Callable[[Tensor], bool] = _TensorBase.is_leaf.__get__
unguarded_grad_of: Callable[[Tensor], Tensor | None] = _TensorBase.grad.__get__
"""It can crash beside another thread. Use `heap.gradients.grad_of`."""
base_of: Callable[[Tensor], Tensor | None] = _TensorBase._base.__get__
hooks_of: Callable[[Tensor], dict[int, Any] | None] = _TensorBase._backward_hooks.__get__
_grad_fn: Callable[[Tensor], Node] = _TensorBase.grad_fn.__get__
_layout: Callable[[Tensor], torch.layout] = _TensorBase.layout.__get__
_is_cpu: Callable[[Tensor], bool] = _TensorBase.is_cpu.__get__


def read(tensor: Tensor, name: str) -> Any:
    """A property or method of `tensor` as torch itself defines it."""
    return getattr(_TensorBase, name).__get__(tensor)


def has_native_owner(tensor: Tensor) -> bool:
    """Whether C++ holds the tensor too, as a graph that has saved it does. Older torch cannot tell."""
    return hasattr(_TensorBase, "_use_count") and _TensorBase._use_count(tensor) > 1


def version_of(tensor: Tensor) -> int:
    """Rises with each write in place to a tensor that can have a graph."""
    with no_overrides():
        return int(read(tensor, "_version")) if requires_grad(tensor) and not read(tensor, "is_inference")() else 0


def is_in_backward() -> bool:
    """Whether this thread is running a node of some backward."""
    return graph_task_id() != -1


def starts_backward(code: CodeType) -> bool:
    return code.co_name in ("backward", "grad") and code.co_filename == torch.autograd.__file__


def backward_arguments(frame: FrameType) -> tuple[list[Tensor], bool]:
    """Of a call for which `starts_backward` holds: where it starts, and whether it was told to retain the graph."""
    arguments = frame.f_locals
    given = arguments.get("tensors", arguments.get("outputs"))
    heads: Any = given if type(given) is list or type(given) is tuple else [given]
    return [head for head in heads if issubclass(type(head), Tensor)], arguments.get("retain_graph") is True


HOOK_REGISTRATION = torch.utils.hooks.RemovableHandle.__init__.__code__
"""Runs for every hook that is registered, on a module, a tensor or a node. It has `hooks_dict`."""


def installs_pack_hook(code: CodeType) -> bool:
    return code is torch.autograd.graph.saved_tensors_hooks.__enter__.__code__


def is_rewritten(code: CodeType) -> bool:
    """Whether Dynamo made this code out of a function that it compiled."""
    return code in getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", ())


def hooks_ever_registered() -> int:
    return getattr(torch.utils.hooks.RemovableHandle, "next_id", 0)


def has_graph(tensor: Tensor) -> bool:
    """Whether `tensor` keeps nodes alive, found without giving any node a Python wrapper."""
    if not requires_grad(tensor):
        return False
    base = base_of(tensor)
    return (base is not None and requires_grad(base)) or not is_leaf(tensor)


def node_of(tensor: Tensor) -> Node | None:
    """The newest node that `tensor` keeps alive."""
    base = base_of(tensor)
    if base is None:
        return _grad_fn(tensor)
    # Asking a view for its grad_fn after an in-place write would rebuild it, or raise.
    if read(tensor, "_version") and requires_grad(base):
        return _grad_fn(base)
    return _grad_fn(tensor) or _grad_fn(base)


def storages_of(tensor: Tensor) -> list[tuple[int, int, str]]:
    """(identity, bytes, device) of each storage that `tensor` pins."""
    if is_wrapper(type(tensor)):
        return []
    layout = _layout(tensor)
    if layout is torch.strided or read(tensor, "is_nested"):
        storage = _TensorBase.untyped_storage(tensor)
        device = "cpu" if _is_cpu(tensor) else str(storage.device)
        return [] if device == "meta" else [(storage._cdata, storage.nbytes(), device)]
    if layout not in _SPARSE_PARTS:
        return []
    plain = _TensorBase.detach(tensor)
    return [storage for part in _SPARSE_PARTS[layout] for storage in storages_of(read(plain, part)())]


_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    **dict.fromkeys((torch.sparse_csr, torch.sparse_bsr), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys((torch.sparse_csc, torch.sparse_bsc), ("ccol_indices", "row_indices", "values")),
}


def tensors_on_storage(identity: int) -> int:
    """Of a storage that `storages_of` has given. Its Python object, if torch keeps that, counts as one too."""
    if _storage_use_count is None:
        return 1
    return int(_storage_use_count(identity)) - _storage_keeps_its_object()


@functools.cache
def _storage_keeps_its_object() -> int:
    tensor = torch.empty(1, device="cpu")
    identity = tensor.untyped_storage()._cdata
    return int(_storage_use_count(identity)) - 1


def is_shared(tensor: Tensor) -> bool:
    return _layout(tensor) is torch.strided and bool(_TensorBase.untyped_storage(tensor).is_shared())


def is_wrapper(kind: type) -> bool:
    """Whether tensors of this type, such as DTensor, keep their data in attributes and not in a storage."""
    if kind is Tensor or kind is torch.nn.Parameter:
        return False
    lookup = type.__getattribute__
    return lookup(kind, "__torch_dispatch__") is not Tensor.__torch_dispatch__


sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


def leaf_node_type() -> type:
    return _AccumulateGrad  # type: ignore[no-any-return]


def context_classes() -> list[type]:
    """The `ctx` class of every custom Function."""
    return BackwardCFunction.__subclasses__()


def is_context_class(kind: type) -> bool:
    return issubclass(kind, BackwardCFunction)


def is_context(node: Node) -> bool:
    return is_context_class(type(node))


def function_of(context_class: type) -> type:
    return vars(context_class).get("_forward_cls", context_class)  # type: ignore[no-any-return]


def function_name(context_class: type) -> str:
    return function_of(context_class).__name__


def is_in_graph(ctx: Node) -> bool:
    """False for a `ctx` that never joined a graph or has left it, whose sequence number must not be read."""
    try:
        return bool(torch._C._FunctionBase.next_functions.__get__(ctx))  # type: ignore[attr-defined]
    except RuntimeError as error:
        reraise_if_signal(error)
        return False


def backward_has_freed(ctx: Node) -> bool:
    """Whether a backward without `retain_graph` has passed through `ctx`."""
    try:
        _ = ctx._raw_saved_tensors
    except RuntimeError as error:
        reraise_if_signal(error)
        return True
    return False


def shows_saved_tensors() -> bool:
    """Older releases can only unpack a saved tensor, which under checkpointing would recompute it."""
    return hasattr(_SavedTensor, "data")


def can_save(node_type: type) -> bool:
    return is_context_class(node_type) or bool(_saved_names(node_type))


def hides_what_it_saves(node_type: type) -> bool:
    """The nodes of TorchScript and of C++ extensions all have this one class."""
    return node_type.__name__ == "CppFunction"


def saved_by(node: Node) -> Iterator[tuple[Any, Any]]:
    """(tensor or packed object, unpack hook or None) for all that `node` saved, without running any hook."""
    if not shows_saved_tensors():
        return
    names = ("_raw_saved_tensors",) if is_context(node) else _saved_names(type(node))  # type: ignore[arg-type]
    for name in names:
        try:
            slots = getattr(node, name)
        except RuntimeError as error:
            reraise_if_signal(error)
            continue  # Backward has freed them.
        for slot in slots if isinstance(slots, tuple) else (slots,):
            if slot is not None and (data := slot.data) is not None:
                yield data, slot.unpack_hook


def gradient_shape(node: Node, slot: int) -> tuple[tuple[int, ...], int] | None:
    """The shape and the item size of one gradient that `node` receives. None if this torch does not tell."""
    if (inputs := getattr(node, "_input_metadata", None)) is None:
        return None
    try:
        metadata = inputs[slot]
        return tuple([size if type(size) is int else 0 for size in metadata.shape]), metadata.dtype.itemsize
    except (RuntimeError, TypeError, IndexError) as error:
        reraise_if_signal(error)
        return (0,), 0  # A nested tensor has no shape, and an output without a gradient has no type.


def was_run_backward(node: Node) -> bool:
    """Whether a backward has freed what `node` saved. False if it saved nothing, or this torch cannot tell."""
    if is_context(node):
        return backward_has_freed(node)
    if not shows_saved_tensors():
        return False
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            slot = getattr(node, name)
            # With no data left, unpacking runs no hook. It gives None for an optional tensor, and else it raises.
            if slot is not None and not isinstance(slot, tuple) and slot.data is None and slot.unpack_hook is None:
                getattr(node, name.removeprefix("_raw"))
        except RuntimeError as error:
            reraise_if_signal(error)
            return True
    return False


@functools.cache
def _saved_names(node_type: type) -> tuple[str, ...]:
    return tuple(name for name in dir(node_type) if name.startswith("_raw_saved_"))


def autocast_cache_is_open() -> bool:
    """Whether an autocast region is open, so that its cache of casts is not being emptied."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0 and torch.is_autocast_cache_enabled()


def profiler_is_recording() -> bool:
    return bool(_profiler_enabled())


_REGISTRIES = ("_modules", "_parameters", "_buffers")
# The wrapper that `fabric.setup` returns shows this child as its property `module`.
_FABRICS_MODULE = "_original_module"


def module_members(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of an `nn.Module`, with its children, parameters and buffers under the names that users type."""
    members = dict(attributes)
    for registry in _REGISTRIES:
        if issubclass(type(members.get(registry)), dict):
            members.update(dict.items(members.pop(registry)))
    if _FABRICS_MODULE in members:
        members["module"] = members.pop(_FABRICS_MODULE)
    return members


def module_member(attributes: dict[str, Any], name: str) -> Any:
    """One child, parameter or buffer of an `nn.Module`, or None."""
    if name == "module" and (wrapped := module_member(attributes, _FABRICS_MODULE)) is not None:
        return wrapped
    for registry in _REGISTRIES:
        members: Any = attributes.get(registry)
        if issubclass(type(members), dict) and dict.__contains__(members, name):
            return dict.get(members, name)
    return None


def module_member_count(attributes: dict[str, Any]) -> int:
    registries: list[Any] = list(map(attributes.get, _REGISTRIES))
    return sum(dict.__len__(members) for members in registries if issubclass(type(members), dict))


def module_registries(module: object) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The children, parameters and buffers of an `nn.Module`, whatever it overrides. A value may be None."""
    attributes = object.__getattribute__(module, "__dict__")
    return attributes.get("_modules", {}), attributes.get("_parameters", {}), attributes.get("_buffers", {})


MODULE_CALL = "_call_impl"
"""The function that runs a module's hooks and its `forward`. It has `self`, `args` and `kwargs`."""
OPTIMIZER_STEPPED = "_optimizer_step_code"
"""A method that every optimizer calls after its step, for profilers to see."""


def hide_from_compiler(code: types.CodeType) -> None:
    """Dynamo will not compile this function. Unlike `torch.compiler.disable`, it costs no import and no time a call."""
    if _has_strategies():
        actions = _eval_frame._FrameAction
        _eval_frame.set_code_exec_strategy(code, _eval_frame._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    elif hasattr(_eval_frame, "skip_code"):
        _eval_frame.skip_code(code)


def disable_compiler(function: _F) -> _F:
    """As `torch.compiler.disable`, whose wrapper would cost a small step more than the monitor does."""
    if not _has_strategies():
        return cast(_F, torch.compiler.disable(function))
    skip = _eval_frame._FrameAction.SKIP
    _eval_frame.set_code_exec_strategy(function.__code__, _eval_frame._FrameExecStrategy(skip, skip))
    # Without this mark, Dynamo would trace it as a part of its caller.
    vars(function)["_torchdynamo_disable"] = True
    return function


def _has_strategies() -> bool:
    return all(hasattr(_eval_frame, name) for name in ("_FrameExecStrategy", "_FrameAction", "set_code_exec_strategy"))


def compiler_switch() -> Callable[[Any], Any]:
    """A C function that sets Dynamo's callback for this thread, and returns the one before. None turns Dynamo off."""
    return getattr(_eval_frame, "set_eval_frame", id)


def is_jit_tracing() -> bool:
    """Whether `torch.jit.trace` would record a look at a tensor's shape."""
    return _tracing_state() is not None


def is_being_traced() -> bool:
    """Whether a tracer, a transform or torch's profiler would record, or refuse, a tensor operation."""
    return bool(
        getattr(torch.autograd.profiler, "_is_profiler_enabled", False)
        or is_jit_tracing()
        or _dispatch_modes()
        or _transform() is not None
        or (_PRE_DISPATCH is not None and _has_dispatch_key(_PRE_DISPATCH))
    )


def is_checkpoint_hook(obj: object) -> bool:
    """Whether it is one of the hooks that a non-reentrant checkpoint puts on its saved tensors."""
    return type(obj) is types.FunctionType and obj.__module__ == "torch.utils.checkpoint"


def checkpoint_inputs(unpack_hook: Any) -> list[Any]:
    """What a non-reentrant checkpoint keeps to recompute from. Only the hook of its saved tensors leads there."""
    code = getattr(unpack_hook, "__code__", None)
    if code is None or unpack_hook.__module__ != "torch.utils.checkpoint":
        return []
    cells = dict(zip(code.co_freevars, unpack_hook.__closure__ or ()))
    if "frame" not in cells:
        return checkpoint_inputs(cells["unpack_hook"].cell_contents) if "unpack_hook" in cells else []
    frame = cells["frame"].cell_contents
    if (saver := getattr(frame, "input_saver", None)) is not None:
        return [data for data, _ in saved_by(saver.grad_fn)] if saver.grad_fn else []
    return [saved.data for saved in getattr(frame, "saved_args", ()) if type(saved) is _SavedTensor]


def storage_is_freed(tensor: Tensor) -> Callable[[], bool]:
    """Gives whether the storage of a plain tensor has been freed. It keeps none of its data alive."""
    if _StorageWeakRef is None:
        return lambda: True
    return _StorageWeakRef(_TensorBase.untyped_storage(tensor)).expired  # type: ignore[no-any-return]


def is_buffer(module: object, name: str | None) -> bool:
    return name in object.__getattribute__(module, "__dict__").get("_buffers", ())


def event_writer(summary_writer: Any) -> Any:
    """The writer under torch's SummaryWriter, which takes many values as one event."""
    return summary_writer._get_file_writer()


def cuda_memory_fraction(device: torch.device) -> float:
    getter = getattr(torch.cuda, "get_per_process_memory_fraction", None)
    return float(getter(device)) if getter else 1.0


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, token: object) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> Any:
        return inputs[1]


def _probe(token: object = None) -> Tensor:
    with torch.inference_mode(False), torch.enable_grad():
        result: Tensor = _Probe.apply(torch.empty(0, device="cpu", requires_grad=True), token)
    return result


def setup_context_leaks_its_result() -> bool:
    """Whether this torch never drops what `setup_context` returns."""
    token: set[None] = set()
    alive = weakref.ref(token)
    _probe(token)
    del token
    return alive() is not None


context_class_list_version: Callable[[], int] = functools.partial(sys.getrefcount, BackwardCFunction)
"""Changes when a Function is defined or dies, as each class refers to its base."""


def context_references(context_classes: Iterable[weakref.ref[type]]) -> list[int]:
    """Each live `ctx` holds one reference to its class. The figure for a dead class means nothing."""
    counts = []
    for ref in context_classes:
        counts.append(sys.getrefcount(ref()))
    return counts


def idle_context_references() -> int:
    """What `context_references` gives for a class with no instance."""
    return context_references([weakref.ref(_Probe._backward_cls)])[0]


def check_function_counts() -> None:
    idle = idle_context_references()
    output = _probe()
    if idle_context_references() != idle + 1 or backward_has_freed(output.grad_fn):
        raise RuntimeError("this Python and torch do not count references to a Function's class")


def check_nodes() -> None:
    for path in ("autograd._get_sequence_nr", "_C._functions.AccumulateGrad"):
        if _find(path) is None:
            raise RuntimeError(f"torch {torch.__version__} has no torch.{path}")
    before = next_sequence_number()
    # On older torch, reading the number of a `ctx` whose output has died is a segfault.
    output = _probe()
    node = node_of(output)
    if node is None or sequence_number(node) != before or not isinstance(node.metadata, dict):
        raise RuntimeError("this torch does not number its autograd nodes")
