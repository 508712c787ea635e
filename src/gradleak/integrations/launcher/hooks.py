"""Tells a Script of each backward, each outermost module call, and each error that the script prints."""

from __future__ import annotations

import functools
import sys
import threading
import traceback
from types import FrameType
from typing import Any, Callable

import torch
from torch.nn import Module

from gradleak import torch_private
from gradleak.integrations.launcher.script import Script

# There is a task where checkpointing recomputes or starts a backward of its own, which may be on a device's thread.
_graph_task = torch_private.graph_task_id
_NO_TASK = -1
_CALL = Module._wrapped_call_impl.__code__
_CALL_IMPL = Module._call_impl.__code__
_COMPILED_CALL = "_compiled_call_impl"
# The monitor's imports go this deep.
_FRAMES_NEEDED = 200

_is_compiling = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
_switch_compiler = torch_private.compiler_switch()


class _Thread(threading.local):
    in_backward = False


def install_hooks(script: Script) -> None:
    _hide(_unnoticed)
    _hide(_ModuleCalls.__get__)
    setattr(Module, _COMPILED_CALL, _ModuleCalls(script))
    _wrap_backward(script)
    _wrap_error_printers(script)


def _hide(function: Any) -> None:
    torch_private.hide_from_compiler(function.__code__)


def _unnoticed(action: Callable[..., Any], *args: object, checks_room: bool = True) -> Any:
    """Run the monitor where Dynamo does not compile it. Near the recursion limit, do not run it."""
    callback = _switch_compiler(None)
    try:
        return action(*args) if not checks_room or _has_stack_room() else None
    except RecursionError:
        return None
    finally:
        _switch_compiler(callback)


def _has_stack_room() -> bool:
    try:
        sys._getframe(sys.getrecursionlimit() - _FRAMES_NEEDED)
    except ValueError as error:  # The stack is not that deep.
        if error.__traceback__ and error.__traceback__.tb_next:
            raise  # The script's signal handler.
        return True
    return False


class _ModuleCalls:
    """Stands in for `Module._compiled_call_impl`, which `Module.__call__` reads before it does anything else.

    A wrapper or a forward hook would leave a frame around `forward`. That frame breaks torch's profiler, moves
    warnings and uses up the recursion limit. This has returned by the time that `forward` runs.
    """

    def __init__(self, script: Script) -> None:
        self._script = script

    def __get__(self, module: Module | None, owner: object = None) -> Any:
        if module is None:
            return None
        compiled = module.__dict__.get(_COMPILED_CALL)
        if _is_compiling():
            return compiled
        try:
            # Most calls come straight from the `forward` of another module, and one frame tells.
            if sys._getframe(3).f_code is _CALL_IMPL:
                return compiled
        except ValueError as error:
            if error.__traceback__ and error.__traceback__.tb_next:
                raise  # Not a shallow stack, but the script's signal handler.
        reader = sys._getframe().f_back
        # After `module.compile()` it is read twice: on the first line to test it, and then to call it.
        if reader and reader.f_code is _CALL and (compiled is None or reader.f_lineno == _CALL.co_firstlineno + 1):
            _unnoticed(self._call_starts, module, reader.f_back, checks_room=False)
        return compiled

    def __set__(self, module: Module, compiled: object) -> None:
        module.__dict__[_COMPILED_CALL] = compiled

    def __delete__(self, module: Module) -> None:
        module.__dict__.pop(_COMPILED_CALL, None)

    def _call_starts(self, module: Module, caller: FrameType | None) -> None:
        frame = caller
        room = sys.getrecursionlimit()
        while frame is not None:
            if frame.f_code is _CALL:
                return
            frame = frame.f_back
            room -= 1
        if room > _FRAMES_NEEDED and _graph_task() == _NO_TASK:
            self._script.module_starts(module, caller.f_lasti if caller else 0)


def _wrap_backward(script: Script) -> None:
    """`Tensor.backward` looks this function up on each call, so Accelerate and Fabric pass through it too."""
    original = torch.autograd.backward
    thread = _Thread()

    @functools.wraps(original)
    def backward(*args: Any, **kwargs: Any) -> None:
        if thread.in_backward or _graph_task() != _NO_TASK:
            return original(*args, **kwargs)
        is_watched = _unnoticed(script.backward_starts, args[0] if args else kwargs.get("tensors"))
        try:
            thread.in_backward = True
            original(*args, **kwargs)
        except RuntimeError as error:
            if is_watched:
                _unnoticed(script.backward_failed, error)
            raise
        finally:
            thread.in_backward = False
        if is_watched:
            _unnoticed(script.backward_ended, checks_room=False)

    _hide(backward)
    torch.autograd.backward = backward


def _wrap_error_printers(script: Script) -> None:
    """Hydra, multiprocessing, torch's `spawn` and `logging.exception` catch an error, so no exit hook sees it.

    All of them format it through this class.
    """
    original_init = traceback.TracebackException.__init__
    original_hook = threading.excepthook

    @functools.wraps(original_init)
    def init(self: traceback.TracebackException, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        error = args[1] if len(args) > 1 else kwargs.get("exc_value")
        # `_seen` is given for the errors that are chained to the one being printed.
        if isinstance(error, Exception) and kwargs.get("_seen") is None:
            _unnoticed(script.error_caught, error)

    @functools.wraps(original_hook)
    def excepthook(args: threading.ExceptHookArgs, /) -> None:
        original_hook(args)
        if isinstance(args.exc_value, Exception):
            _unnoticed(script.error_caught, args.exc_value)

    _hide(init)
    traceback.TracebackException.__init__ = init  # type: ignore[method-assign]
    threading.excepthook = excepthook
