"""One call of `fit`, `validate`, `test` or `predict` on one rank: feeds the engine, agrees with others, halts."""

from __future__ import annotations

import math
import os
from dataclasses import replace
from functools import partial
from typing import Callable

from torch import Tensor

from gradleak.adapter import job, lightning_private
from gradleak.adapter.checkpoint import save_halt_checkpoint
from gradleak.adapter.lightning_private import Trainer
from gradleak.adapter.loggers import charts_for
from gradleak.adapter.ranks import BATCHES_PER_EXCHANGE, Ranks
from gradleak.detect.progress import Progress
from gradleak.diagnose.out_of_memory import is_out_of_memory
from gradleak.engine import Engine
from gradleak.errors import LeakError
from gradleak.faults import Faults
from gradleak.options import Options
from gradleak.report.feed import Feed, worst_rows
from gradleak.report.finding import calls_for_action, merged, worst_first
from gradleak.report.history import History, worst_of
from gradleak.report.publisher import Publisher
from gradleak.report.report import Report
from gradleak.report.store import Store

_NEVER = 2**62
_STEP = "watching a batch"


class Run:
    """A fault never changes which collectives are made: a rank whose engine has failed still takes part in all."""

    def __init__(self, options: Options, trainer: Trainer, phase: str, on_report: Callable[[Report], None]) -> None:
        self.phase = phase
        self.report = Report()
        self._options, self._trainer, self._on_report = options, trainer, on_report
        self._faults = faults = Faults()
        self._ranks = Ranks(trainer)
        self._store = _store_for(trainer, options)
        is_first = self._ranks.rank == 0
        charts = [faults.run("opening a logger", charts_for, logger) for logger in trainer.loggers if is_first]
        self._publisher = Publisher(options.on_leak, self._store, [one for one in charts if one], faults)
        self._engine = faults.run("starting the monitor", self._start_engine)
        self._history = self._engine.history if self._engine else History()
        self._feed = Feed(self._history)
        self._has_axis = bool(faults.run("reading Lightning's step", lightning_private.check_axis, trainer))
        self._log_every = (options.log_every_n_steps or trainer.log_every_n_steps) if trainer.loggers else 0
        self._first_update = trainer.global_step
        self._batches = self._may_log_from = self._batch_idx = self._backwards = self._validation_batches = 0
        self._position = self._origin = lightning_private.chart_position(trainer) if self._has_axis else 0
        self._epoch_end: int | None = None
        self._validated_in_epoch = False
        self._replaced: list[tuple[object, str]] = []

    def _start_engine(self) -> Engine:
        trainer = self._trainer
        reaction = BATCHES_PER_EXCHANGE if self._ranks.count > 1 else 0
        roots = partial(job.roots_of, trainer)
        return Engine(
            self._options, trainer.strategy.root_device, roots, self._faults, self.phase, reaction, self._refresh
        )

    def see_loss(self, loss: Tensor) -> None:
        self._backwards += 1
        engine = self._engine
        if engine and (engine.sampler.wants_loss or self._batches >= self._may_log_from) and isinstance(loss, Tensor):
            engine.sampler.see_loss(loss, self._is_logged(self._next_position()))

    def batch_ended(self, batch: object, batch_idx: int) -> None:
        self._position, self._batch_idx = self._next_position(), batch_idx
        self._batches += 1
        engine, is_plain = self._engine, self._batches <= self._may_log_from and self._epoch_end is None
        if engine is not None and not (is_plain and engine.repeats(self._position)):
            self._faults.run(_STEP, self._step, engine, batch)
        # Ranks may have different numbers of batches to evaluate, so only training can keep them in step.
        if self._ranks.count > 1:
            if self.phase == "training" and self._batches % BATCHES_PER_EXCHANGE == 0:
                self._exchange_news()
        elif self._feed.waiting or (engine and engine.docket.has_news):
            self._exchange_news()

    def epoch_ended(self) -> None:
        # A holder may be cleared by validation, so an epoch counts only once that has run too.
        if self._validated_in_epoch or not self._trainer.enable_validation:
            self._epoch_end, self._validated_in_epoch = self._batches, False

    def validation_started(self) -> None:
        self._validation_batches = 0
        if self._engine is not None:
            self._faults.run(_STEP, self._engine.validation_started)

    def validation_batch_ended(self) -> None:
        self._validation_batches += 1
        if self._engine is not None:
            left = job.batches_in(self._trainer, "validation") - self._validation_batches
            self._faults.run(_STEP, self._engine.validation_step, left)
        if self._ranks.count == 1:
            self._exchange_news(in_validation=True)

    def validation_ended(self) -> None:
        self._validated_in_epoch = True
        if self._engine is not None:
            self._faults.run(_STEP, self._engine.validation_ended)

    def finish(self) -> None:
        try:
            if not self.report.halted:
                if self._engine is not None:
                    self._faults.run(_STEP, self._engine.finish)
                if not self._feed.last_step:
                    self._feed.catch_up()
                self._share()
                if self._must_halt():
                    self._halt()
                else:
                    self._publish(is_last=True)
        finally:
            self.close()

    def fail(self, error: BaseException) -> None:
        """Makes no collective: the other ranks may not have failed."""
        try:
            if not self.report.halted:
                self._faults.attempt("reporting on the failed run", self._report_alone, error)
        finally:
            self.close()

    def close(self) -> None:
        lightning_private.restore(self._replaced)
        if self._engine is not None:
            self._engine.close()

    def _next_position(self) -> int:
        if self._has_axis and self.phase == "training":
            return lightning_private.chart_position(self._trainer)
        return self._origin + self._batches

    def _is_logged(self, position: int) -> bool:
        if not self._log_every or (position + 1) % self._log_every:
            return False
        return not (self.phase == "training" and self._has_axis and lightning_private.is_accumulating(self._trainer))

    def _refresh(self, progress: Progress) -> None:
        trainer = self._trainer
        if self.phase == "training":
            updates = trainer.global_step - self._first_update
            progress.updates = max(updates, self._backwards)
            progress.epoch_steps_left = trainer.num_training_batches - self._batch_idx - 1
            per_update = self._batches / updates if updates else math.inf
            progress.steps_left = job.batches_left_in_fit(trainer, progress.epoch_steps_left, per_update)
        else:
            progress.steps_left = progress.epoch_steps_left = job.batches_in(trainer, self.phase) - self._batches

    def _step(self, engine: Engine, batch: object) -> None:
        if self._epoch_end is not None:
            # Only now have the hooks on both sides of the epoch's end had their chance to clear a holder.
            engine.epoch_ended(self._epoch_end)
            self._epoch_end = None
        is_logged = self._batches > self._may_log_from and self._is_logged(self._position)
        if self._batches > self._may_log_from:
            # The position moves by one a batch at most, so the batches until then need not ask.
            every = self._log_every or _NEVER
            self._may_log_from = self._batches - 1 + (-(self._position + 1) % every or (every if is_logged else 1))
        if is_logged:
            self._feed.add(self._batches, engine.step(batch, self._position, is_logged))
        elif not engine.repeats(self._position):
            engine.step(batch, self._position, is_logged)

    def _exchange_news(self, in_validation: bool = False) -> None:
        has_news = self._engine is not None and self._engine.docket.has_news
        if not self._ranks.any(has_news or bool(self._feed.waiting)) or self.report.halted:
            return
        if not self._ranks.any(has_news):
            self._chart()
            return
        self._share()
        if not self._must_halt():
            self._publish(is_last=False)
            return
        self._halt()
        if self.phase == "training":
            self._leave_fit(in_validation)
        if in_validation or self.phase != "training":
            raise StopIteration

    def _chart(self) -> None:
        self._publisher.chart(worst_rows(self._ranks.gather(self._feed.take())))

    def _share(self) -> None:
        docket = self._engine.docket if self._engine else None
        local = docket.findings() if docket else []
        if docket:
            docket.has_news = False
        findings, histories, steps = zip(*self._ranks.gather((local, self._history.columns(), self._batches)))
        self.report = Report(merged(findings), steps=max(steps), history=worst_of(list(histories)))

    def _must_halt(self) -> bool:
        return self._options.on_leak != "warn" and any(map(calls_for_action, self.report.findings))

    def _publish(self, is_last: bool) -> None:
        self._chart()
        self._on_report(self.report)
        if self._ranks.rank == 0:
            self._publisher.save(self.report, self._position)
            self._publisher.announce(self.report)
            if is_last and not (self.report.halted and self._options.on_leak == "raise"):
                self._publisher.conclude(self.report)

    def _halt(self) -> None:
        self.report.halted = True
        if self.phase == "training" and self._trainer.checkpoint_callback is not None and self._store is not None:
            saved = save_halt_checkpoint(self._trainer, self._store, self._ranks, self._faults)
            self.report.checkpoint, self.report.checkpoint_error = saved
        self._feed.catch_up()
        self._publish(is_last=True)
        # A rank that exits first gets the others killed, so none goes before the report is written.
        self._ranks.wait()
        if self._options.on_leak == "raise":
            raise LeakError(self.report)

    def _leave_fit(self, in_validation: bool) -> None:
        replaced = self._faults.attempt("stopping at once", lightning_private.leave_fit, self._trainer, in_validation)
        self._replaced = replaced or []
        if replaced is None:
            self._trainer.should_stop = True

    def _report_alone(self, error: BaseException) -> None:
        engine, rank = self._engine, self._ranks.rank
        if engine is None:
            return
        explained = engine.explain_out_of_memory(error) if is_out_of_memory(error) else ()
        local = [replace(finding, ranks=(rank,)) for finding in engine.docket.findings()]
        others = [one for one in self.report.findings if one.ranks != (rank,)]
        known = {(one.kind, one.culprit) for one in others}
        findings = worst_first(others + [one for one in local if (one.kind, one.culprit) not in known])
        self.report = Report(findings, steps=self._batches, out_of_memory=explained, history=self._history.columns())
        self._on_report(self.report)
        self._feed.catch_up()
        self._publisher.chart(worst_rows([self._feed.take()]))
        if rank == 0 or explained:
            self._publisher.save(self.report, self._position, rank)
        if explained:
            self._publisher.announce(self.report)
            self._publisher.conclude(self.report)


def _store_for(trainer: Trainer, options: Options) -> Store | None:
    if options.dirpath is not None:
        return Store(options.dirpath)
    if trainer.fast_dev_run:
        return None
    # `log_dir` is a collective, and None for a logger that keeps no files.
    return Store(os.path.join(trainer.log_dir or trainer.default_root_dir, "gradleak"))
