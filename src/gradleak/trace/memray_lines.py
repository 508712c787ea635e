"""Records native allocations with memray, an optional extra."""

from __future__ import annotations

import importlib.util
import sys
import tempfile
from pathlib import Path

from gradleak.trace.allocations import allocating_line
from gradleak.trace.lines import Line, Origin

_MOST_FRAMES = 48
_MOST_RECORDS = 200


def is_installed() -> bool:
    return importlib.util.find_spec("memray") is not None


def is_possible() -> bool:
    """memray takes the profiler's hook. If another memray is running, it has that hook already."""
    return is_installed() and sys.getprofile() is None


class MemrayRecording:
    """Sees every thread and any allocator, but not a malloc that ctypes calls directly."""

    def __init__(self) -> None:
        import memray

        self._folder = tempfile.TemporaryDirectory(prefix="gradleak")
        self._file = Path(self._folder.name, "allocations.bin")
        self._tracker: memray.Tracker | None = memray.Tracker(
            self._file, file_format=memray.FileFormat.AGGREGATED_ALLOCATIONS
        )
        self._tracker.__enter__()

    def line(self, rate: float, steps: int) -> Origin | None:
        """Ends the recording."""
        import memray

        self._stop()
        with memray.FileReader(self._file) as reader:
            # A leak recurs. A single block, such as a new arena for Python's objects, may fit the rate by chance.
            records = [record for record in reader.get_leaked_allocation_records() if record.n_allocations > 1]
            records.sort(key=lambda record: -record.size)
            survivors = []
            for record in records[:_MOST_RECORDS]:
                stack = [Line(file, number) for _, file, number in record.stack_trace(_MOST_FRAMES)]
                survivors.append((stack, record.size / steps))
        return allocating_line(survivors, rate)

    def close(self) -> None:
        self._stop()
        self._folder.cleanup()

    def _stop(self) -> None:
        tracker, self._tracker = self._tracker, None
        if tracker is not None:
            tracker.__exit__(None, None, None)
