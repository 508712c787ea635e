"""Tells which module calls are the steps of a loop that has no backward, such as an evaluation or a server."""

from __future__ import annotations

import time

import torch

_CALLS_THAT_MAKE_A_LOOP = 3
_CALLS_WITHOUT_A_LOOP = 8
_MOST_CALL_SITES = 1024
_RISE_WORTH_A_SESSION = 16 * 1024**2
_SECONDS_PER_BASELINE = 0.1
_SECONDS_PER_READING = 0.01


class ModuleLoops:
    """One call that repeats marks the steps, however many other modules the loop calls.

    In a script that trains, such loops come round again: validation, a rollout, an unrolled cell. A session takes time
    to start, so a later one gets a session only if memory rises, or if it is much longer than those before.
    """

    def __init__(self) -> None:
        self._calls: dict[tuple[int, int], int] = {}
        """How often each class of module was called from each place, since the last step."""
        self._loop_call: tuple[int, int] | None = None
        self._called: set[int] = set()
        self._called_before_backward: set[int] = set()
        self._calls_needed = _CALLS_THAT_MAKE_A_LOOP
        self._backwards_since_loop = 0
        self._memory_at_backward = (0, 0)
        self._baseline_due = 0.0
        self._reading_due = 0.0

    def steps_ended_by(self, module: torch.nn.Module, call_site: int) -> int:
        """A step ends where the next begins. The calls that first showed the loop were steps too."""
        if len(self._called) < _MOST_CALL_SITES:
            self._called.add(id(module))
        # By its class, as a loop that scores checkpoints calls another model each time.
        call = (id(type(module)), call_site)
        if call == self._loop_call:
            self._calls.clear()
            return 1
        if len(self._calls) > _MOST_CALL_SITES:
            self._calls.clear()
        count = self._calls[call] = self._calls.get(call, 0) + 1
        if count < _CALLS_THAT_MAKE_A_LOOP:
            # Calls that never repeat are steps too, once there are many and memory rises.
            return int(len(self._calls) >= _CALLS_WITHOUT_A_LOOP and self._is_taking_memory(module))
        if count < self._calls_needed and not self._is_taking_memory(module):
            return 0
        is_first = self._loop_call is None
        self._calls.clear()
        self._loop_call = call
        return count - 1 if is_first and count == _CALLS_THAT_MAKE_A_LOOP else 1

    def recently_called(self) -> frozenset[int]:
        """The identities of the models that were called in the last training step, or since."""
        return frozenset(self._called | self._called_before_backward)

    def forget(self) -> None:
        """The calls so far were no steps."""
        self._calls.clear()
        self._loop_call = None

    def put_off(self) -> None:
        """The loop's session could not start, so wait for a longer one."""
        self.forget()
        self._calls_needed *= 2
        self._memory_at_backward = _memory_in_use()

    def loop_ended(self, steps: int) -> None:
        self._calls_needed = max(self._calls_needed, 2 * steps)
        self._backwards_since_loop = 0
        self._baseline_due = 0.0

    def backward_ended(self) -> None:
        self.forget()
        self._called_before_backward, self._called = self._called, set()
        self._backwards_since_loop += 1
        if self._calls_needed > _CALLS_THAT_MAKE_A_LOOP and time.monotonic() >= self._baseline_due:
            self._baseline_due = time.monotonic() + _SECONDS_PER_BASELINE
            self._memory_at_backward = _memory_in_use()

    def _is_taking_memory(self, module: torch.nn.Module) -> bool:
        # An unrolled cell takes memory before every backward, and gives it back there.
        if self._backwards_since_loop <= 1 and torch.is_grad_enabled() and getattr(module, "training", True):
            self._backwards_since_loop = 0
            return False
        if time.monotonic() < self._reading_due:
            return False
        self._reading_due = time.monotonic() + _SECONDS_PER_READING
        rises = (now - before for now, before in zip(_memory_in_use(), self._memory_at_backward))
        return max(rises) >= _RISE_WORTH_A_SESSION


def _memory_in_use() -> tuple[int, int]:
    """On the host, and on the current GPU."""
    import psutil  # A process that takes no step should not pay for it.

    on_gpu = torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0
    return psutil.Process().memory_info().rss, on_gpu
