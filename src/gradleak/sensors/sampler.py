"""All that is measured on every batch, as one sample."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.autograd.threads import BackwardThreads
from gradleak.clock import Clock
from gradleak.faults import Faults
from gradleak.heap.collector import collector_paused, tensor_count
from gradleak.sensors.fast_path import FastPath, Follow
from gradleak.sensors.functions import STEPS_PER_SWEEP, LiveFunctions
from gradleak.sensors.graph import BLOCKS_PER_MARK, EARLY_BATCHES, GraphCounter
from gradleak.sensors.host import BYTES_PER_BLOCK
from gradleak.sensors.machine import Sensors
from gradleak.sensors.memory import Memory

_MOST_BATCH_PARTS = 16
_STEP_TIME_MEMORY = 50
# Logging moves the figures for a few batches.
_SHORT_UPSET = 4
_PASSING_TENSORS = 4
_NOT_ON_EVERY_STEP = ("host_heap", "python", "gpu_nvml", "gpu_outside", "graph_nodes", "batch_elements")
_LEVELS = ("host_rss", "gpu_allocated")
_ASKING_THREADS = "counting the nodes that backward makes"
_COUNTS = ("tensors", "nodes_created", "stale_nodes")


class Sampler:
    def __init__(self, device: torch.device, patience: int, sensors: Sensors, clock: Clock, faults: Faults) -> None:
        self._clock, self._faults = clock, faults
        self._cheap_wait = math.ceil(patience / 10)
        self.memory = Memory(device, sensors, clock, faults, self._cheap_wait)
        faults.run("finding torch's private names", torch_private.check_names)
        # In this order, as the first one's start-up check makes a node.
        self._functions = faults.run("counting live Functions", LiveFunctions)
        self.graph = faults.run("counting autograd nodes", GraphCounter)
        self._threads = BackwardThreads()
        self.live_functions: dict[str, int] = {}
        self.wants_loss = True
        """Whether this batch's losses should be walked even if it is not logged."""
        self.step_seconds = 0.0
        self.fast_path: FastPath | None = None
        self._batches = self._sampled_at = self._walked_at = 0
        self._batch_size_due = self._cheap_wait
        self._levels: list[float | None] = []
        self._counts: list[float | None] = []
        self._repeated_at = -_SHORT_UPSET
        self._most_tensors = 0.0
        self._last_end: float | None = None
        # Asking starts torch's threads, so a run that cannot have a backward never does it.
        if self.graph is not None and device.type == "cuda" and torch.is_grad_enabled():
            started = faults.run("looking for GPUs in use", sensors.started_gpus) or []
            faults.run(_ASKING_THREADS, self._threads.finish_batch, 0, 0, self.graph.boundary, started)

    def use(self, device: torch.device) -> None:
        self.memory.use(device)
        self._cut_fast_path()

    def stop_counting_nodes(self) -> None:
        """Each thread numbers its own nodes, so steps that come from several have no count."""
        self.end_fast_path()
        self.graph = None
        self.wants_loss = False

    def see_loss(self, loss: Tensor, is_logged: bool) -> None:
        if self.graph is not None and (is_logged or self.wants_loss):
            self._cut_fast_path()
            self._walked_at = self._batches
            with collector_paused(), torch_private.no_overrides():
                self._faults.run("walking the loss's graph", self.graph.see_loss, loss)

    def finish_batch(self, batch: object, is_logged: bool, is_look: bool) -> dict[str, float]:
        now = self._clock.now()
        steps = self._batches + 1 - self._sampled_at
        if self._last_end is not None:
            weight = min(1.0, steps / min(self._batches, _STEP_TIME_MEMORY))
            self.step_seconds += ((now - self._last_end) / steps - self.step_seconds) * weight
        self._last_end = now
        self._batches = self._sampled_at = self._batches + 1
        is_wanted = is_logged or self._batches <= 2 * EARLY_BATCHES
        sample = self.memory.read(self.step_seconds, is_wanted, is_look, steps)
        sample["tensors"] = tensor_count()
        self._most_tensors = max(self._most_tensors, sample["tensors"])
        if self.graph is not None:
            sample.update(self.graph.finish_batch())
            self.wants_loss = self.graph.wants_loss or self._batches - self._walked_at > 5 * self._cheap_wait
            # The marks are the monitor's memory and not the job's.
            if "python" in sample:
                sample["python"] -= self.graph.marks_alive() * BLOCKS_PER_MARK * BYTES_PER_BLOCK
        if self._functions is not None:
            self.live_functions = self._faults.run("counting live Functions", self._functions.read, steps) or {}
        if sample.get("nodes_created") and "gpu_allocated" in sample:
            sample["nodes_created"] += self._made_by_backward(int(sample["nodes_created"]))
        if self._batches >= self._batch_size_due:
            self._batch_size_due = self._batches + self._cheap_wait
            if batch is not None:
                with torch_private.no_overrides():
                    sample["batch_elements"] = _batch_elements(batch)
        return sample

    def start_fast_path(
        self, sample: dict[str, float], allowed: Callable[[bool], int], is_quiet: bool, follow: Follow
    ) -> None:
        """Let `allowed(is_steady)` batches repeat `sample`, if that is likely. Unless steady, `follow` gives memory."""
        counts, self._counts = self._counts, list(map(sample.get, _COUNTS))
        levels, self._levels = self._levels, list(map(sample.get, _LEVELS))
        was_steady = is_quiet and self._batches - self._repeated_at <= _SHORT_UPSET
        graph, functions = self.graph, self._functions
        if not (was_steady or counts == self._counts) or self._threads.is_busy or self._faults.has_any:
            return
        is_steady = was_steady or (is_quiet and levels == self._levels)
        longest = min(allowed(is_steady), self.memory.longest_gap(is_steady) - 1, STEPS_PER_SWEEP)
        if not is_steady:
            longest = min(longest, self._batch_size_due - self._batches - 1)
        # A walk that is only overdue does not count: it ends the fast path itself, and a loop may have no loss.
        if longest <= 0 or graph is None or functions is None or graph.wants_loss:
            return
        readings = [graph.reading_for(sample["stale_nodes"])]
        self.fast_path = FastPath(
            {name: value for name, value in sample.items() if name not in _NOT_ON_EVERY_STEP},
            [*readings, *functions.last_readings(), *(self.memory.last_readings() if is_steady else ())],
            torch_private.next_sequence_number,
            graph.boundary,
            longest,
            min(self._most_tensors, sample["tensors"] + _PASSING_TENSORS * is_steady),
            None if is_steady else follow,
        )

    def end_fast_path(self) -> FastPath | None:
        """Call it before the next whole sample. Returns the fast path, if any batch was part of it."""
        self._cut_fast_path()
        fast_path, self.fast_path = self.fast_path, None
        if fast_path is None or not fast_path.batches:
            return None
        if fast_path.follow is None:
            self._repeated_at = self._batches
        return fast_path

    def resume(self) -> None:
        """Call it after validation, which is no part of the next batch."""
        self._last_end = None
        if self.graph is not None:
            self.graph.skip_created()

    def _made_by_backward(self, created: int) -> int:
        threads = self._threads
        # Live instances of a Function may soon need an age.
        if self.graph is None or not (threads.is_due(self._batches) or self.live_functions):
            return 0
        arguments = self._batches, self.graph.boundary - created, self.graph.boundary, self.memory.gpus.devices
        return self._faults.run(_ASKING_THREADS, threads.finish_batch, *arguments) or 0

    def _cut_fast_path(self) -> None:
        """Count its batches, and let no more join it."""
        if (fast_path := self.fast_path) is not None and self.graph is not None:
            fast_path.cut()
            self._batches = self._sampled_at + fast_path.batches
            self.graph.skip_to(fast_path.boundary)


def _batch_elements(batch: Any, depth: int = 3) -> int:
    kind = type(batch)
    if kind is Tensor:
        return batch.numel()  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        batch, kind = list(dict.values(batch)), list
    if depth and (kind is list or kind is tuple):
        return sum(_batch_elements(part, depth - 1) for part in batch[:_MOST_BATCH_PARTS])
    return 0
