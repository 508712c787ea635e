"""An import path that configs and pickles may hold."""

from gradleak.integrations.lightning.callback import LeakMonitor

__all__ = ["LeakMonitor"]
