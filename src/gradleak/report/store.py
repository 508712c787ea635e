"""The folder, local or remote, that holds `report.json` and the halt checkpoint."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import uuid

from fsspec.core import url_to_fs

from gradleak.report.report import Report


class Store:
    def __init__(self, folder: str) -> None:
        self.folder = folder if "://" in folder else os.path.abspath(os.path.expanduser(folder))
        self._written: set[str] = set()

    def path(self, name: str) -> str:
        return f"{self.folder.rstrip('/')}/{name}" if "://" in self.folder else os.path.join(self.folder, name)

    @staticmethod
    def exists(path: str) -> bool:
        filesystem, inner = url_to_fs(path)
        return bool(filesystem.exists(inner))

    def unused_path(self, stem: str, suffix: str) -> str:
        filesystem, _ = url_to_fs(self.folder)
        names = (f"{stem}-v{version}{suffix}" if version else stem + suffix for version in itertools.count())
        return next(path for path in map(self.path, names) if not filesystem.exists(path))

    def write(self, report: Report, stem: str = "report") -> str:
        """Replace the report in one move, so that no reader sees half of it. Returns its path."""
        path = self.path(f"{stem}.json")
        filesystem, target = url_to_fs(path)
        filesystem.makedirs(self.folder, exist_ok=True)
        draft = f"{target}.{uuid.uuid4().hex}.tmp"
        try:
            with filesystem.open(draft, "wb") as file:
                file.write(json.dumps(report.to_dict(), allow_nan=False).encode())
            if stem not in self._written and filesystem.exists(target) and _is_worth_keeping(path):
                filesystem.mv(target, url_to_fs(self.unused_path(stem, ".json"))[1])
            (os.replace if "://" not in path else filesystem.mv)(draft, target)
        except Exception:
            with contextlib.suppress(Exception):
                filesystem.rm_file(draft)
            raise
        self._written.add(stem)
        return path


def _is_worth_keeping(path: str) -> bool:
    """An earlier run's findings survive the next run. So do the report of a killed run, and a file that is not ours."""
    try:
        earlier = Report.load(path)
    except ValueError:
        return True
    return bool(earlier.findings or earlier.out_of_memory or (earlier.steps and not earlier.finished))
