"""Lets the ranks of a plain loop halt on the same step, through a file and with no collective.

A rank that confirms a leak after step N names step N + 1. No other rank can finish that step's backward before this
one has joined it, so all read the file in time. The command ends any rank that was not in step, and is left waiting.
"""

from __future__ import annotations

import json
import os
import time

import torch.distributed

from gradleak.integrations.launcher.parts import write_json
from gradleak.integrations.own_rank import has_process_group
from gradleak.report.report import Report


class GroupHalt:
    def __init__(self, scratch: str, process_started: int) -> None:
        self.name = os.environ.get("MASTER_PORT", "default").replace(os.sep, "-")
        self._path = os.path.join(scratch, f"halt-{self.name}.json")
        self.process_started = process_started

    @classmethod
    def of_this_process(cls, scratch: str, process_started: int) -> GroupHalt | None:
        is_in_group = has_process_group() and torch.distributed.get_world_size() > 1
        return cls(scratch, process_started) if is_in_group else None

    def post(self, report: Report, step: int) -> None:
        if self._step() is None:
            write_json(self._path, {**report.to_dict(), "halt_at": step, "posted": time.time_ns()})

    def due(self, step: float) -> Report | None:
        """The report of the rank that leaks, once its halt has come."""
        if (halt_at := self._step()) is None or step < halt_at:
            return None
        return Report.load(self._path)

    def _step(self) -> int | None:
        if not os.access(self._path, os.F_OK):
            return None
        with open(self._path, "rb") as file:
            posted = json.load(file)
        # A sweep may start a new group on the same port.
        return int(posted["halt_at"]) if posted["posted"] > self.process_started else None
