"""What a Session needs from the training loop that it watches. Each integration has a subclass of Loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, TypeVar

import torch

from gradleak.detect.progress import Progress
from gradleak.heap.roots import Roots
from gradleak.oom.settings import Settings
from gradleak.report.finding import Finding
from gradleak.report.publisher import Charts
from gradleak.report.report import Report
from gradleak.report.store import Store

_T = TypeVar("_T")


class Ranks:
    """A process that agrees with no other. Subclasses make collectives, so every rank must make the same calls."""

    count = 1

    @property
    def rank(self) -> int:
        return 0

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process logs and writes for all that agree with it."""
        return self.count == 1 or self.rank == 0

    def any(self, flag: bool) -> bool:
        return flag

    def start_any(self, flag: bool) -> Callable[[], bool]:
        """Like `any`, but the answer is asked for later, by when the other ranks have given theirs."""
        answer = self.any(flag)
        return lambda: answer

    def gather(self, value: _T) -> list[_T]:
        return [value]

    def collect(self, value: _T) -> list[_T]:
        """Like `gather`, for what only the rank zero needs. The others may get an empty list."""
        return self.gather(value)

    def wait(self) -> None:
        """Return once every rank has called this."""


class Group:
    """Ranks whose sessions make no collective, and that still halt together."""

    def post(self, report: Report) -> bool:
        """Ask all ranks to halt. False if there is no other, so that this one need not wait for `due`."""
        raise NotImplementedError

    def posted(self) -> Report | None:
        """The report of the rank that has asked for a halt."""
        raise NotImplementedError

    def due(self) -> Report | None:
        """Like `posted`, but only once the moment has come. Call it at the end of every step."""
        raise NotImplementedError

    def join(self) -> None:
        """This rank has begun to halt."""

    def leave(self) -> None:
        """This rank has saved its work. Waits for the others, as a rank that exits gets them killed."""


class Loop:
    """The defaults suit a loop that has no checkpoints, no epochs and no logger."""

    phase = "training"
    unit = "step"
    """What one step is called in a diagnosis."""
    warm_up_steps = 2
    """What memory gains in these is start-up, such as an optimizer's state."""
    ranks = Ranks()
    group: Group | None = None
    store: Store | None = None
    """Where the report and a halt's checkpoint go."""
    checkpoint_store: Store | None = None
    """Where a halt's checkpoint goes, if not to `store`."""
    log_every = 0
    """In positions. 0 logs nothing."""
    batches_per_update = 1
    """How many batches share a position. Ranks agree on a halt by position, so it takes that much longer."""
    has_validation = False
    spare_folders: Sequence[str] = ()
    """For a checkpoint that cannot be written to `store`."""
    is_quiet = False
    """Another process tells the user what `store` holds, so the session prints no finding."""
    was_watched = True
    """False for a loop that has already failed when its session starts, so that its steps are unknown."""
    has_returned = False
    """The loop's locals are gone by the time of `finish`, so a last look cannot see them."""
    earlier_findings: Sequence[Finding] = ()
    """What the earlier runs of this process have left behind."""

    @property
    def has_backward(self) -> bool | None:
        """None if only watching the loop can tell."""
        return self.phase == "training"

    def gathered(self) -> dict[str, object]:
        """By path, the live objects in which the framework is gathering the loop's results."""
        return {}

    def settings(self) -> Settings:
        """What decides whether the run will fit, and how a remedy is named."""
        return Settings()

    def device(self) -> torch.device:
        return torch.device("cpu")

    def roots(self) -> Roots:
        """The objects that a snapshot starts from."""
        raise NotImplementedError

    def charts(self) -> Sequence[Charts]:
        return ()

    def position(self, batches: int) -> int:
        """Where the charts put the batch that follows so many. It may rise by one a batch at most."""
        return batches

    def is_accumulating(self) -> bool:
        """Whether this batch shares its position with the next."""
        return False

    def update_progress(self, progress: Progress) -> None:
        """Fill in the updates so far, and how much of the run and of the epoch is left."""
        progress.updates = progress.step

    def reported(self, report: Report) -> None:
        """The report has changed."""

    def checkpoint_name(self) -> str | None:
        """The name of a checkpoint saved now, such as `halt-step=7.ckpt`. None if a halt is to save none."""
        return None

    def save_checkpoint(self, path: str) -> None:
        """Called on every rank. The file must be complete when this returns."""
        raise NotImplementedError

    def can_save_alone(self, error: BaseException) -> bool:
        """Whether this rank can save the whole run after `error`, with no collective."""
        return False

    def save_checkpoint_alone(self, path: str) -> None:
        """Like `save_checkpoint`, but the other ranks take no part, and memory is short."""
        raise NotImplementedError

    def stop(self, in_validation: bool) -> None:
        """End the run without an error, for `on_leak="stop"`."""
        raise NotImplementedError

    def close(self) -> None:
        """Undo whatever was changed for the run."""
