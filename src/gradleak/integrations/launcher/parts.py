"""One session's report, as a file that the `gradleak run` command reads and merges with the others."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

from gradleak.report.report import Report

SUFFIX = ".part.json"


@dataclass(frozen=True)
class Origin:
    pid: int
    started: int
    """In nanoseconds since the epoch."""
    rank: int
    group: str | None
    """Names the ranks that train together, where their sessions make no collectives."""
    process_started: int
    """Of a rank in such a group, and else 0."""
    is_training: bool
    is_quiet: bool
    """False for a monitor that the script made itself, which prints its own findings."""


@dataclass(frozen=True)
class Part:
    origin: Origin
    report: Report

    @classmethod
    def load(cls, path: str) -> Part:
        with open(path, "rb") as file:
            origin = Origin(**json.load(file)["origin"])
        return cls(origin, Report.load(path))

    def save(self, scratch: str) -> None:
        path = os.path.join(scratch, f"{self.origin.started}-{self.origin.pid}{SUFFIX}")
        write_json(path, {**self.report.to_dict(), "origin": asdict(self.origin)})


def write_json(path: str, content: object) -> None:
    """In one move, as another process may be reading."""
    draft = f"{path}.{os.getpid()}.tmp"
    with open(draft, "w", encoding="utf-8") as file:
        file.write(json.dumps(content))
    os.replace(draft, path)
