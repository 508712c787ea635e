"""A rank that makes no collective, for loops whose ranks may take different numbers of steps."""

from __future__ import annotations

import os

import torch.distributed

from gradleak.loop import Ranks


def has_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


class OwnRank(Ranks):
    def __init__(self) -> None:
        given = os.environ.get("RANK", "")
        self._rank = int(given) if given.isdigit() and "WORLD_SIZE" in os.environ else 0

    @property
    def rank(self) -> int:
        """The process group may start after the run has, and be destroyed before it ends."""
        if has_process_group():
            self._rank = torch.distributed.get_rank()
        return self._rank
