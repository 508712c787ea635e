"""The table of fixes. The first row that fits a leak's facts is the one that the user gets."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Callable, NamedTuple

from gradleak.explain.leak import Cause, Closure, Leak, Owner
from gradleak.heap.sizes import CUDA_BLOCK
from gradleak.report import units
from gradleak.trace.lines import Line, Origin
from gradleak.trace.record import Stored

_SMALL_TENSOR = 256
_PINNED_TIMES = 8

Test = Callable[[Leak], object]


class Fix(NamedTuple):
    """`action` and `reason` are templates for the words of `_words`."""

    id: str
    fits: Test
    action: str
    reason: str = ""


def _cause(cause: Cause, also: Test = lambda _: True) -> Test:
    return lambda leak: leak.cause is cause and also(leak)


def _holder(also: Test) -> Test:
    return _cause(Cause.HOLDER, also)


def _owner(owner: Owner, also: Test = lambda _: True) -> Test:
    return _holder(lambda leak: leak.holder.owner is owner and also(leak))


def _graphs(also: Test = lambda _: True) -> Test:
    return _holder(lambda leak: leak.holder.has_graph and also(leak))


def _measure(measure: str, also: Test = lambda _: True) -> Test:
    return _cause(Cause.NO_HOLDER, lambda leak: leak.measures.measure == measure and also(leak))


def _is_view(leak: Leak) -> bool:
    return leak.holder.pinned_bytes > max(_PINNED_TIMES * leak.holder.used_bytes, CUDA_BLOCK)


def _is_in_library(leak: Leak) -> bool:
    return leak.origin is not None and not leak.origin.line.is_users


_CYCLES = (
    Fix(
        "save_output_not_view",
        _cause(Cause.FUNCTION_CYCLE, lambda leak: leak.cycle.closure is Closure.SAVED_VIEW),
        "pass the output itself to ctx.save_for_backward(), and take the view in backward.",
    ),
    Fix(
        "detach_captured_output",
        _cause(Cause.FUNCTION_CYCLE, lambda leak: leak.cycle.closure is Closure.CAPTURED_VARIABLE),
        "store output.detach() there, or keep the output out of everything that the function captures.",
    ),
    Fix(
        "save_for_backward",
        _cause(Cause.FUNCTION_CYCLE, lambda leak: leak.cycle.is_direct),
        "pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors.",
    ),
    Fix(
        "save_for_backward",
        _cause(Cause.FUNCTION_CYCLE),
        "pass the output to ctx.save_for_backward(), and read it from ctx.saved_tensors. Keep it out of ctx.{closing}.",
    ),
    Fix(
        "avoid_library_hook",
        _cause(Cause.GRADIENT_HOOK, _is_in_library),
        "try a later release of the library, or avoid the option or call that makes it register this hook.",
    ),
    Fix(
        "detach_in_hook",
        _cause(Cause.GRADIENT_HOOK),
        "let the hook capture tensor.detach() in place of the tensor, or remove its handle after backward.",
    ),
    Fix(
        "use_autograd_grad",
        _cause(Cause.CREATE_GRAPH),
        "use torch.autograd.grad(..., create_graph=True), or set the leaf's .grad to None once you have read it.",
    ),
    Fix(
        "detach_in_pack_hook",
        _cause(Cause.PACK_HOOK),
        "return tensor.detach() from the pack hook, or run the branch under torch.no_grad().",
    ),
    Fix(
        "write_to_detached_copy",
        _cause(Cause.WRITE_OVER_VIEW),
        "compute it under torch.no_grad() or from a detached copy, or build a new tensor with cat.",
    ),
    Fix(
        "autocast_inside_step",
        _cause(Cause.AUTOCAST_CACHE),
        "enter autocast inside the step (or use the Trainer's precision=), or pass cache_enabled=False.",
    ),
    Fix(
        "return_nothing",
        _cause(Cause.SETUP_CONTEXT),
        "return nothing from setup_context. What backward needs goes to ctx.save_for_backward().",
    ),
    Fix(
        "capture_less",
        _cause(Cause.PYTHON_CYCLE, lambda leak: leak.cycle.closure is Closure.CAPTURED_VARIABLE),
        "let {function} capture only the values that it needs, and not {closing}.",
    ),
    Fix(
        "store_error_text",
        _cause(Cause.PYTHON_CYCLE, lambda leak: leak.cycle.closure is Closure.TRACEBACK),
        "keep str(error), not the error: its traceback holds the function's variables.",
    ),
    Fix(
        "break_cycle",
        _cause(Cause.PYTHON_CYCLE),
        "break the cycle: make the reference back a weakref, or set it to None when the step ends.",
    ),
)

_WITHOUT_A_HOLDER = (
    Fix(
        "unregister_callback",
        _cause(Cause.HELD_BY_C, lambda leak: leak.measures.callback),
        "register {callback} once, or unregister it when its object is done with.",
    ),
    Fix(
        "release_iterator",
        _cause(Cause.HELD_BY_C, lambda leak: "cycle" in leak.measures.holders),
        "use a generator in place of itertools.cycle: `while True: yield from loader`.",
        "itertools.cycle saves every item so that it can repeat it.",
    ),
    Fix(
        "pass_less",
        _cause(Cause.HELD_BY_C, lambda leak: leak.measures.holders),
        "find where that tensor is passed on, and pass a number or nothing in its place.",
    ),
    Fix(
        "find_cpp_owner",
        _cause(Cause.HELD_BY_C, lambda leak: not leak.measures.has_cpp_owner),
        "if sum(), tuple() or a comprehension is gathering it, give that a number in its place. Or else find the "
        "extension that it is handed to, and have that release it.",
    ),
    Fix(
        "find_cpp_owner",
        _cause(Cause.HELD_BY_C),
        "find what the tensor is handed to, such as saved_tensors_hooks, an extension or a DLPack consumer, and have "
        "that release it.",
    ),
    Fix(
        "free_native_result",
        _cause(Cause.NATIVE_LINE),
        "{at_user}free or close what the call returns, with the library's own function for that. If it has none, make "
        "the call once and reuse the result, or make it in a subprocess.",
    ),
    Fix(
        "schedule_profiler",
        _cause(Cause.PROFILER),
        "give the profiler a schedule, such as torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1), or "
        "stop it.",
        "A torch profiler is recording, and it buffers every event in C++ until it stops.",
    ),
    Fix(
        "use_one_array",
        _cause(Cause.COPIED_PAGES),
        "keep the records in one NumPy array, tensor or Arrow table, and not in a list of Python objects.",
        "It holds {items} Python objects. Reading one changes its reference count, which copies its page into the "
        "worker, until each worker has them all.",
    ),
    Fix(
        "try_without_workers",
        _cause(Cause.NO_HOLDER, lambda leak: leak.in_workers),
        "run a few hundred steps with num_workers=0, so that the memory is measured in the main process.",
    ),
    Fix(
        "find_cpp_owner",
        _measure("gpu_allocated"),
        "find what the tensor is handed to, such as an extension or a DLPack consumer, and have that release it.",
    ),
    Fix(
        "expandable_segments",
        _measure("gpu_reserved"),
        "set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad batches to a few fixed shapes.",
        "That points to fragmentation of torch's allocator, which varying shapes cause.",
    ),
    Fix(
        "free_library_handles",
        _measure("gpu_outside"),
        "reuse or free the handles of libraries such as CuPy, FAISS, DALI or your own extension. If shapes vary, pad "
        "them to a few, or lower torch.backends.cuda.cufft_plan_cache.max_size.",
        "NVML counts it for this process, and no tensor holds it. That points to a library that calls cudaMalloc "
        "itself, or to plans and kernels that are kept for each new input shape.",
    ),
    Fix(
        "clone_shared",
        _measure("shared"),
        "clone() what you keep from a batch, and reuse one pinned buffer in place of pinning each new tensor.",
        "That points to tensors from loader workers, share_memory_() or pin_memory() that something keeps.",
    ),
    Fix(
        "find_graph_owner",
        _cause(Cause.NO_HOLDER, lambda leak: leak.measures.has_stale_nodes),
        "look for saved_tensors_hooks, in-place writes and extensions on branches that get no backward.",
        "Nodes of finished steps are piling up too.",
    ),
    Fix(
        "collect_garbage",
        _cause(Cause.NO_HOLDER, lambda leak: leak.measures.may_be_garbage),
        "call gc.collect() every so often, or make one such object, as a figure, and reuse it.",
    ),
    Fix("use_tracemalloc", _measure("python"), "compare two tracemalloc snapshots to see which line allocates them."),
    Fix(
        "tune_malloc",
        _measure("anonymous", lambda leak: leak.measures.is_heap_flat),
        "set MALLOC_MMAP_THRESHOLD_=65536 or preload jemalloc, and avoid keeping small tensors between large ones.",
        "That points to fragmentation of the heap, or to memory that a library maps for itself.",
    ),
    Fix(
        "pad_shapes",
        _cause(Cause.NO_HOLDER, lambda leak: leak.measures.batches_vary),
        "the batches vary in size, and kernels are cached for each shape, so pad inputs to a few fixed shapes. If it "
        "goes on, {profile}",
    ),
    Fix("profile_allocations", _cause(Cause.NO_HOLDER), "{profile}"),
)

_BY_OWNER = (
    Fix(
        "clone_predictions",
        _owner(Owner.PREDICTIONS, _is_view),
        "return a clone() from predict_step, so that the large storage can go. Or pass return_predictions=False.",
        "Lightning keeps the output of every batch. Each is a view of {used} that pins a storage of {pinned}.",
    ),
    Fix(
        "return_no_predictions",
        _owner(Owner.PREDICTIONS),
        "{at_user}pass return_predictions=False to predict, and save each batch with a BasePredictionWriter.",
        "Lightning keeps the output of every batch, to return it.",
    ),
    Fix(
        "preprocess_logits",
        _owner(Owner.LOGITS),
        "give the Trainer preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1), or whatever "
        "compute_metrics needs. On a GPU, eval_accumulation_steps moves them to the host.",
        "The Trainer gathers the model's outputs for the whole evaluation set.",
    ),
    Fix(
        "no_grad",
        lambda leak: leak.has_unused_graphs,
        "{at_model}run the model under `with torch.no_grad():`, or torch.inference_mode(). model.eval() does not "
        "switch gradients off.",
        "No backward was seen to use them, and each keeps the activations of its forward pass.",
    ),
    Fix(
        "generate_less",
        _owner(Owner.KEY_VALUE_CACHE, lambda leak: not leak.holder.has_graph),
        "{at_user}generate fewer tokens (max_new_tokens), or fewer sequences at a time. If you pass the cache in "
        "yourself, make a new one for each prompt.",
        "The model's key-value cache grows with every token.",
    ),
    Fix(
        "no_mutable_default",
        _owner(Owner.DEFAULT_ARGUMENT),
        "make the default of {variable} None, and create a new one inside the function.",
        "{variable} is a default argument. Python makes it once, so every call shares it.",
    ),
    Fix(
        "remove_pruning",
        _owner(Owner.PRUNING),
        "call prune.remove(module, name) before each round, and prune by the total amount so far.",
        "Each round of pruning keeps its own mask.",
    ),
    Fix(
        "remove_hook",
        _owner(Owner.HOOKS),
        "register the hook once, or keep the handle that registering returns and call its remove() after the step.",
        "Every hook also runs again on each later call.",
    ),
    Fix(
        "reset_metric",
        _owner(Owner.METRIC),
        "{detach_inputs}call {culprit}.reset() at the end of each epoch, or pass the metric itself to self.log.",
    ),
    Fix(
        "reset_metric",
        _owner(Owner.METRIC_COLLECTION),
        "{detach_inputs}call {culprit}.reset() at the end of each epoch, or pass the collection itself to "
        "self.log_dict.",
    ),
    Fix(
        "fixed_log_names",
        _owner(Owner.LOGGED_VALUES),
        "pass self.log a fixed set of names.",
        "Lightning keeps a value for every name that is logged.",
    ),
    Fix(
        "uncache_model",
        _owner(Owner.LRU_CACHE, lambda leak: leak.holder.model),
        "remove the decorator, or cache a plain function that does not take the model. Or call "
        "{culprit}.cache_clear() when a model is done with.",
        "The cache keeps its arguments alive, and a method's self is one of them.",
    ),
    Fix(
        "remove_cache",
        _owner(Owner.LRU_CACHE, lambda leak: not leak.holder.cache_hits and leak.tensors_per_step),
        "this cache never hits. Remove it, or key it by plain values: tensors, and a method's self, hash by identity "
        "and are kept alive as keys.",
        "The cache has had {hits}.",
    ),
    Fix(
        "lower_bound",
        _owner(Owner.LRU_CACHE, lambda leak: leak.holder.bound),
        "lower the cache's maxsize of {bound}, or call {culprit}.cache_clear().",
        "The cache has had {hits}.",
    ),
    Fix("bound_cache", _owner(Owner.LRU_CACHE), "give the cache a maxsize.", "The cache has had {hits}."),
    Fix(
        "release_iterator",
        _owner(Owner.ITERTOOLS_CYCLE),
        "use a generator in its place: `while True: yield from loader`.",
        "itertools.cycle saves every item so that it can repeat it.",
    ),
    Fix(
        "close_figure",
        _owner(Owner.PYPLOT),
        "call plt.close(figure) once it is logged or saved.",
        "pyplot keeps every Figure until it is closed.",
    ),
    Fix(
        "wait_for_executor",
        _owner(Owner.EXECUTOR),
        "wait for the last future's result() before you submit the next, or skip the call while it is not done().",
        "Work is submitted faster than the executor finishes it, and each waiting call keeps its arguments.",
    ),
    Fix(
        "drain_queue",
        _owner(Owner.QUEUE),
        "take out what you put in, and check that its consumer is running. If that is only slow, make it a "
        "queue.Queue(maxsize=...), whose put() waits.",
        "More is put in than is taken out.",
    ),
    Fix(
        "plain_finalizer",
        _owner(Owner.FINALIZERS),
        "pass weakref.finalize a plain function that does not refer to the object, or call it when done.",
        "weakref.finalize keeps its callback and arguments. If they refer to the object, that can never die.",
    ),
    Fix(
        "add_handler_once",
        _owner(Owner.LOG_HANDLERS),
        "add the handler once, or call the logger's removeHandler().",
        "Every handler also writes each later record.",
    ),
    Fix(
        "close_object",
        _holder(lambda leak: leak.holder.opened and (leak.holder.in_library or leak.threads_per_step)),
        "{at_user}call close() on the {opened} once you have used it, or make one {opened} and reuse it.",
        "Each {opened} keeps what it has started until it is closed.",
    ),
    Fix(
        "end_thread",
        _owner(Owner.THREADS),
        "let each thread end and join() it, or start one thread and reuse it.",
        "Each thread that is still running keeps its target and arguments.",
    ),
    Fix(
        "store_error_text",
        _owner(Owner.EXCEPTIONS),
        "{at_user}store str(error), not the error.",
        "A traceback holds every local variable of the step.",
    ),
    Fix(
        "clone_shared",
        _holder(lambda leak: leak.holder.from_worker),
        "{at_user}keep tensor.clone() or tensor.tolist() in place of the worker's tensor.",
        "Each comes from a loader worker, and pins a file descriptor and its shared memory.",
    ),
    Fix(
        "release_models",
        _holder(lambda leak: leak.holder.model and leak.holder.owner in (Owner.SEQUENCE, Owner.MAPPING)),
        "{at}keep a model's scores or its checkpoint's path in {culprit}, and not the model or what refers to it.",
    ),
    Fix(
        "release_models",
        _holder(lambda leak: leak.holder.model and not leak.holder.has_graph),
        "see that {culprit} lets go of a model once that is done with.",
    ),
)

_FOR_GRAPHS = (
    Fix(
        "use_autograd_grad",
        _graphs(lambda leak: leak.holder.owner is Owner.GRADIENT),
        "use torch.autograd.grad(..., create_graph=True) in place of backward, or set .grad to None each step.",
    ),
    Fix(
        "truncate_history",
        _graphs(lambda leak: leak.holder.read_by_later_loss),
        "at the end of each step, replace {detached}.{remove_retain} This changes the gradients: they will stop at "
        "the start of the step.",
        "The next step's loss is computed from it, so each backward goes through the earlier steps too.",
    ),
    Fix(
        "clear_after_backward",
        _graphs(lambda leak: leak.holder.read_by_same_step),
        "at the end of each step, after backward, {release}.",
        "The step reads it back, so detaching where it is stored could change the gradients.",
    ),
    Fix(
        "detach_argument",
        _graphs(lambda leak: leak.holder.passing_line),
        "{at_caller}pass the value's detach(), or its item() for a number.{release_tensors}",
    ),
    Fix(
        "call_release",
        _graphs(lambda leak: leak.holder.release_call),
        "{release} once you have read it, after each step or epoch.",
    ),
    Fix(
        "detach_after_step",
        _graphs(lambda leak: leak.holder.in_library),
        "at the end of each step, replace {detached}, or clear it.",
        "A library stores it without detaching it.",
    ),
    Fix(
        "store_item",
        _graphs(lambda leak: not leak.holder.is_chain and leak.holder.stored is Stored.SCALAR),
        "{at}store the tensor's item().",
    ),
    Fix(
        "store_detached",
        _graphs(lambda leak: not leak.holder.is_chain),
        "{at}store the tensor's detach(), or its item() for a number. If tensors still pile up, clear the holder once "
        "it is used.",
    ),
    Fix(
        "update_without_grad",
        _graphs(lambda leak: leak.holder.owner in (Owner.BUFFER, Owner.PARAMETER, Owner.OPTIMIZER)),
        "{at}update it under torch.no_grad(), or detach() what goes into it.",
    ),
    Fix("detach_update", _graphs(), "{at}detach() the value that goes into it."),
)

_FOR_DATA = (
    Fix(
        "reuse_parameters",
        _owner(Owner.OPTIMIZER, lambda leak: leak.holder.variable == "state" and leak.holder.item_type == "dict"),
        "give tensors that last one step an optimizer of their own in place of add_param_group(), or copy_() new "
        "values into one tensor.",
        "An optimizer keeps every tensor that it has ever been given, with its state.",
    ),
    Fix(
        "call_release",
        _holder(lambda leak: leak.holder.release_call),
        "{release} once you have read it, after each step or epoch.",
    ),
    Fix(
        "smaller_chunks",
        _holder(lambda leak: leak.holder.is_result and leak.holder.in_library),
        "{at_user}pass the call a part of the data at a time, and save each part's results.",
        "The call gathers all of its results before it returns them.",
    ),
    Fix(
        "call_library_once",
        _holder(lambda leak: leak.holder.in_library),
        "{at_user}make the call once and not on every step, {or_numbers}or undo what it adds when the step ends."
        "{upgrade}",
        "It is a part of a library, and no method to empty it was found.",
    ),
    Fix(
        "lower_bound",
        _holder(lambda leak: leak.holder.bound),
        "lower its maxlen: {bound} items will not fit.",
    ),
    Fix(
        "close_file",
        _holder(lambda leak: leak.other_rates.get("file descriptors")),
        "close each file once it is used, with a `with` block.",
        "Each is an open file.",
    ),
    Fix(
        "copy_view",
        _holder(lambda leak: leak.holder.is_array_view and _is_view(leak)),
        "{at}store its copy() or tolist(), so that the large array can go.",
        "Each is a NumPy view of {used} that pins {pinned}.",
    ),
    Fix(
        "clone_view",
        _holder(_is_view),
        "{at}store its clone() or tolist(), so that the large storage can go.",
        "Each is a view of {used} that pins a storage of {pinned}.",
    ),
    Fix(
        "plain_keys",
        _holder(lambda leak: leak.holder.has_tensor_keys),
        "{at}key it by plain values, such as tensor.item() or its shape. Or bound it, or remove the cache.",
        "Its keys have tensors, which hash by identity, so an equal tensor never finds its entry.",
    ),
    Fix(
        "store_item",
        _holder(lambda leak: leak.tensors_per_step > 0 and 0 < leak.holder.used_bytes <= _SMALL_TENSOR),
        "{at}store the tensor's item() or tolist() in place of the tensor.",
        "They are tiny, but tensors kept between large ones stop memory from being reused.",
    ),
    Fix(
        "truncate_stream",
        _owner(Owner.STREAM),
        "clear it once it is used, with seek(0) and truncate(), or write to a file.",
        "flush() does not empty it.",
    ),
    Fix(
        "save_results",
        _holder(lambda leak: leak.holder.is_result or leak.phase == "between_runs"),
        "{at}write each result to a file or reduce it as you go, and keep only what you need in {culprit}.",
    ),
    Fix(
        "bound_cache",
        _owner(Owner.MAPPING),
        "{at}bound or remove it: drop the oldest entry as you add one, or clear it once it is used.",
    ),
    Fix(
        "clear_after_validation",
        _holder(lambda leak: leak.phase == "validation" and leak.culprit.startswith(("pl_module", "trainer"))),
        "clear it at the end of on_validation_epoch_end.",
    ),
    Fix(
        "clear_or_bound",
        _owner(Owner.SEQUENCE),
        "clear it once it is used, bound it with collections.deque(maxlen=...), or keep a running summary.",
    ),
    Fix("clear_or_trim", lambda _: True, "clear it once it is used, or drop its oldest part as you add to it."),
)

FIXES = (*_CYCLES, *_BY_OWNER, *_WITHOUT_A_HOLDER, *_FOR_GRAPHS, *_FOR_DATA)


def fix_for(leak: Leak) -> Fix:
    """The row with its templates filled in."""
    row = next(row for row in FIXES if row.fits(leak))
    words = _words(leak)
    return row._replace(action=row.action.format(**words), reason=row.reason.format(**words))


def _words(leak: Leak) -> dict[str, object]:
    holder, origin = leak.holder, leak.origin
    certain = origin if origin and origin.is_certain else None
    release = f"call {holder.release_call}" if holder.release_call else "clear it"
    return {
        "culprit": leak.culprit,
        "variable": holder.variable,
        "at": _at_each(leak.origins) if certain else "",
        "at_user": _at(certain.users_line if certain else None),
        "at_caller": _at(leak.holder.passing_line),
        "at_model": _at(holder.model_call),
        "detached": "it with its detach()" if holder.stored is not Stored.OTHER else "its tensors with their detach()",
        "detach_inputs": "give the metric detached tensors, and " if holder.has_graph else "",
        "remove_retain": " Then remove retain_graph=True." if holder.retains_graph else "",
        "release": release,
        "release_tensors": "" if holder.is_chain else f" If tensors still pile up, {release} once it is used.",
        "upgrade": f" A later release than {leak.library} may have fixed it." if leak.library else "",
        "or_numbers": "pass it numbers in place of tensors, " if leak.tensors_per_step > 0 else "",
        "opened": holder.opened,
        "bound": f"{holder.bound or 0:,}",
        "items": f"{holder.items:,}",
        "hits": f"{holder.cache_hits:,} hits in {holder.cache_calls:,} calls",
        "used": units.size(holder.used_bytes),
        "pinned": units.size(holder.pinned_bytes),
        "closing": leak.cycle.variable,
        "function": leak.cycle.function,
        "callback": leak.measures.callback,
        "profile": _how_to_profile(),
    }


def _at(line: Line | None) -> str:
    return f"at {line.location}, " if line else ""


def _at_each(origins: Sequence[Origin]) -> str:
    """Fixing one of two lines fixes nothing."""
    others = " and each other line above" if len(origins) > 1 else ""
    return f"at {origins[0].line.location}{others}, "


def _how_to_profile() -> str:
    if sys.platform == "win32":
        return "leave out the calls into C extensions one by one, until the growth stops."
    return "run a few hundred steps under `memray run --native`, and read `memray flamegraph --leaks`."
