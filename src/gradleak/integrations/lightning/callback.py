"""LeakMonitor: Lightning's hooks, and nothing else."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, Union

from torch import Tensor

from gradleak import torch_private
from gradleak.errors import LeakError
from gradleak.faults import Faults
from gradleak.integrations.base import running
from gradleak.integrations.lightning import lightning_private
from gradleak.integrations.lightning.base import Callback
from gradleak.integrations.lightning.handoff import Handoff
from gradleak.integrations.lightning.lightning_private import Trainer
from gradleak.integrations.lightning.loop import TrainerLoop
from gradleak.oom import is_out_of_memory
from gradleak.options import Options
from gradleak.report.report import Report
from gradleak.session import Session

MODES = ("warn", "stop", "raise")


class LeakMonitor(Callback):
    """Watches memory and the autograd graph on every batch, names the line that leaks, and can halt the run.

    Only a proven cycle or a spent budget confirms a finding. Other growth is named, and the run goes on.

    Args:
        on_leak: What a confirmed finding does. "warn" gives one LeakWarning, "stop" makes `fit` return, and
            "raise" raises LeakError. Both halts first save a checkpoint, unless checkpointing is disabled.
        patience: Batches of growth before it is named.
        max_growth: The budget, in bytes or as text such as "2 GiB". Sustained growth of any kind past it is
            confirmed. None stands for 95% of the free memory, if the rest would go before the run ends.
        ignore: Culprits that are meant to grow. Only `*` is special, and a pattern covers all below it.
        repair: Break Function cycles after each step, so that the run can go on.
        log_every_n_steps: How often to log. None follows the Trainer. Every batch is measured either way.
        dirpath: Where `report.json` and the halt checkpoint go. None is `gradleak/` in the run's log folder.

    Raises:
        ValueError: If an argument is not allowed.

    Example::

        monitor = LeakMonitor(on_leak="stop")
        Trainer(callbacks=[monitor]).fit(model)
        print(monitor.report)
    """

    def __init__(
        self,
        *,
        # LightningCLI evaluates these annotations, and people type `STOP`, and `1e3`, which YAML gives as a float.
        on_leak: Union[Literal["warn", "stop", "raise"], str] = "warn",  # noqa: UP007
        patience: Union[int, float] = 100,  # noqa: UP007
        max_growth: Union[int, float, str, None] = None,  # noqa: UP007
        ignore: Union[str, Sequence[str]] = (),  # noqa: UP007
        repair: bool = False,
        log_every_n_steps: Union[int, float, None] = None,  # noqa: UP007
        dirpath: Union[str, os.PathLike, None] = None,  # type: ignore[type-arg]  # noqa: UP007
    ) -> None:
        self._options = Options.checked(
            MODES,
            on_leak=on_leak,
            patience=patience,
            max_growth=max_growth,
            ignore=ignore,
            repair=repair,
            log_every_n_steps=log_every_n_steps,
            dirpath=dirpath,
        )
        self._report = Report()
        self._handoff = Handoff()
        self._session: Session | None = None
        self._loop: TrainerLoop | None = None
        self._is_automatic = False
        self._is_rank = False
        self._has_started = False

    @property
    def report(self) -> Report:
        """The findings of the current run, or of the last one."""
        if not self._is_rank:
            self._report = self._handoff.take() or self._report
        return self._report

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_loop": None}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._has_started = False
        monitors = [callback for callback in trainer.callbacks if isinstance(callback, LeakMonitor)]
        if self._is_automatic and (monitors[0] is not self or not all(monitor._is_automatic for monitor in monitors)):
            # A new list, as the Trainer is going through the old one.
            trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
            return
        running[id(self)] = self
        if lightning_private.spawns_its_ranks(trainer):
            Faults().attempt("waiting for errors", lightning_private.call_on_error, trainer, self._fail)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        running.pop(id(self), None)
        # Lightning binds these to the module for each run, so a monitor that is kept would keep the model.
        for name in ("log", "log_dict"):
            vars(self).pop(name, None)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, "training")

    # A compiled training_step reaches this hook through manual_backward.
    @torch_private.disable_compiler
    def on_before_backward(self, trainer: Trainer, pl_module: Any, loss: Tensor) -> None:
        if self._session and self._loop:
            self._loop.backwards += 1
            self._session.see_loss(loss)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._session and self._loop:
            self._loop.batch_idx = batch_idx
            self._session.step_without_lock(batch)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._session:
            self._session.epoch_ended()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._finish()

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "validate":
            self._start(trainer, "validation")
        elif self._session and self._loop:
            self._loop.validation_batches = 0
            self._session.validation_started()

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session and (loop := self._loop) and loop.phase == "training":
            loop.validation_batches += 1
            self._session.validation_step(loop.batches_in("validation") - loop.validation_batches)
        elif self._session:
            self._session.step_without_lock(batch)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._session and self._loop and self._loop.phase == "training":
            self._session.validation_ended()
        else:
            self._finish()

    def on_test_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, "test")

    def on_test_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session:
            self._session.step_without_lock(batch)

    def on_test_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._finish()

    def on_predict_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._start(trainer, "predict")

    def on_predict_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._session:
            self._session.step_without_lock(batch)

    def on_predict_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        running.pop(id(self), None)
        if self._session:
            self._fail(exception)
        # Starting a session takes collectives, which a rank that fails alone must not make.
        elif is_out_of_memory(exception) and trainer.world_size == 1 and not self._has_started:
            Faults().attempt("explaining the error", self._fail_before_start, trainer, exception)
        elif self._options.on_leak == "raise" and "LeakError" in str(exception) and (report := self._handoff.take()):
            # The parent of spawned ranks gets their errors as text.
            self._report = report
            raise LeakError(report) from None

    def _start(self, trainer: Trainer, phase: str) -> None:
        if session := self._take_session():
            session.close()
        self._is_rank = lightning_private.spawns_its_ranks(trainer)
        self._report = Report()
        self._has_started = True
        faults = Faults()
        self._loop = TrainerLoop(self._options, trainer, phase, faults, partial(self._keep, trainer.local_rank))
        self._session = self._loop.start(self._options, faults, self._is_automatic)

    def _fail_before_start(self, trainer: Trainer, error: BaseException) -> None:
        """Memory has run out in the sanity check, or while the model was moved to its device."""
        self._start(trainer, "validation" if trainer.sanity_checking else "training")
        self._fail(error)

    def _finish(self) -> None:
        if session := self._take_session():
            session.finish()

    def _fail(self, error: BaseException) -> None:
        loop = self._loop
        if session := self._take_session():
            session.fail(error)
            if loop is not None and not session.report.halted:
                loop.leave_ranks()

    def _take_session(self) -> Session | None:
        """A monitor that outlives its run must not keep the Trainer alive."""
        session = self._session
        self._session = None
        self._loop = None
        return session

    def _keep(self, local_rank: int, report: Report) -> None:
        self._report = report
        if self._is_rank and (local_rank == 0 or report.out_of_memory):
            Faults().attempt("handing the report to the parent process", self._handoff.give, report)
