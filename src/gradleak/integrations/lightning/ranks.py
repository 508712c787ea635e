"""The collectives, through a Trainer's strategy."""

from __future__ import annotations

from typing import Any, TypeVar

import torch.distributed

from gradleak.integrations.lightning.lightning_private import Trainer
from gradleak.loop import Ranks

_T = TypeVar("_T")


def ranks_of(trainer: Trainer) -> Ranks:
    return _StrategyRanks(trainer) if trainer.world_size > 1 else Ranks()


class _StrategyRanks(Ranks):
    def __init__(self, trainer: Trainer) -> None:
        self._strategy, self.count = trainer.strategy, trainer.world_size

    @property
    def rank(self) -> int:
        return int(self._strategy.global_rank)

    def any(self, flag: bool) -> bool:
        return bool(self._strategy.reduce_boolean_decision(flag, all=False))

    def gather(self, value: _T) -> list[_T]:
        if not torch.distributed.is_initialized():
            return [self._strategy.broadcast(value, src=rank) for rank in range(self.count)]
        values: list[Any] = [None] * self.count
        torch.distributed.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        self._strategy.barrier("gradleak")
