"""Sends a session's report to the `gradleak run` command, and its charts to the command's folder."""

from __future__ import annotations

import itertools
import os
import time
from typing import Any

from gradleak.integrations.launcher.group_halt import GroupHalt
from gradleak.integrations.launcher.parts import Origin, Part
from gradleak.integrations.launcher.settings import Settings
from gradleak.loop import Loop
from gradleak.report.publisher import Charts
from gradleak.report.report import Report
from gradleak.report.store import Store
from gradleak.report.tensorboard import TensorBoardCharts

_LOG_EVERY = 50
_FLUSH_SECONDS = 5


class Relay(Store):
    """Takes the place of a loop's store."""

    def __init__(self, settings: Settings, loop: Loop, is_automatic: bool, group: GroupHalt | None = None) -> None:
        # A monitor that the script made itself goes on writing where it would have.
        own = None if is_automatic else loop.store
        super().__init__(own.folder if own else settings.folder)
        self._own = own if own and own.folder != settings.folder else None
        self._settings, self._ranks, self._group = settings, loop.ranks, group
        self._started, self._is_training, self._is_quiet = time.time_ns(), loop.phase == "training", is_automatic
        self._writer: Any = None
        loop.store, loop.is_quiet = self, is_automatic
        loop.log_every = loop.log_every or _LOG_EVERY

    def write(self, report: Report, stem: str = "report") -> str:
        group, since = (self._group.name, self._group.process_started) if self._group else (None, 0)
        origin = Origin(os.getpid(), self._started, self._ranks.rank, group, since, self._is_training, self._is_quiet)
        # The command has ended if the folder is gone, and the target left this process running.
        if os.path.isdir(self._settings.scratch):
            Part(origin, report).save(self._settings.scratch)
        return self._own.write(report, stem) if self._own else os.path.join(self._settings.folder, "report.json")

    def open_charts(self) -> Charts:
        from torch.utils.tensorboard import SummaryWriter

        # With `purge_step`, TensorBoard hides what an earlier command logged to the same folder.
        folder = os.path.join(self._settings.folder, self._claim_run_name())
        self._writer = SummaryWriter(folder, purge_step=0, flush_secs=_FLUSH_SECONDS)
        return TensorBoardCharts(self._writer)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _claim_run_name(self) -> str:
        """Rank 0's first training is the folder itself. All other runs get folders such as `rank1-run2`."""
        rank = self._ranks.rank
        for number in itertools.count(1):
            words = [f"rank{rank}"] * (rank > 0) + ["evaluation"] * (not self._is_training)
            name = "-".join(words + [f"run{number}"] * (number > 1))
            try:
                os.mkdir(os.path.join(self._settings.scratch, f"charts-{name}"))
            except FileExistsError:
                continue
            break
        return name
