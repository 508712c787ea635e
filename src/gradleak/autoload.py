"""Lightning's entry point: `gradleak run`, or `GRADLEAK=warn|stop|raise`, adds a LeakMonitor to every Trainer."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradleak.options import Options

_OFF = ("", "0", "off", "false", "no")


def callbacks() -> list[Any]:
    """Every Trainer calls this, so it imports nothing unless a variable is set."""
    options = _options_of_gradleak_run() or _options_of_variable()
    if options is None:
        return []
    from gradleak.integrations.lightning.callback import LeakMonitor

    monitor = LeakMonitor(**vars(options))
    monitor._is_automatic = True
    return [monitor]


def _options_of_gradleak_run() -> Options | None:
    if "GRADLEAK_RUN" not in os.environ:
        return None
    from gradleak.integrations.launcher.settings import Settings

    settings = Settings.current()
    return settings.options if settings else None


def _options_of_variable() -> Options | None:
    given = os.environ.get("GRADLEAK", "")
    if (mode := given.strip().lower()) in _OFF:
        return None
    from gradleak.integrations.lightning.callback import MODES
    from gradleak.options import Options, refuse

    if mode not in MODES:
        refuse("GRADLEAK", given, f"one of {', '.join(MODES)} or off")
    return Options(on_leak=mode)
