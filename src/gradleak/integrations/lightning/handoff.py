"""Carries the report from spawned ranks to their parent, whose copy of the callback no hook ever updates."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import uuid
import weakref

from gradleak.report.report import Report


class Handoff:
    """A file name that the parent picks, and that reaches the ranks with the callback."""

    def __init__(self) -> None:
        self._name = f"gradleak-{uuid.uuid4().hex}.json"
        self._parent = os.getpid()
        weakref.finalize(self, _discard, self._name, self._parent)

    def give(self, report: Report) -> None:
        _discard(self._name, os.getpid())
        with open(os.open(_path(self._name), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(report.to_dict(), file)

    def take(self) -> Report | None:
        """The report that the ranks have left since the last call, if any."""
        try:
            report = Report.load(_path(self._name)) if os.path.exists(_path(self._name)) else None
        except (OSError, ValueError):
            return None
        _discard(self._name, os.getpid())
        return report


def _path(name: str) -> str:
    return os.path.join(tempfile.gettempdir(), name)


def _discard(name: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            os.remove(_path(name))
