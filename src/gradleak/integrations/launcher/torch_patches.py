"""Wraps the torch functions that every loop calls, and tells a Script about the outermost calls."""

from __future__ import annotations

import functools
import sys
import threading
from typing import Any, Callable

import torch

from gradleak.integrations.launcher.script import Script

# There is a task where checkpointing recomputes or starts a backward of its own, which may be on a device's thread.
_graph_task, _NO_TASK = torch._C._current_graph_task_id, -1


class _Thread(threading.local):
    in_backward = in_module = False


class TorchPatches:
    """The wrappers pass everything through. Forward hooks would cost more, and miss a compiled module's own call."""

    def __init__(self, script: Script) -> None:
        self._script, self._thread = script, _Thread()
        self._before_backward: Callable[..., None] = script.before_backward
        self._after_backward: Callable[..., None] = script.after_backward
        self._after_module: Callable[..., None] = script.after_module
        self._is_compiling: Callable[[], bool] = bool
        self._wrappers = self._wrap_backward(), self._wrap_module_call()
        self._wrap_spawned_function()

    def hide_from_dynamo(self) -> None:
        """Dynamo would compile the wrappers and all that they call, and recompile them for each module."""
        dynamo = sys.modules["torch._dynamo"]
        self._is_compiling = getattr(torch.compiler, "is_dynamo_compiling", dynamo.is_compiling)
        self._before_backward = dynamo.disable(self._before_backward)
        self._after_backward = dynamo.disable(self._after_backward)
        self._after_module = dynamo.disable(self._after_module)
        for wrapper in self._wrappers:
            dynamo.eval_frame.skip_code(wrapper.__code__)

    def _wrap_backward(self) -> Any:
        """`Tensor.backward` looks this function up on each call, so Accelerate and Fabric pass through it too."""
        original, thread = torch.autograd.backward, self._thread

        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> None:
            if thread.in_backward or _graph_task() != _NO_TASK:
                return original(*args, **kwargs)
            self._before_backward(args[0] if args else kwargs.get("tensors"))
            thread.in_backward = True
            try:
                original(*args, **kwargs)
            finally:
                thread.in_backward = False
            self._after_backward()

        torch.autograd.backward = backward
        return backward

    def _wrap_module_call(self) -> Any:
        original, thread = torch.nn.Module.__call__, self._thread

        @functools.wraps(original)
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The first test is all that Dynamo reads, where it inlines this into the user's graph.
            if self._is_compiling() or thread.in_module:
                return original(module, *args, **kwargs)
            thread.in_module = True
            try:
                output = original(module, *args, **kwargs)
            finally:
                thread.in_module = False
            if _graph_task() == _NO_TASK:
                self._after_module(module, sys._getframe(1).f_lasti, output)
            return output

        torch.nn.Module.__call__ = call  # type: ignore[method-assign]
        return call

    def _wrap_spawned_function(self) -> None:
        """`torch.multiprocessing.spawn` catches its function's error, which no exit hook can then see."""
        spawn: Any = sys.modules.get("torch.multiprocessing.spawn")
        if (original := getattr(spawn, "_wrap", None)) is None:
            return

        @functools.wraps(original)
        def wrap(function: Callable[..., object], *args: object) -> None:
            original(functools.partial(self._script.run_to_the_end, function), *args)

        spawn._wrap = wrap
