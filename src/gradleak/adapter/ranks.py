"""The collectives. Every rank must make the same calls on the same batches, whatever its own state."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.distributed

from gradleak.adapter.lightning_private import Trainer

_T = TypeVar("_T")

BATCHES_PER_EXCHANGE = 10


class Ranks:
    def __init__(self, trainer: Trainer) -> None:
        self._strategy = trainer.strategy
        self.count: int = trainer.world_size
        self.rank: int = trainer.global_rank

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self._strategy.reduce_boolean_decision(flag, all=False))

    def gather(self, value: _T) -> list[_T]:
        if self.count == 1:
            return [value]
        if not torch.distributed.is_initialized():
            return [self._strategy.broadcast(value, src=rank) for rank in range(self.count)]
        values: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(values, value)
        return values

    def from_first(self, value: _T) -> _T:
        return value if self.count == 1 else self._strategy.broadcast(value)

    def wait(self) -> None:
        if self.count > 1:
            self._strategy.barrier("gradleak")
