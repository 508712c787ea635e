"""A Trainer's ranks."""

from __future__ import annotations

from typing import Callable, TypeVar

from gradleak.integrations.distributed import distributed_ranks
from gradleak.integrations.lightning.lightning_private import Trainer
from gradleak.loop import Ranks

_T = TypeVar("_T")


def ranks_of(trainer: Trainer) -> Ranks:
    if trainer.world_size == 1:
        return Ranks()
    group = distributed_ranks(trainer.strategy.root_device)
    return _DistributedRanks(trainer, group) if group.count == trainer.world_size else _StrategyRanks(trainer)


class _StrategyRanks(Ranks):
    """For a strategy that has no process group, such as XLA's."""

    def __init__(self, trainer: Trainer) -> None:
        self._strategy, self.count = trainer.strategy, trainer.world_size

    @property
    def rank(self) -> int:
        return int(self._strategy.global_rank)

    def any(self, flag: bool) -> bool:
        return bool(self._strategy.reduce_boolean_decision(flag, all=False))

    def gather(self, value: _T) -> list[_T]:
        return [self._strategy.broadcast(value, src=rank) for rank in range(self.count)]

    def wait(self) -> None:
        self._strategy.barrier("gradleak")


class _DistributedRanks(_StrategyRanks):
    """`wait` stays the strategy's barrier, as it may have to meet the one that ends `save_checkpoint`."""

    def __init__(self, trainer: Trainer, group: Ranks) -> None:
        super().__init__(trainer)
        self._group = group

    def any(self, flag: bool) -> bool:
        return self._group.any(flag)

    def start_any(self, flag: bool) -> Callable[[], bool]:
        return self._group.start_any(flag)

    def gather(self, value: _T) -> list[_T]:
        return self._group.gather(value)

    def collect(self, value: _T) -> list[_T]:
        return self._group.collect(value)
