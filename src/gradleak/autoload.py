"""Lightning's entry point: `GRADLEAK=warn|stop|raise` adds a LeakMonitor to every Trainer."""

from __future__ import annotations

import os
from typing import Any

_OFF = ("", "0", "off", "false", "no")


def callbacks() -> list[Any]:
    """Every Trainer calls this, so it imports nothing unless the variable is set."""
    given = os.environ.get("GRADLEAK", "")
    mode: Any = given.strip().lower()
    if mode in _OFF:
        return []
    from gradleak.integrations.lightning.callback import MODES, LeakMonitor
    from gradleak.options import refuse

    if mode not in MODES:
        refuse("GRADLEAK", given, f"one of {', '.join(MODES)} or off")
    monitor = LeakMonitor(on_leak=mode)
    monitor._is_automatic = True
    return [monitor]
