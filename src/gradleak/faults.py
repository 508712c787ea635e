"""Keeps a fault in the monitor from ending the user's run."""

from __future__ import annotations

import logging
import os
import warnings
from typing import Callable, TypeVar

from gradleak.messages import say

_T = TypeVar("_T")
_TRIES = 3


class Faults:
    """Runs parts of the monitor. A part warns on its first fault, and is switched off after three in a row."""

    def __init__(self) -> None:
        self._in_a_row: dict[str, int] = {}
        self._warned: set[str] = set()

    @property
    def has_any(self) -> bool:
        return bool(self._warned)

    def run(self, part: str, action: Callable[..., _T], *args: object) -> _T | None:
        failures = self._in_a_row.get(part, 0) if self._in_a_row else 0
        if failures >= _TRIES:
            return None
        try:
            result = action(*args)
        except Exception as error:
            self._in_a_row[part] = failures + 1
            self._note(part, error)
            return None
        if failures:
            del self._in_a_row[part]
        return result

    def attempt(self, part: str, action: Callable[..., _T], *args: object) -> _T | None:
        """Like `run`, for what is worth trying however often it has failed."""
        self._in_a_row.pop(part, None)
        return self.run(part, action, *args)

    def _note(self, part: str, error: BaseException) -> None:
        if os.environ.get("GRADLEAK_STRICT") == "1":
            raise error
        if part in self._warned:
            return
        self._warned.add(part)
        text = f"gradleak: {part} failed ({type(error).__name__}: {error}). The run is not affected."
        try:
            warnings.warn(text, RuntimeWarning, stacklevel=2)
        except RuntimeWarning:
            # Under `-W error` the warning itself would end the run.
            say(text, logging.WARNING)
