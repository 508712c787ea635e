"""Carries out a look: a snapshot, the candidates that grow, and the leaks among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import CodeType

from gradleak.autograd.timeline import Timeline
from gradleak.detect.budget import Budget, Pressure
from gradleak.detect.trend import Growth
from gradleak.detect.trends import MEASURES, Trends
from gradleak.engine.checks import Checks, is_ignored, limit_of
from gradleak.engine.holder_candidates import HolderCandidates
from gradleak.engine.ledger import Ledger
from gradleak.engine.look import LARGE_BYTES, Candidate, Look
from gradleak.engine.unexplained import EXPLAINING_SHARE, Unexplained
from gradleak.engine.unreachable import Unreachable
from gradleak.engine.workers.watch import WorkerWatch
from gradleak.explain.leak import Leak
from gradleak.explain.python_cycles import pinned_by, python_cycle_leak
from gradleak.heap.collector import tensor_count, young_garbage
from gradleak.heap.frames import failed_functions, running_functions
from gradleak.heap.libraries import LibraryRoots, registries
from gradleak.heap.roots import Roots
from gradleak.heap.snapshot import Snapshot
from gradleak.heap.user_code import UserCode
from gradleak.loop import Loop
from gradleak.options import Options
from gradleak.report import units
from gradleak.sensors.machine import Sensors
from gradleak.sensors.memory import Memory
from gradleak.trace.tracing import Tracing

# Libraries leave small cycles behind all the time.
_LEAST_GARBAGE = 1024**2


class Looker:
    def __init__(
        self,
        options: Options,
        loop: Loop,
        timeline: Timeline,
        trends: Trends,
        budget: Budget,
        memory: Memory,
        sensors: Sensors,
        tracing: Tracing,
        ledger: Ledger,
    ) -> None:
        self.is_budget_settled = True
        """False if the budget is spent, but the holder may be released in time."""
        self._options = options
        self._loop = loop
        self._trends = trends
        self._tracing = tracing
        self._ledger = ledger
        modules = loop.roots().modules
        self._user_code = UserCode(modules)
        self._library = LibraryRoots(self._user_code)
        self._holders = HolderCandidates(options, timeline, trends, tracing, self._library)
        self._workers = WorkerWatch(options.patience, sensors.workers, modules)
        self._unreachable = Unreachable(
            options.patience, timeline, trends, tracing, self._library, self._holders.backward
        )
        self._unexplained = Unexplained(
            options.patience, trends, memory, self._holders.holders, self._unreachable, tracing.native
        )
        self._checks = Checks(options, budget, memory, trends, tracing)
        self._wasted: dict[str, tuple[Leak, int]] = {}
        """Large holders of graphs that have stopped growing, each with the graphs that it still had then."""
        self._has_seen_growth = False
        self._loop_code: list[CodeType] = []
        self._fewest_tensors = tensor_count()

    @property
    def has_candidates(self) -> bool:
        return self._checks.has_candidates

    @property
    def has_described_leaks(self) -> bool:
        """Whether a trace that has just ended may add to what is reported."""
        return bool(self._ledger.leaks() or self._checks.described())

    @property
    def has_leak_in_a_local(self) -> bool:
        return any(leak.holder.ends_with_loop and not leak.has_unused_graphs for leak in self._checks.described())

    def warm_up_ended(self) -> None:
        """Gradients and an optimizer's state are no garbage."""
        self._fewest_tensors = tensor_count()

    def snapshot_with_every_graph(self) -> Snapshot:
        return Snapshot(self._roots(), self._user_code, every_graph=True)

    def snapshot_without(self, known: Iterable[object]) -> Snapshot:
        return Snapshot(self._roots(), self._user_code, is_light=True, known=known)

    def snapshot_after(self, error: BaseException) -> Snapshot:
        """With the variables of libraries that were seen to grow, as one of them may have most of the memory."""
        roots = replace(self._roots(), library=self._library.roots(error))
        return Snapshot(roots, self._user_code)

    def look(self, look: Look) -> None:
        look.has_seen_backward = self._holders.backward.has_fired or self._tracing.has_seen_backward
        self._report_garbage(look)
        snapshot = self._snapshot_for(look)
        self._library.keep_unnamed(snapshot.places)
        candidates = self._holders.observe(snapshot, look, self._unreachable.growth_began)
        candidates += self._workers.observe(snapshot, look)
        candidates += self._unreachable.observe(snapshot, look, list(map(self._checks.with_known_size, candidates)))
        self._workers.leave_out_copies(has_searched=self._unreachable.has_searched_at(look.step))
        self._checks.check(candidates, look)

        leaks: dict[str, Leak] = {}
        for leak in self._unexplained.observe(snapshot, look, candidates):
            if not is_ignored(leak, self._options):
                leaks.setdefault(_key_of(leak), leak)
        if look.pressure:
            leaks.update(self._spend_budget(look.pressure, candidates, snapshot, look))
        if look.is_post_mortem:
            # What only the interpreter held was there when memory ran out. The error itself has freed it.
            leaks.update((leak.culprit, leak) for leak, _, _ in self._checks.ended if leak.holder.is_unnamed)
        self._note_ended(look)
        wasted = {f"{culprit} wasted": self._as_it_waits(leak) for culprit, (leak, _) in self._wasted.items()}
        self._ledger.update("looks", {**wasted, **self._checks.leaks(), **leaks})

    def look_without_snapshot(self, look: Look) -> None:
        """The budget holds even when the diagnosis has failed, unless the growth might be an ignored culprit's."""
        if look.pressure and not self._options.ignore:
            self._ledger.update("budget", self._without_holder(look.pressure, None, look))

    def unexplained_rise(self, growths: Mapping[str, Growth], step: int) -> list[str]:
        """A clause for a run that ends while memory climbs for no reason that was found."""
        for measure, growth in growths.items():
            if growth.total < 2 * LARGE_BYTES or self._trends.workload_grew(growth.since, step):
                continue
            held = self._holders.holders.gained_since(growth.since)
            is_held = held.graphs > 0 or 4 * held.on(MEASURES[measure].on_gpu) >= growth.total
            is_kept = 2 * self._trends.kept(growth.since, step) >= growth.total
            is_held |= self._holders.holders.have_released(growth)
            if is_kept and not (is_held or self._trends.is_first_touch(measure, growth)):
                return [f"{MEASURES[measure].title} rose by {units.size(growth.total)} with no holder in sight"]
        return []

    def close(self) -> None:
        self._holders.backward.remove()

    def _roots(self) -> Roots:
        return replace(self._loop.roots(), running=running_functions())

    def _snapshot_for(self, look: Look) -> Snapshot:
        self._has_seen_growth |= bool(look.rising or self.has_candidates or look.is_urgent or look.is_post_mortem)
        # A variable of the loop has not been released just because an error has ended its function.
        running = (*running_functions(), *failed_functions(look.error, self._loop_code))
        self._loop_code = [function.code for function in running if not function.is_other_thread]
        roots = self._loop.roots()
        roots = replace(
            roots,
            running=running,
            internals={**roots.internals, **registries()},
            library=self._library.roots(look.error),
            unnamed=self._library.unnamed(),
            gathered=self._loop.gathered(),
        )
        return Snapshot(roots, self._user_code, is_light=not self._has_seen_growth)

    def _report_garbage(self, look: Look) -> None:
        """Cycles that the frequent collections free make a sawtooth, which no trend shows."""
        count = tensor_count()
        self._fewest_tensors = min(self._fewest_tensors, count)
        if count - self._fewest_tensors < 3 or look.has_function_cycles or look.progress.ended:
            return
        garbage = young_garbage()
        device, size = pinned_by(garbage)
        leak = python_cycle_leak(garbage) if size >= _LEAST_GARBAGE else None
        if leak and not is_ignored(leak, self._options):
            rate = size / max(1, look.interval.steps)
            self._ledger.release(replace(leak, device=device, bytes_per_step=rate, bytes_so_far=size))

    def _note_ended(self, look: Look) -> None:
        """Graphs that are large and of no use remain a finding when they stop growing, or are freed."""
        graphs = self._holders.holders.graphs
        for culprit, (leak, count) in list(self._wasted.items()):
            is_gone = not leak.has_unused_graphs and 2 * graphs.get(culprit, 0) < count
            if is_gone or self._was_used(leak):
                del self._wasted[culprit]
        for leak, was_listed, was_freed in self._checks.ended:
            if self._is_wasted(leak, was_listed, was_freed) or (was_listed and was_freed and _is_tidied(leak, look)):
                earlier, _ = self._wasted.get(leak.culprit, (leak, 0))
                highest = max(earlier, leak, key=lambda leak: (leak.origin is not None, leak.bytes_so_far))
                self._wasted[leak.culprit] = replace(highest, has_stopped=True), graphs.get(leak.culprit, 0)
            elif was_listed and was_freed:
                self._ledger.release(leak)

    def _as_it_waits(self, leak: Leak) -> Leak:
        """A holder may have handed its graphs on to one that a backward will use. Once they are freed, none can."""
        awaits_backward = leak.holder.awaits_backward and self._holders.backward.is_waiting
        return replace(leak, holder=replace(leak.holder, awaits_backward=awaits_backward))

    def _was_used(self, leak: Leak) -> bool:
        """Whether the backward that its graphs may have been waiting for has come."""
        backward = self._holders.backward
        if leak.has_unused_graphs:
            return backward.has_fired
        return leak.holder.awaits_backward and backward.final_firings > 0

    def _is_wasted(self, leak: Leak, was_listed: bool, was_freed: bool) -> bool:
        if self._was_used(leak):
            return False
        if leak.has_unused_graphs:
            # The last look may have seen only a part of its height.
            return was_listed or leak.bytes_so_far >= LARGE_BYTES / 2
        is_read = leak.holder.read_by_later_loss or leak.holder.read_by_same_step
        return leak.holder.has_graph and not (was_freed or is_read) and leak.bytes_so_far >= LARGE_BYTES

    def _spend_budget(
        self, pressure: Pressure, candidates: Sequence[Candidate], snapshot: Snapshot, look: Look
    ) -> dict[str, Leak]:
        """Returns the leak that has spent it, if that has no holder."""
        local = (candidate for candidate in candidates if not candidate.in_workers)
        growing = [candidate for candidate in local if candidate.rise.last_gain or not candidate.rise.is_young]
        sized = list(map(self._checks.with_known_size, growing))
        self.is_budget_settled = True
        if look.share_explained(sized, pressure.measure, pressure.growth) >= EXPLAINING_SHARE:
            self.is_budget_settled = self._checks.blame(pressure, growing, look)
            return {}
        if not look.validation_batches and self._unexplained.is_explained([], pressure.measure, pressure.growth, look):
            return {}
        return self._without_holder(pressure, snapshot, look)

    def _without_holder(self, pressure: Pressure, snapshot: Snapshot | None, look: Look) -> dict[str, Leak]:
        measure, growth = pressure.measure, pressure.growth
        if look.has_function_cycles or growth.total < MEASURES[measure].least_total:
            return {}
        # A run that is about to die needs its checkpoint, whatever has filled the memory.
        is_about_to_die = pressure.is_default or look.validation_batches > 0
        if not is_about_to_die and self._trends.is_expected(measure, growth, look.step):
            return {}
        leak = replace(self._unexplained.describe(measure, growth, snapshot, look), spent=limit_of(pressure))
        if look.validation_batches:
            leak = replace(leak, phase="validation")
        return {} if is_ignored(leak, self._options) else {_key_of(leak): leak}


def _is_tidied(leak: Leak, look: Look) -> bool:
    """Old models that a server frees only as it shuts down have leaked for as long as it ran."""
    is_shutting_down = look.progress.ended and look.progress.phase not in ("training", "call")
    return is_shutting_down and leak.holder.model is not None and leak.bytes_so_far >= LARGE_BYTES


def _key_of(leak: Leak) -> str:
    """One leak often shows in several measures."""
    return f"no holder on {leak.device}"
