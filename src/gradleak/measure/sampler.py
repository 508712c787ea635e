"""All that is measured on every batch, as one sample."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from torch import Tensor

from gradleak import torch_private
from gradleak.faults import Faults
from gradleak.measure.collector import collector_paused
from gradleak.measure.functions import LiveFunctions
from gradleak.measure.graph import BLOCKS_PER_MARK, EARLY_BATCHES, GraphCounter
from gradleak.measure.host import BYTES_PER_BLOCK
from gradleak.measure.memory import Memory
from gradleak.measure.tensors import tensor_count

_MOST_BATCH_PARTS = 16
_STEP_TIME_MEMORY = 50


class Sampler:
    def __init__(self, device: torch.device, patience: int, faults: Faults) -> None:
        self._faults = faults
        self._cheap_wait = math.ceil(patience / 10)
        self.memory = Memory(device, faults, self._cheap_wait)
        self.graph = faults.run("counting autograd nodes", GraphCounter)
        self._functions = faults.run("counting live Functions", LiveFunctions)
        self.live_functions: dict[str, int] = {}
        self.wants_loss = True
        """Whether this batch's losses should be walked even if it is not logged."""
        self.step_seconds = 0.0
        self._batches = self._walked_at = 0
        self._last_end: float | None = None

    def see_loss(self, loss: Tensor, is_logged: bool) -> None:
        if self.graph is not None and (is_logged or self.wants_loss):
            self._walked_at = self._batches
            with collector_paused(), torch_private.no_overrides():
                self._faults.run("walking the loss's graph", self.graph.see_loss, loss)

    def finish_batch(self, batch: object, is_logged: bool, is_review: bool) -> dict[str, float]:
        now = time.perf_counter()
        if self._last_end is not None:
            weight = min(self._batches, _STEP_TIME_MEMORY)
            self.step_seconds += (now - self._last_end - self.step_seconds) / weight
        self._last_end = now
        self._batches += 1
        sample = self.memory.read(self.step_seconds, is_logged or self._batches <= 2 * EARLY_BATCHES, is_review)
        sample["tensors"] = tensor_count()
        if self.graph is not None:
            sample.update(self.graph.finish_batch())
            self.wants_loss = self.graph.wants_loss or self._batches - self._walked_at > 5 * self._cheap_wait
            # The marks are the monitor's memory and not the job's.
            if "python" in sample:
                sample["python"] -= self.graph.marks_alive() * BLOCKS_PER_MARK * BYTES_PER_BLOCK
        if self._functions is not None:
            self.live_functions = self._faults.run("counting live Functions", self._functions.read) or {}
        if self._batches % self._cheap_wait == 0:
            with torch_private.no_overrides():
                sample["batch_bytes"] = _batch_bytes(batch)
        return sample

    def resume(self) -> None:
        """Call it after validation, which is no part of the next batch."""
        self._last_end = None
        if self.graph is not None:
            self.graph.skip_created()


def _batch_bytes(batch: Any, depth: int = 3) -> int:
    kind = type(batch)
    if kind is Tensor:
        return batch.numel() * batch.element_size()  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        batch, kind = list(dict.values(batch)), list
    if depth and kind in (list, tuple):
        return sum(_batch_bytes(part, depth - 1) for part in batch[:_MOST_BATCH_PARTS])
    return 0
