"""What the command does while its target runs, and when it has ended."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradleak.cli.run.collector import Collector
from gradleak.cli.run.descendants import Descendants
from gradleak.cli.run.ending import cause_of_kill, with_ending, with_host_peak
from gradleak.cli.run.evidence import SECONDS_TO_WIND_DOWN, Evidence
from gradleak.cli.run.host import Host, largest_child_peak
from gradleak.cli.run.inbox import Inbox
from gradleak.cli.run.live_folder import LiveFolder
from gradleak.cli.run.process import TargetProcess
from gradleak.cli.run.requests import Requests
from gradleak.faults import Faults
from gradleak.integrations.launcher.parts import Part
from gradleak.report.report import Report

_LEAST_SECONDS_TO_WAIT = 0.025
_MOST_SECONDS_TO_WAIT = 0.25
_SECONDS_PER_UPDATE = 0.5


class Watch:
    def __init__(
        self, target: TargetProcess, command: Sequence[str], inbox: Inbox, collector: Collector, live: LiveFolder
    ) -> None:
        self._target = target
        self._inbox = inbox
        self._collector = collector
        self._live = live
        self._faults = Faults()
        self._descendants = Descendants(target.pid, command, inbox.ask)
        self._evidence = self._faults.run("reading the host's memory", Evidence, Host(), self._descendants)
        self._requests = Requests(live, self._descendants)
        self._identity = {"started": collector.run.started}
        self._earlier_peak = largest_child_peak()
        self._update_due = 0.0

    def until_the_end(self) -> int:
        """Returns the target's status, which is negative for a signal."""
        self._live.write_state(self._identity)
        while (status := self._target.poll()) is None:
            self._receive(self._seconds_to_wait())
            if self._evidence is not None:
                self._faults.run("reading the host's memory", self._keep_evidence, self._evidence)
            if time.monotonic() >= self._update_due:
                self._update()
        self._receive(0)
        return status

    def last_report(self, status: int) -> Report:
        sessions = self._collector.last_report(status)
        report = with_ending(sessions, status, self._target.was_ended_by_command)
        peak = largest_child_peak()
        if peak > self._earlier_peak:
            report = with_host_peak(report, peak)
        if report.halted or self._evidence is None:
            return report
        facts = self._evidence.at_the_end(is_target_killed=status < 0)
        # If the samples saw it too, it is an old peak and not the rise that ended the run.
        if peak > max(self._earlier_peak, self._evidence.most_used):
            facts["unseen_peak"] = peak
        cause = self._faults.attempt("explaining the end", cause_of_kill, sessions, status, facts, self._failure())
        return replace(report, cause=cause or report.cause)

    def _failure(self) -> dict[str, Any] | None:
        failure = self._descendants.worker_failure
        return failure if failure and time.monotonic() < failure["time"] + SECONDS_TO_WIND_DOWN else None

    def _seconds_to_wait(self) -> float:
        # A Python process closes its socket a moment before it ends.
        if self._target.has_signals_to_pass_on or self._inbox.has_just_lost_a_process:
            return _LEAST_SECONDS_TO_WAIT
        until_sample = self._evidence.due - time.monotonic() if self._evidence else _MOST_SECONDS_TO_WAIT
        return max(_LEAST_SECONDS_TO_WAIT, until_sample)

    def _receive(self, seconds: float) -> None:
        for message in self._inbox.receive(seconds):
            if isinstance(message, Part):
                self._collector.add(message)
                continue
            self._faults.run("following the target's processes", self._descendants.note, message)
            self._collector.note_processes(self._descendants.versions, self._descendants.has_had_session)
            if "versions" in message:
                self._update_due = 0.0  # A kill that takes this command too leaves only what is on the disk.
            if self._evidence is not None and ("threads" in message or "table" in message):
                self._evidence.has_news = True

    def _keep_evidence(self, evidence: Evidence) -> None:
        if time.monotonic() >= evidence.due:
            evidence.sample()
        if evidence.has_news:
            evidence.has_news = False
            self._live.write_state({**self._identity, "evidence": evidence.current()})

    def _update(self) -> None:
        if requests := self._live.requests():
            # A process that started before the request may not have been heard yet.
            self._receive(0)
        self._faults.run("answering `gradleak holders`", self._requests.update, requests)
        self._faults.run("merging the reports", self._collector.update)
        self._faults.run("ending the other ranks", self._target.end_descendants, self._collector.ranks_left_waiting())
        self._update_due = time.monotonic() + _SECONDS_PER_UPDATE
