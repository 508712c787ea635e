"""Address space that is set aside, so that there is some to find a leak and explain an out-of-memory error with."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from gradleak.faults import suppress

_MIB = 1024**2
RESERVED_BYTES = 8 * _MIB


class Reserve:
    """Its pages are never touched, so it takes no memory. It counts only against limits such as `ulimit -v`."""

    def __init__(self) -> None:
        self._pages = _mapped(RESERVED_BYTES) if sys.platform == "linux" else None

    def release(self) -> None:
        pages, self._pages = self._pages, None
        if pages is not None:
            pages.close()

    @contextmanager
    def lent_if_needed(self) -> Iterator[None]:
        """Afterwards it takes back as much as there is room for."""
        size = 0
        # With plenty of room, malloc could use the loan for a new arena of 64 MiB, which the run would then lack.
        if self._pages is not None and not _has_room():
            size = len(self._pages)
            self.release()
        try:
            yield
        finally:
            while size > 0 and self._pages is None:
                self._pages = _mapped(size)
                size -= _MIB


def _has_room() -> bool:
    pages = _mapped(RESERVED_BYTES)
    if pages is not None:
        pages.close()
    return pages is not None


def _mapped(size: int) -> mmap.mmap | None:
    with suppress(OSError):
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    return None
