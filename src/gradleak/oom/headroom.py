"""Before any error: the largest batch that would fit, and what is yet to come that will not."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Callable

from gradleak.oom.settings import Length, Settings, lengths_in, part_of
from gradleak.oom.step.batches import Batch, batch_size
from gradleak.oom.step.demand import HOST_NOISE, Demand
from gradleak.oom.step.meter import StepMeter
from gradleak.oom.step.storages import Tally, gradients_of
from gradleak.report.cause import Cause
from gradleak.sensors.host import heap_takes_tensors
from gradleak.sensors.memory import Memory
from gradleak.sensors.usage import Usage

# Allocators round and fragment, which has taken up to a sixth of a step's room.
_USABLE_SHARE = 0.8
_USABLE_SHARE_IF_MAPPED = 0.87
# If the answer changes by more than this with what is not known, there is none.
_MOST_DOUBT = 1.5
_EARLY_STEPS = 4
# Saving a checkpoint copies the weights and the optimizer's state, and an update has temporaries of their size.
_COPIES_OF_WEIGHTS = 4
# Resident memory has the heap's holes in it.
_PEAK_TOLERANCE = {True: 2.0, False: 1.25}


class Headroom:
    """It checks the first steps and then each doubling, so a long run pays next to nothing."""

    def __init__(
        self,
        meter: StepMeter,
        memory: Memory,
        read_usage: Callable[[], dict[str, Usage]],
        read_settings: Callable[[], Settings],
    ) -> None:
        self.risks: list[Cause] = []
        """At most one of each kind."""
        self._meter = meter
        self._memory = memory
        self._read_usage = read_usage
        self._read_settings = read_settings
        self._settings: Settings | None = None
        self._due = 1
        self._room = math.inf
        """The least that a step has had, in bytes."""
        self._level = 0
        """The most that has been in use between steps."""
        self._not_training: dict[str, int] = {}
        """The peak counters as start-up or validation left them."""
        self._training_peak = 0
        self._is_validating = False

    def is_due(self, step: int) -> bool:
        return step >= self._due or step == self._meter.state_grew_by

    def see(self, step: int) -> bool:
        """Call it when a step has ended. Returns whether there is a new risk."""
        self._due = step + 1 if step < _EARLY_STEPS else 2 * step
        if (demand := self._meter.demand) is None:
            return False
        # The first step's reading is worth its time only if something larger is yet to come.
        is_early = step == 1 and not (self._get_settings().gathered_examples or self._longest(demand))
        if not is_early and (self._room == math.inf or step == self._meter.state_grew_by):
            self.read_room()
        if self._room == math.inf:
            return False
        known = {risk.kind for risk in self.risks}
        new = [risk for risk in (*self._too_long(demand), *self._too_many_logits(demand)) if risk.kind not in known]
        self.risks += new
        return bool(new)

    def read_room(self) -> None:
        """Call it between steps. It takes milliseconds, so it is done early in the run and at its end."""
        if (demand := self._meter.demand) is None:
            return
        usage = self._read_usage()
        self._not_training = self._not_training or {device: reading.peak for device, reading in usage.items()}
        if (free := self._memory.free_on(demand.device)) is None:
            return
        now = usage.get(demand.device, Usage(0, 0))
        self._level = max(self._level, now.level)
        gradients = Tally(demand.device).add(gradients_of(self._meter.parameters()).values())
        # What malloc has kept of this step's tensors would go to those of a larger one.
        reused = min(now.unused, 2 * demand.bytes_at())
        self._room = min(self._room, free + gradients + demand.lasting + reused)

    def validation_started(self) -> None:
        self._note_peak()
        self._is_validating = True

    def validation_ended(self) -> None:
        self._is_validating = False
        if self._not_training:
            self._not_training = {device: reading.peak for device, reading in self._read_usage().items()}

    def largest_batch(self) -> int | None:
        demand = self._meter.demand
        if demand is None or self._room == math.inf or (demand.needs_peak and demand.unexplained is None):
            return None
        ratio = self._length_ratio(demand)
        if ratio is None or self._get_settings().batch_size not in (None, demand.size):
            return None
        self._note_peak()
        sizes = [batch_size(batch) or 0 for batch in self._meter.batches.seen]
        if self._has_unseen_peak(demand, ratio * max([demand.size, *sizes]) / demand.size):
            return None
        size = demand.size_for(self._room, ratio)
        if demand.size_for(self._room, ratio, is_hopeful=True) > _MOST_DOUBT * max(size, 1):
            return None
        if demand.device != "cpu":
            size *= _USABLE_SHARE
        elif heap_takes_tensors():
            size = _USABLE_SHARE * self._size_beside_holes(demand, size, ratio)
        else:
            size *= _USABLE_SHARE_IF_MAPPED
        # The batch that has run needs no margin. But a longer one may not fit even alone.
        return max(math.floor(size), demand.size if ratio == 1 else 0) or None

    def _size_beside_holes(self, demand: Demand, size: float, ratio: float) -> float:
        """The holes do not grow steadily with the batch, so it tries ever smaller ones."""
        while size > demand.size and size > demand.size_for(self._room - demand.holes_at(size, ratio), ratio):
            size *= 0.98
        return size

    def _get_settings(self) -> Settings:
        if self._settings is None:
            self._settings = self._read_settings()
        return self._settings

    def _note_peak(self) -> None:
        demand = self._meter.demand
        if demand is None or self._is_validating or not self._not_training:
            return
        now = self._read_usage().get(demand.device)
        if now is not None and now.peak != self._not_training.get(demand.device):
            self._level = max(self._level, now.level)
            self._training_peak = max(self._training_peak, now.peak)

    def _has_unseen_peak(self, demand: Demand, ratio: float) -> bool:
        """Only a sample of the batches is looked at. The peak counter shows if another step took far more."""
        is_host = demand.device == "cpu"
        expected = _PEAK_TOLERANCE[is_host] * demand.bytes_at(ratio) + _COPIES_OF_WEIGHTS * demand.gradients
        return self._training_peak - self._level > expected + is_host * HOST_NOISE

    def _length_ratio(self, demand: Demand) -> float | None:
        """Of the longest batch that can come to the measured one. None if examples differ, and it is not known."""
        length = _length_of(demand.batch)
        longest = self._longest(demand)
        if length and longest and self._is_reached(longest):
            return longest.value / length
        return None if self._do_examples_differ(demand) else 1.0

    def _is_reached(self, longest: Length) -> bool:
        return bool(self._get_settings().longest_example) or longest.value in map(_length_of, self._meter.batches.seen)

    def _do_examples_differ(self, demand: Demand) -> bool:
        seen = self._meter.batches.seen or [demand.batch]
        return len({tuple(shape[1:] for shape in batch.values()) for batch in seen}) > 1

    def _longest(self, demand: Demand) -> Length | None:
        """The tightest bound that the batches so far have kept to."""
        settings = self._get_settings()
        bounds = [*filter(None, [settings.longest_example]), *settings.lengths]
        for model in self._meter.models():
            bounds += lengths_in({"model.config": part_of(model, "config")})
        so_far = max(_length_of(batch) for batch in (demand.batch, *self._meter.batches.seen))
        return min((bound for bound in bounds if bound.value >= so_far), key=lambda bound: bound.value, default=None)

    def _too_long(self, demand: Demand) -> Iterator[Cause]:
        length = _length_of(demand.batch)
        longest = self._longest(demand)
        if not length or longest is None or longest.value in map(_length_of, self._meter.batches.seen):
            return
        is_certain = self._is_reached(longest)
        # Batches of one length have been cut or packed to it already.
        if longest.is_limit and not is_certain and not self._do_examples_differ(demand):
            return
        needed = demand.bytes_at(longest.value / length)
        if needed <= self._room:
            return
        room = _USABLE_SHARE * self._room
        fitting = length
        too_long = longest.value
        while too_long - fitting > 1:
            middle = (fitting + too_long) // 2
            if demand.bytes_at(middle / length) <= room:
                fitting = middle
            else:
                too_long = middle
        facts = {
            "length": longest.value,
            "source": longest.source,
            "fitting_length": fitting,
            "batch_size": demand.size,
            "fitting_batch_size": max(0, math.floor(demand.size_for(room, longest.value / length))),
        }
        yield self._risk("max_length", demand.device, is_certain, needed, self._room, facts)

    def _too_many_logits(self, demand: Demand) -> Iterator[Cause]:
        settings = self._get_settings()
        output = self._meter.output
        if not settings.gathered_examples or output is None or output.shape[:1] != (demand.size,):
            return
        each = output.bytes / demand.size
        if len(output.shape) > 2 and output.shape[1] == (length := _length_of(demand.batch)):
            # They are all padded to the longest.
            each *= (settings.gathered_length or max([length, *map(_length_of, self._meter.batches.seen)])) / length
        logits = settings.gathered_examples * each
        device = "cpu" if settings.gathers_on_host else demand.device
        room = self._room if device == demand.device else self._memory.free_on(device)
        needed = 2 * logits if settings.joins_batches else logits
        if room is not None and needed > room:
            facts = {"examples": settings.gathered_examples, "logits": round(logits)}
            facts["fits_on_host"] = device != "cpu" and needed <= (self._memory.free_on("cpu") or 0)
            yield self._risk("gathered_logits", device, True, needed, room, facts)

    def _risk(self, kind: str, device: str, is_certain: bool, needed: float, room: float, facts: Any) -> Cause:
        settings = self._get_settings()
        common = {"trainer": settings.trainer, "accumulation": settings.accumulation}
        return Cause(kind, device, is_certain, {**common, "needed": round(needed), "room": round(room), **facts})


def _length_of(batch: Batch) -> int:
    """The second axis of its largest tensor, if that is a batch of sequences. Or else 0."""
    shape = max(batch.values(), key=math.prod, default=())
    return shape[1] if len(shape) in (2, 3) else 0
