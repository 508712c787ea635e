"""Carries out the traces that looks ask for, one at a time, and remembers what was seen."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradleak.trace.lines import Line
from gradleak.trace.native import NativeSearch
from gradleak.trace.probe import Probe
from gradleak.trace.record import Trace
from gradleak.trace.recorder import Recorder
from gradleak.trace.tracer import Tracer

# Two steps show whether a loss reaches the graph of the step before.
_LEAST_STEPS = 2
_LEAST_WAIT = 8
_MOST_TRIES = 3
_MOST_HOLDERS = 6
_MOST_REMEMBERED = 200
_NEW_TENSORS = "new tensors"


class Tracing:
    def __init__(self, patience: int, native: NativeSearch) -> None:
        self.native = native
        self._longest = max(_LEAST_WAIT, math.ceil(patience / 2))
        self._traces: dict[str, Trace] = {}
        self._tries: Counter[str] = Counter()
        self._probes: dict[str, Sequence[Probe]] = {}
        self._steps_for_tensors = 0
        self._recorder: Recorder | None = None
        self._is_paused = False
        self.model_call: Line | None = None
        """As in a Trace, from the last one that saw such a call."""
        self.has_seen_backward = False
        """In a step of any trace, even one that is still waiting for a store."""

    @property
    def is_running(self) -> bool:
        return self._recorder is not None or self.native.is_recording

    def trace_of(self, key: str) -> Trace | None:
        """The trace that saw this holder grow, once it is over."""
        return self._traces.get(key)

    def trace_of_new_tensors(self) -> Trace | None:
        return self._traces.get(_NEW_TENSORS)

    def is_pending(self, key: str) -> bool:
        return key in self._probes

    def tries(self, key: str) -> int:
        return self._tries[key]

    def may_trace(self, key: str) -> bool:
        """Whether it is worth asking for this holder now or later."""
        if key in self._traces or self._tries[key] >= _MOST_TRIES or len(self._tries) >= _MOST_REMEMBERED:
            return False
        return Tracer.is_possible()

    def watch(self, key: str, probes: Sequence[Probe]) -> None:
        """Look for the lines that store into a holder, from the next step on."""
        if self._recorder is None and len(self._probes) < _MOST_HOLDERS:
            self._probes[key] = probes
            self._tries[key] += 1

    def watch_new_tensors(self, steps: float) -> None:
        """Note the line that makes each tensor, for those that no holder has."""
        if self._recorder is None and self._tries[_NEW_TENSORS] < _MOST_TRIES and Tracer.is_possible():
            self._steps_for_tensors = math.ceil(min(max(_LEAST_STEPS, steps), self._longest))
            self._tries[_NEW_TENSORS] += 1

    def start(self) -> None:
        """Begin to trace what has been asked for."""
        if self._recorder is None and (self._probes or self._steps_for_tensors):
            self.native.put_off()
            self._recorder = Recorder(self._probes, notes_tensors=bool(self._steps_for_tensors))
            self._probes = dict.fromkeys(self._probes, ())
            self._recorder.tracer.resume()
        elif not self.is_running:
            self.native.start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Around the monitor's own work, which would use up the trace's allowance."""
        if self._is_paused:
            yield
            return
        recording = self._recorder.tracer if self._recorder else self.native
        self._is_paused = True
        recording.pause()
        try:
            yield
        finally:
            self._is_paused = False
            recording.resume()

    def step_ended(self) -> bool:
        """Returns whether the trace has ended with this step."""
        if (recorder := self._recorder) is None:
            return self.native.is_recording and self.native.step_ended()
        if not recorder.tracer.is_stopped:
            recorder.step_ended()
            self.has_seen_backward |= recorder.trace.backwards > 0
            if recorder.trace.steps < min(self._steps_needed(recorder.trace), self._longest):
                return False
        self.stop()
        if recorder.tracer.error is not None:
            raise recorder.tracer.error
        return True

    def stop(self) -> None:
        self.native.close()
        if (recorder := self._recorder) is not None:
            recorder.close()
            self.model_call = recorder.trace.model_call or self.model_call
            self._traces.update(dict.fromkeys(recorder.trace.stores, recorder.trace))
            if self._steps_for_tensors:
                self._traces[_NEW_TENSORS] = recorder.trace
        self._recorder = None
        self._probes = {}
        self._steps_for_tensors = 0

    def _steps_needed(self, trace: Trace) -> float:
        needed: float = self._steps_for_tensors
        for key in self._probes:
            first = min((store.first_step for store in trace.stores.get(key, {}).values()), default=math.inf)
            needed = max(needed, first + _LEAST_STEPS)
        return needed
