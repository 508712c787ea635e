"""Ranks that agree through torch.distributed. A healthy run's exchanges never wait for the device."""

from __future__ import annotations

import contextlib
import pickle
from functools import cached_property
from typing import Any, Callable, TypeVar

import torch
import torch.distributed as dist

from gradleak.loop import Ranks

_T = TypeVar("_T")
_HOST_BACKENDS = ("gloo", "mpi")
# Others, such as XLA's, may have been started without a real store.
_BACKENDS_WITH_A_STORE = ("ccl", "undefined")


def distributed_ranks(device: torch.device | None = None) -> Ranks:
    """The ranks of the default process group, or a lone process if there is none. Makes no collective.

    Args:
        device: This rank's card, for the rare exchange that goes through NCCL. None is the current one.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return Ranks()
    backend = str(dist.get_backend()).lower()
    if any(name in backend for name in _HOST_BACKENDS):
        return GroupRanks(torch.device("cpu"))
    return StoreRanks(device) if any(name in backend for name in _BACKENDS_WITH_A_STORE) else GroupRanks(device)


class GroupRanks(Ranks):
    """Uses the group's collectives, with tensors on `device`."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.count, self._rank, self._device = dist.get_world_size(), dist.get_rank(), device

    @property
    def rank(self) -> int:
        return self._rank

    def any(self, flag: bool) -> bool:
        return self.start_any(flag)()

    def start_any(self, flag: bool) -> Callable[[], bool]:
        flags = torch.tensor([int(flag)], device=self._device)
        work = dist.all_reduce(flags, async_op=True)

        def result() -> bool:
            work.wait()
            return bool(flags)

        return result

    def gather(self, value: _T) -> list[_T]:
        values: list[Any] = [None] * self.count
        # NCCL moves objects through the current card, which a script need not have set.
        is_on_card = self._device is not None and self._device.type == "cuda"
        with torch.cuda.device(self._device) if is_on_card else contextlib.nullcontext(), torch.inference_mode(False):
            dist.all_gather_object(values, value)
        return values

    def wait(self) -> None:
        self.gather(None)


class StoreRanks(GroupRanks):
    """For a group such as NCCL's, whose results can be read only by waiting for the device.

    Flags and rows go through the key-value store that the group was started with. A second group on gloo would need
    connections of its own, which on some clusters hang.
    """

    _round = _collections = 0

    @cached_property
    def _store(self) -> Any:
        store = dist.distributed_c10d._get_default_store()
        # Each run of the process, and each restart of the job, gets keys of its own.
        run = (store.add(f"gradleak/{self.count}/arrivals", 1) - 1) // self.count
        return dist.PrefixStore(f"gradleak/{self.count}/{run}", store)  # type: ignore[attr-defined]

    def start_any(self, flag: bool) -> Callable[[], bool]:
        self._round += 1
        store, number = self._store, self._round
        # One number counts both the ranks that have come and those that have raised the flag.
        raised, arrived = divmod(store.add(f"{number}/sum", 1 + flag * (self.count + 1)), self.count + 1)
        if arrived < self.count:
            return lambda: bool(int(store.get(f"{number}/result")))
        store.set(f"{number}/result", str(raised))
        # All have come to this round, so all are done with the one before.
        self._forget(f"{number}/sum", f"{number - 1}/result")
        return lambda: bool(raised)

    def collect(self, value: _T) -> list[_T]:
        self._collections += 1
        keys = [f"{self._collections}/from/{rank}" for rank in range(self.count)]
        if self.rank:
            self._store.set(keys[self.rank], pickle.dumps(value))
            return []
        values = [value, *(pickle.loads(self._store.get(key)) for key in keys[1:])]
        self._forget(*keys[1:])
        return values

    def _forget(self, *keys: str) -> None:
        with contextlib.suppress(RuntimeError):  # Not every kind of store can delete.
            for key in keys:
                self._store.delete_key(key)
