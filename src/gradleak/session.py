"""One run on one rank, from its start to its report. Every integration drives this."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import partial
from typing import Callable

import torch
from torch import Tensor

from gradleak.checkpoint import Saved, discard, save_after_error, save_halt_checkpoint
from gradleak.clock import Clock
from gradleak.engine.step import Engine
from gradleak.errors import LeakError
from gradleak.faults import Faults
from gradleak.loop import Loop
from gradleak.oom import is_out_of_memory
from gradleak.oom.gpu_snapshot import GpuSnapshot
from gradleak.options import Options
from gradleak.report import out_of_memory
from gradleak.report.finding import calls_for_action
from gradleak.report.history import History
from gradleak.report.merge import merged_reports
from gradleak.report.publisher import Publisher
from gradleak.report.report import Report
from gradleak.report.rows import PendingRows, worst_rows
from gradleak.report.run import describe_run, hide_in_text, loaded_versions
from gradleak.sensors.machine import Sensors
from gradleak.step_lock import StepLock

UPDATES_PER_EXCHANGE = 10
# The first save draws a picture, and what that leaves on the heap would look like growth after the first snapshot.
_SECONDS_TO_FIRST_SAVE = 1.0
# On a GPU it comes one later, when the cache has settled.
_BATCHES_TO_FIRST_SAVE = 2
_SECONDS_PER_SAVE = 5.0
# A slow disk or a remote folder gets its report less often, so that saving takes at most this share of the time.
_SHARE_FOR_SAVING = 0.005
# While nothing grows, the kernel is not about to kill the run.
_SHARE_FOR_SAVING_IF_FLAT = 0.0002
_LONGEST_ERROR = 160
_NEVER = 2**62
_SNAPSHOT = "writing torch's memory snapshot"
_STEP = "watching a batch"
_AGREEING = "reaching the other ranks"
_DESCRIBING = "describing the run"
_EXPLAINING = "explaining the out-of-memory error"
_REPORTING = "reporting on the failed run"


class Session:
    """Feeds the engine, agrees with the other ranks, logs, writes the report and carries out `on_leak`.

    Call `step` after each batch, and end with `finish` or `fail`. A fault never changes which collectives are made:
    a rank whose engine has failed still takes part in all. Several threads may call it at once.
    """

    def __init__(
        self,
        options: Options,
        loop: Loop,
        faults: Faults | None = None,
        sensors: Sensors | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.report = Report(finished=False)
        self.batches = 0
        self.unmeasured_batches = 0
        """Batches that count in the report, though the engine never saw them end."""
        self.caught_error: str | None = None
        """An error that the script has caught. If no batch follows, it is what ended the run."""
        self.recovered = 0
        self._options = options
        self._loop = loop
        self._ranks = loop.ranks
        self._group = loop.group
        self._faults = faults or Faults()
        self._clock = clock or Clock()
        self._lock = StepLock()
        self._saved = Saved()
        self._snapshot = GpuSnapshot(loop.store, loop.ranks.rank)
        self._run = self._faults.run(_DESCRIBING, describe_run)
        self._modules_seen = len(sys.modules)
        self._has_halted = False
        self._is_closed = False
        charts = self._faults.run("opening a logger", loop.charts) if self._ranks.is_rank_zero else ()
        self._publisher = Publisher(options.on_leak, loop.store, charts or (), self._faults)
        self._engine = self._faults.run("starting the monitor", self._start_engine, sensors)
        self._history = self._engine.history if self._engine else History()
        self._rows = PendingRows(self._history)
        self._position = loop.position(0)
        self._may_log_from = 0
        self._wants_exchange: Callable[[], bool] = bool
        self._validated_in_epoch = False
        self._save_due = self._flat_save_due = self._clock.now()
        self._last_save_took = 0.0
        # At once, so that an earlier run's report cannot pass for this one's.
        self._save_unfinished()
        self._modules_seen = 0  # The versions wait for the next report, as the first steps import more.

    def _start_engine(self, sensors: Sensors | None) -> Engine:
        reaction_steps = UPDATES_PER_EXCHANGE * self._loop.batches_per_update if self._ranks.count > 1 else 0
        return Engine(self._options, self._loop, self._faults, sensors or Sensors(), self._clock, reaction_steps)

    def use(self, device: torch.device) -> None:
        """For a loop that learns its device only as it goes."""
        if self._engine is not None and device.type != "cpu" and self._engine.sampler.memory.device == "cpu":
            self._lock.run(self._faults.run, _STEP, self._engine.sampler.use, device)

    def see_loss(self, loss: Tensor) -> None:
        """Call it for each loss of a batch, before `step`."""
        engine = self._engine
        if engine and (engine.sampler.wants_loss or self.batches >= self._may_log_from) and isinstance(loss, Tensor):
            self._lock.run(engine.sampler.see_loss, loss, self._is_logged(self._loop.position(self.batches)))

    def step(self, batch: object = None) -> None:
        """A batch has ended.

        Raises:
            LeakError: If a leak is confirmed, and `on_leak` is "raise".
        """
        if not self._lock.run(self.step_without_lock, batch):
            self.unmeasured_batches += 1

    def step_without_lock(self, batch: object) -> None:
        """As `step`, for a loop whose steps all come from one thread."""
        if self._is_closed:
            return
        if self.report.halted and self._options.on_leak == "raise":
            self._go_on()
        position = self._position = self._loop.position(self.batches)
        self.batches += 1
        engine = self._engine
        is_logged = self.batches > self._may_log_from and self._plan_logging()
        if engine is not None and (is_logged or not engine.repeats(position)):
            self._faults.run(_STEP, self._take_whole_sample, engine, batch, is_logged)
        if self._ranks.count > 1:
            # Ranks may have different numbers of batches to evaluate, so only training can keep them in step.
            if self._loop.phase == "training" and not self._loop.is_accumulating():
                self._keep_in_step()
        elif self._rows.waiting or (engine and engine.ledger.has_news):
            self._exchange_news()
        if self._group is not None:
            self._halt_with_group(self._group.due)

    def epoch_ended(self) -> None:
        # A holder may be cleared by validation, so an epoch counts only once that has run too.
        if self._engine is not None and (self._validated_in_epoch or not self._loop.has_validation):
            self._validated_in_epoch = False
            self._faults.run(_STEP, self._engine.epoch_ended)

    def validation_started(self) -> None:
        """For validation in the middle of training. A run that only validates calls `step`."""
        if self._engine is not None:
            self._faults.run(_STEP, self._engine.validation_started)

    def validation_step(self, batches_left: float) -> None:
        if self._engine is not None:
            self._faults.run(_STEP, self._engine.validation_step, batches_left)
        if self._ranks.count == 1:
            self._exchange_news(in_validation=True)

    def validation_ended(self) -> None:
        self._validated_in_epoch = True
        if self._engine is not None:
            self._faults.run(_STEP, self._engine.validation_ended)

    def finish(self) -> None:
        """The run has ended without an error. Collective."""
        self._end(self._finish)

    def fail(self, error: BaseException) -> None:
        """The run has ended with `error`. Makes no collective: the other ranks may not have failed."""
        self._end(partial(self._fail, error))

    def report_error(self, error: BaseException) -> None:
        """Like `fail`, for an error that the script has caught. Call `go_on` if it then carries on."""
        self._lock.run(self._fail, error)

    def go_on(self) -> None:
        """The script has caught the halt, or the error that was reported, so that did not end the run."""
        self._lock.run(self._go_on)

    def halt_if_another_rank_has(self) -> None:
        """Call it when a collective has failed, as one does once a rank that halted has exited.

        Raises:
            LeakError: If another rank has confirmed a leak.
        """
        if self._group is not None and not self._has_halted:
            self._lock.run(self._halt_with_group, self._group.posted)

    def close(self) -> None:
        self._is_closed = True
        self._group = None
        self._loop.close()
        if self._engine is not None:
            self._engine.close()

    def _end(self, action: Callable[[], None]) -> None:
        def end() -> None:
            try:
                action()
            finally:
                self.close()

        # The last word is written even if another thread never ends its turn.
        if not self._lock.run(end):
            end()

    def _finish(self) -> None:
        if self.report.halted or self.report.error:
            return
        may_halt = not self._loop.has_returned
        if self._engine is not None:
            self._faults.run(_STEP, self._engine.finish)
        if not self._rows.last_step:
            self._catch_up_rows()
        self._share()
        if may_halt and self._group is not None:
            if self._loop.phase == "training":
                self._halt_with_group(self._group.posted)
            elif self._must_halt():
                may_halt = not self._asks_group_to_halt()  # The training that follows carries it out.
        if may_halt and self._must_halt():
            self._halt()
        else:
            self._publish(is_last=True)

    def _fail(self, error: BaseException) -> None:
        if self.report.halted or self.report.out_of_memory:
            return
        # `except MemoryError: sys.exit(1)` has the real error behind it.
        if isinstance(error, SystemExit) and error.code and error.__context__ is not None:
            error = error.__context__
        try:
            self._faults.attempt(_REPORTING, self._report_alone, error)
        except Exception:
            # A signal handler has raised, as torch's does when the loader worker that caused `error` has ended.
            self._faults.attempt(_REPORTING, self._report_alone, error)
            raise

    def _go_on(self) -> None:
        if not (self.report.halted or self.report.error):
            return
        if self.report.error and self.report.checkpoint != self._saved.path:
            self._faults.attempt("removing the checkpoint", discard, self.report.checkpoint)
        self.report = self._report_with_last_news()
        self._loop.reported(self.report)
        self._save_unfinished()

    def _is_logged(self, position: int) -> bool:
        every = self._loop.log_every
        return bool(every) and (position + 1) % every == 0 and not self._loop.is_accumulating()

    def _plan_logging(self) -> bool:
        """Whether this batch is logged. The position moves by one a batch at most, so the next few need not ask."""
        is_logged, every = self._is_logged(self._position), self._loop.log_every or _NEVER
        self._may_log_from = self.batches - 1 + (-(self._position + 1) % every or (every if is_logged else 1))
        return is_logged

    def _take_whole_sample(self, engine: Engine, batch: object, is_logged: bool) -> None:
        sample = engine.step(batch, self._position, is_logged)
        if is_logged:
            self._rows.add(self.batches, self._position, sample)
        due = self._flat_save_due if engine.looks.is_quiet else self._save_due
        if self._clock.now() >= due or self.batches == _BATCHES_TO_FIRST_SAVE + ("gpu_reserved" in sample):
            self._save_unfinished()

    def _save_unfinished(self) -> None:
        """The kernel ends a run that leaks host memory with SIGKILL, after which nothing can be written."""
        start = self._clock.now()
        if self._ranks.is_rank_zero and self._loop.store is not None:
            self._publisher.write(self._report_with_last_news(), self._ranks.rank)
        end = self._clock.now()
        # One slow save, such as the one that also draws a picture, does not put the next one off.
        cost = min(end - start, self._last_save_took)
        self._last_save_took = end - start
        if self.batches:
            self._save_due = end + max(_SECONDS_PER_SAVE, cost / _SHARE_FOR_SAVING)
            self._flat_save_due = end + max(_SECONDS_PER_SAVE, cost / _SHARE_FOR_SAVING_IF_FLAT)
        else:
            self._save_due = self._flat_save_due = end + _SECONDS_TO_FIRST_SAVE

    def _catch_up_rows(self) -> None:
        self._faults.attempt("reading the history", self._rows.catch_up)

    def _has_news(self) -> bool:
        return self._engine is not None and self._engine.ledger.has_news

    def _keep_in_step(self) -> None:
        """Ranks share their updates, though not always their numbers of batches, so they meet by position.

        They are asked an update before their answer is needed, so that none waits for another.
        """
        updates = self._position + 1
        updates_left = -updates % UPDATES_PER_EXCHANGE
        if updates_left == 1:
            will_log = (updates + 1) % (self._loop.log_every or _NEVER) == 0
            self._wants_exchange = self._ranks.start_any(self._has_news() or will_log or bool(self._rows.waiting))
        elif updates_left == 0:
            wants_exchange = self._wants_exchange()
            self._wants_exchange = bool
            if wants_exchange:
                self._exchange_news()

    def _exchange_news(self, in_validation: bool = False) -> None:
        if self.report.halted:
            return
        if not self._ranks.any(self._has_news()):
            self._chart()
            return
        self._share()
        if self._must_halt() and not self._asks_group_to_halt():
            self._halt()
            self._loop.stop(in_validation)
        else:
            self._publish(is_last=False)

    def _chart(self) -> None:
        self._publisher.chart(worst_rows(self._ranks.collect(self._rows.take())))

    def _own_report(self) -> Report:
        self._faults.run(_DESCRIBING, self._update_versions)
        report = Report(
            checkpoint=self._saved.path,
            checkpoint_error=self._saved.error,
            steps=self.batches + self.unmeasured_batches,
            history=self._faults.attempt("reading the history", self._history.columns) or {},
            finished=False,
            error=self.caught_error,
            recovered=self.recovered,
            run=self._run,
        )
        if (engine := self._engine) is not None:
            self._faults.attempt("listing the findings", engine.fill, report)
            report.peak = self._faults.attempt("reading the peak", engine.sampler.memory.peaks) or {}
            if engine.progress.ended:
                report.room = self._faults.attempt("reading the room left", engine.sampler.memory.rooms) or {}
            self._faults.run(_SNAPSHOT, self._snapshot.after_findings, report.findings, engine.progress.ended)
        report.memory_snapshot = self._snapshot.path
        report.findings += self._loop.earlier_findings
        report.unchecked += self._blind_spots()
        for findings in (report.findings, report.released):
            findings[:] = [replace(finding, ranks=(self._ranks.rank,)) for finding in findings]
        return report

    def _update_versions(self) -> None:
        if self._run is not None and len(sys.modules) != self._modules_seen:
            self._modules_seen = len(sys.modules)
            self._run = replace(self._run, versions=loaded_versions())

    def _blind_spots(self) -> tuple[str, ...]:
        if self._engine is None:
            return ("the monitor could not start",)
        return tuple(f"{part} failed" for part in self._faults.switched_off() if part in (_STEP, "the diagnosis"))

    def _report_with_last_news(self) -> Report:
        """This rank's report as it stands, with what the others said at the last exchange."""
        own = (self._ranks.rank,)
        others = Report(
            [finding for finding in self.report.findings if finding.ranks != own],
            released=[finding for finding in self.report.released if finding.ranks != own],
            risks=self.report.risks,
        )
        return merged_reports([self._own_report(), others])

    def _share(self) -> None:
        if self._engine is not None:
            self._engine.ledger.has_news = False
        self.report = merged_reports(self._ranks.gather(self._own_report()))

    def _must_halt(self) -> bool:
        """A run is halted once. A script that catches the halt and goes on has chosen to."""
        if self._options.on_leak == "warn" or self._has_halted:
            return False
        return any(map(calls_for_action, self.report.findings))

    def _asks_group_to_halt(self) -> bool:
        return self._group is not None and bool(self._faults.run(_AGREEING, self._group.post, self.report))

    def _halt_with_group(self, ask: Callable[[], Report | None]) -> None:
        if self._has_halted:
            return
        if (posted := self._faults.run(_AGREEING, ask)) is not None:
            self.report = merged_reports([self._own_report(), posted])
            self._halt()
        elif self._faults.has_any and _AGREEING in self._faults.switched_off() and self._must_halt():
            self._halt()

    def _publish(self, is_last: bool) -> None:
        self.report.finished = is_last
        self._chart()
        self._loop.reported(self.report)
        if self._ranks.is_rank_zero:
            self._publisher.save(self.report, self._position, self._ranks.rank)
        if self._ranks.is_rank_zero and not self._loop.is_quiet:
            self._publisher.announce(self.report, is_last)
            if is_last and not (self.report.halted and self._options.on_leak == "raise"):
                self._publisher.conclude(self.report)

    def _halt(self) -> None:
        self.report.halted = True
        self._has_halted = True
        if self._group is not None:
            self._group.join()
            # `gradleak run` ends a rank that seems not to have joined, and saving can take minutes.
            self._publisher.write(replace(self.report, finished=True), self._ranks.rank)
        self._saved = save_halt_checkpoint(self._loop, self._faults)
        self.report.checkpoint, self.report.checkpoint_error = self._saved
        self._catch_up_rows()
        self._publish(is_last=True)
        # A rank that exits first gets the others killed, so none goes before the report is written.
        self._ranks.wait()
        if self._group is not None:
            self._group.leave()
        if self._options.on_leak == "raise":
            raise LeakError(self.report)

    def _report_alone(self, error: BaseException) -> None:
        explained = None
        if is_out_of_memory(error) and self._engine is not None:
            explained = self._faults.attempt(_EXPLAINING, self._engine.explain_out_of_memory, error)
        self.report = replace(self._report_with_last_news(), error=failure_in(error), finished=True)
        if explained:
            self.report.cause, self.report.memory = explained
            self.report.out_of_memory = out_of_memory.explanation(self.report.cause)
        self._faults.run(_SNAPSHOT, self._snapshot.after_error, error)
        self.report.memory_snapshot = self._snapshot.path
        if isinstance(error, LeakError) and self._has_halted:
            # Other threads took steps while the halt was on its way out.
            self.report = replace(self.report, halted=True, error=None)
        if is_out_of_memory(error) and self._options.on_leak != "warn" and self.batches:
            self.report.checkpoint, self.report.checkpoint_error = save_after_error(self._loop, self._faults, error)
        self._loop.reported(self.report)
        self._catch_up_rows()
        self._publisher.chart(worst_rows([self._rows.take()]))
        if self._ranks.is_rank_zero or explained:
            self._publisher.save(self.report, self._position, self._ranks.rank)
        if explained and not self._loop.is_quiet:
            self._publisher.announce(self.report, is_last=True)
            self._publisher.conclude(self.report)


def failure_in(error: BaseException) -> str | None:
    """The error in a few words. None for one that only ends the run, as `sys.exit(0)` does."""
    if isinstance(error, GeneratorExit) or (type(error) is SystemExit and not error.code):
        return None
    first_line = hide_in_text(str(error).strip().partition("\n")[0])
    words = f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
    return words if len(words) <= _LONGEST_ERROR else words[: _LONGEST_ERROR - 3] + "..."
