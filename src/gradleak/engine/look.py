"""One look at the heap: why it is taken, and what it finds growing."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Callable

from gradleak.detect.budget import Pressure
from gradleak.detect.progress import Progress
from gradleak.detect.rise import Interval, Rise
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES
from gradleak.explain.leak import Leak

# Growth of this size is reported without waiting for `patience`, and gets a whole diagnosis at the run's end.
LARGE_BYTES = 32 * 1024**2
# Candidates that account for less of a measure than this leave room for a second cause as large as they are.
MOST_OF_IT = 0.6
# Small tensors between large ones can make resident memory grow this many times faster than they do.
_MOST_FRAGMENTATION = 400


@dataclass
class Look:
    progress: Progress
    interval: Interval
    rising: Mapping[str, Growth]
    fast_growth: Mapping[str, Growth] = field(default_factory=dict)
    """Too short for a trend, perhaps. It is a reason to search, and never a finding by itself."""
    functions_seen: frozenset[str] = frozenset()
    has_function_cycles: bool = False
    has_seen_backward: bool = False
    """Whether one has passed through a graph that was kept, or has run in a traced step."""
    sees_gpu_tensors: bool = True
    """False under a pluggable allocator, whose tensors show only as memory outside torch's own."""
    pressure: Pressure | None = None
    """Set when the budget is spent, and the last look was taken after the growth began."""
    validation_batches: int = 0
    """In the middle of a validation run: its batches since the last look."""
    batches_left: float = math.inf
    """For the growth under `pressure`: of the run, or of that validation run."""
    is_before_validation: bool = False
    is_urgent: bool = False
    """Memory is rising fast, or is near the budget."""
    error: BaseException | None = None
    """The out-of-memory error that has ended the run."""
    is_exhaustive: bool = False
    """Search as hard as possible, even if no measure rises."""

    # What the stages ask of the schedule.
    next_step: float = math.inf
    is_following: bool = False
    watches_validation: bool = False

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def is_post_mortem(self) -> bool:
        return self.error is not None

    @property
    def may_trace(self) -> bool:
        return not (self.progress.ended or self.is_post_mortem)

    def again_at(self, step: float) -> None:
        self.next_step = min(self.next_step, step)

    def rising_bytes(self) -> dict[str, Growth]:
        """What an allocator keeps says something of its own only while the memory in use is all but flat."""
        known = {name: growth for name, growth in self.rising.items() if name in MEASURES}
        return {
            name: growth
            for name, growth in known.items()
            if MEASURES[name].live or growth.rate > _MOST_FRAGMENTATION * self._rate_in_use(MEASURES[name].on_gpu)
        }

    def _rate_in_use(self, on_gpu: bool) -> float:
        live = [name for name, about in MEASURES.items() if about.live and about.on_gpu == on_gpu]
        return sum(self.rising[name].rate for name in live if name in self.rising)

    def growth_to_search(self) -> dict[str, Growth]:
        large = {name: growth for name, growth in self.fast_growth.items() if growth.total >= LARGE_BYTES / 2}
        return {**large, **self.rising_bytes()}

    @property
    def growth_began(self) -> list[int]:
        """The step at which each measure began to grow."""
        return [growth.since for growth in {**self.growth_to_search(), **self.rising}.values()]

    def share_explained(self, candidates: Sequence[Candidate], measure: str, growth: Growth) -> float:
        """How much of a measure's growth the candidates account for. One of unknown size may account for all."""
        if measure == "gpu_outside" and self.sees_gpu_tensors:
            return 0.0
        local = [candidate for candidate in candidates if not candidate.in_workers]
        if any(candidate.is_size_unknown for candidate in local):
            return 1.0
        about = MEASURES[measure]
        rate = sum(candidate.rate_on(about.on_gpu) for candidate in local)
        if about.live:
            return rate / growth.rate
        # Fragmentation can make a small holder answer for much, but not for memory that is in use.
        in_use = min(self._rate_in_use(about.on_gpu), growth.rate)
        return rate / max(growth.rate / _MOST_FRAGMENTATION, in_use)


@dataclass
class Candidate:
    """Something that has been growing. It may refer to the user's objects, so it must not outlive its look."""

    key: str
    rise: Rise
    host_rate: float
    gpu_rate: float
    describe: Callable[[], Leak | None]
    """Reads code and walks graphs, so it is called only when needed. None clears the candidate."""
    tensor_rate: float = 0.0
    has_graph: bool = False
    is_size_unknown: bool = False
    """Its true cost may be far above its rates, as a graph's or a C extension's is."""
    is_ignored: bool = False
    """It explains growth, and is never reported."""
    in_workers: bool = False
    longest_released: int = -1
    """The longest that it grew before letting go, if it ever has."""
    steps_to_full: float = math.inf
    is_wasteful: bool = False
    """It is reported even if its bound lets it fit."""
    watch: Callable[[], None] | None = None
    """Has its lines traced from the next step on."""
    evidence: object = None
    """Changes when `describe` has something new to go by, such as a trace."""
    other_rates: Mapping[str, float] = field(default_factory=dict)
    """What a step uses up of resources other than memory."""

    def rate_on(self, gpu: bool) -> float:
        return self.gpu_rate if gpu else self.host_rate
