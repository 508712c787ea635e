"""What `gradleak run` tells the target's processes, through their environment."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass

from gradleak.options import Options

SHOWN = "shown"
"""A file of this name in the scratch folder says that a traceback has already shown the diagnosis."""
_VARIABLE = "GRADLEAK_RUN"
_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


@dataclass(frozen=True)
class Settings:
    options: Options
    folder: str
    """The absolute path of `--dir`."""
    scratch: str
    """Where each session leaves its report for the command to merge."""
    command_pid: int

    @classmethod
    def current(cls) -> Settings | None:
        """None in a process that no `gradleak run` is watching."""
        if not (text := os.environ.get(_VARIABLE)):
            return None
        given = json.loads(text)
        options = Options(**{**given["options"], "ignore": tuple(given["options"]["ignore"])})
        # A server that the target started, such as tmux, hands the variable on after the command has ended.
        return cls(**{**given, "options": options}) if os.path.isdir(given["scratch"]) else None

    def environment(self) -> dict[str, str]:
        """The target's. Launchers such as torchrun start fresh interpreters, which nothing else reaches."""
        path = os.pathsep.join(filter(None, (_BOOT, os.environ.get("PYTHONPATH"))))
        return {**os.environ, "PYTHONPATH": path, _VARIABLE: json.dumps(asdict(self))}
