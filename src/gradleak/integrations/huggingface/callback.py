"""LeakCallback: the `transformers` Trainer's hooks, and nothing else."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Callable, Literal

from transformers.trainer_callback import TrainerCallback

from gradleak.errors import LeakError
from gradleak.faults import Faults
from gradleak.integrations.base import running
from gradleak.integrations.huggingface import trainer_private
from gradleak.integrations.huggingface.loop import TrainerLoop
from gradleak.integrations.launcher.settings import Settings
from gradleak.options import Options
from gradleak.report.report import Report
from gradleak.session import Session


class LeakCallback(TrainerCallback):
    """LeakMonitor for the `transformers` Trainer: it names the line that leaks, and can halt the run.

    Args:
        on_leak: What a confirmed finding does. "warn" gives one LeakWarning, "stop" makes `train` return, and
            "raise" raises LeakError. Both halts first save a checkpoint that `resume_from_checkpoint` takes.
        patience: Batches of growth before it is suspected.
        max_growth: The budget, in bytes or as text such as "2 GiB". Sustained growth of any kind past it is
            confirmed. None stands for most of the free memory, if the rest would go before the run ends.
        ignore: Culprits that are meant to grow. Only `*` is special, and a pattern covers all below it.
        repair: Break Function cycles after each step, so that the run can go on.
        log_every_n_steps: How often to log to the Trainer's TensorBoard run. None follows `logging_steps`.
        dirpath: Where `report.json` and the halt checkpoint go. None puts the checkpoint in `output_dir`, and the
            report in `gradleak/` below it.

    Raises:
        ValueError: If an argument is not allowed.

    Example::

        callback = LeakCallback(on_leak="stop")
        Trainer(model, args, train_dataset=data, callbacks=[callback]).train()
        print(callback.report)
    """

    def __init__(
        self,
        *,
        on_leak: Literal["warn", "stop", "raise"] = "warn",
        patience: int = 100,
        max_growth: int | float | str | None = None,
        ignore: str | Sequence[str] = (),
        repair: bool = False,
        log_every_n_steps: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
    ) -> None:
        self._options = Options.checked(
            ("warn", "stop", "raise"),
            on_leak=on_leak,
            patience=patience,
            max_growth=max_growth,
            ignore=ignore,
            repair=repair,
            log_every_n_steps=log_every_n_steps,
            dirpath=dirpath,
        )
        self.report = Report()
        """The findings of the current run, or of the last one."""
        self._session: Session | None = None
        self._loop: TrainerLoop | None = None
        self._is_validating = self._is_idle = False

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None, "_loop": None}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._start(is_training=True)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if self._session and self._loop:
            self._loop.find_writers()
            # The Trainer evaluates after `on_epoch_end`, and an epoch is over only once that has run.
            if self._session.batches:
                self._session.epoch_ended()

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._loop:
            self._loop.updates_before = state.global_step

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        if self._session:
            self._ending_on_error(self._session.step)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._session:
            self._ending_on_error(self._session.step)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._finish()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        if self._session is None and not self._is_idle:
            self._start(is_training=False)
        if (session := self._session) and (loop := self._loop) and not session.report.halted:
            if loop.phase != "training":
                self._ending_on_error(session.step)
                return
            self._begin_validation()
            loop.validation_batches += 1
            session.validation_step(loop.evaluation_length() - loop.validation_batches)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._loop and self._loop.phase == "training":
            self._end_validation()
        else:
            self._finish()

    on_predict = on_evaluate

    def _start(self, is_training: bool) -> None:
        if session := self._take_session():
            session.close()
        faults = Faults()
        self._loop = faults.run("starting the monitor", self._new_loop, is_training)
        self._is_idle = self._loop is None
        if self._loop is not None:
            self.report, self._is_validating = Report(), False
            running[id(self)] = self
            self._session = self._loop.start(self._options, faults, isinstance(self, AutomaticLeakCallback))

    def _new_loop(self, is_training: bool) -> TrainerLoop | None:
        trainer, method = trainer_private.calling_trainer()
        if not self._is_wanted(trainer.callback_handler.callbacks):
            return None
        phase = "training" if is_training else "predict" if method == "predict" else "validation"
        loop = TrainerLoop(self._options, trainer, phase, self._keep)
        if not is_training:
            loop.wrapped.wrap(trainer, "prediction_step", self._ending_on_error)
            return loop
        loop.wrapped.wrap(trainer.accelerator, "backward", self._backward)
        loop.wrapped.wrap(trainer, "evaluate", self._evaluate)
        loop.wrapped.wrap(trainer, trainer_private.AFTER_STEP, self._after_step)
        for name in trainer_private.loop_methods(trainer):
            loop.wrapped.wrap(trainer, name, self._ending_on_error)
        return loop

    def _is_wanted(self, callbacks: Sequence[object]) -> bool:
        return True

    def _backward(self, backward: Callable[..., object], loss: Any, *args: Any, **kwargs: Any) -> object:
        if self._session:
            self._session.see_loss(loss)
        return backward(loss, *args, **kwargs)

    def _evaluate(self, evaluate: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """No hook marks the start of an evaluation."""
        self._begin_validation()
        return evaluate(*args, **kwargs)

    def _after_step(self, log_save_and_evaluate: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """After a halt the Trainer must not evaluate, which could take the last of the memory."""
        try:
            if not self.report.halted:
                log_save_and_evaluate(*args, **kwargs)
        except LeakError as error:
            if self._options.on_leak != "stop" or error.report is not self.report:
                raise

    def _ending_on_error(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            if session := self._take_session():
                session.fail(error)
            raise

    def _begin_validation(self) -> None:
        if self._session and self._loop and not self._is_validating:
            self._is_validating, self._loop.validation_batches = True, 0
            self._session.validation_started()

    def _end_validation(self) -> None:
        if self._session and self._is_validating:
            self._is_validating = False
            self._session.validation_ended()

    def _finish(self) -> None:
        if session := self._take_session():
            session.finish()

    def _take_session(self) -> Session | None:
        """A callback that outlives its run must not keep the Trainer alive."""
        running.pop(id(self), None)
        session, self._session, self._loop = self._session, None, None
        return session

    def _keep(self, report: Report) -> None:
        self.report = report


class AutomaticLeakCallback(LeakCallback):
    """What `gradleak run` adds to every Trainer. It gives way to a LeakCallback of the script's own."""

    def __init__(self) -> None:
        settings = Settings.current()
        super().__init__(**vars(settings.options) if settings else {})

    def _is_wanted(self, callbacks: Sequence[object]) -> bool:
        ours = [one for one in callbacks if isinstance(one, LeakCallback)]
        return ours[0] is self and all(isinstance(one, AutomaticLeakCallback) for one in ours)
