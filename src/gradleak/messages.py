"""Messages to the user, through the `gradleak` logger."""

import logging
import sys

_log = logging.getLogger("gradleak")
if _log.level == logging.NOTSET:
    _log.setLevel(logging.INFO)


def say(text: str, level: int = logging.INFO) -> None:
    """Log `text`, or print it where the program has not set logging up."""
    if _log.hasHandlers():
        _log.log(level, "%s", text)
    elif _log.isEnabledFor(level):
        try:
            print(text, file=sys.stderr, flush=True)
        except (OSError, ValueError):
            # A closed or full stderr leaves nowhere to complain.
            return
