"""What the proofs of loops through C++ may consult, and the lines that it shows."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass
from types import CodeType

from gradleak.detect.timeline import Timeline
from gradleak.heap.census import Census
from gradleak.locate import by_name
from gradleak.locate.lines import Origin
from gradleak.locate.trace import Trace


@dataclass(frozen=True)
class Evidence:
    census: Census
    timeline: Timeline
    functions_seen: Set[str]
    is_unexplained: bool
    """Whether no other suspect accounts for the growth. Circumstantial proofs need this."""
    trace: Trace | None

    def line_with(self, *words: str, near: CodeType | None = None) -> Origin | None:
        """The traced line that has one of `words`. Of several, the one that names or defines the function `near`."""
        trace = self.trace
        ran = (
            [one for word in words for one in by_name.mentions(trace.lines_run, word) if trace.has_run(one)]
            if trace
            else []
        )
        found = ran or [one for word in words for one in by_name.mentions(self.census.code.values(), word)]
        naming = [one for one in found if near and near.co_name in one.words]
        beside = [one for one in found if near and one.line.file == near.co_filename]
        best = next(filter(None, (naming, beside, [one for one in found if one.line.is_users], found)), None)
        if best is None:
            return None
        return trace.origin_of(best[0], len(best) == 1) if trace and ran else Origin(best[0].line, is_certain=False)
