"""An import path that configs and pickles may hold."""

from gradleak.integrations.watcher import Watcher

__all__ = ["Watcher"]
