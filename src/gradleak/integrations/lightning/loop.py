"""One call of `fit`, `validate`, `test` or `predict`, as a Session sees it."""

from __future__ import annotations

import math
import os
from functools import partial
from typing import Callable

import torch

from gradleak.detect.progress import Progress
from gradleak.faults import Faults
from gradleak.heap.roots import Roots
from gradleak.integrations.base import WatchedLoop
from gradleak.integrations.distributed import distributed_ranks, is_sharded
from gradleak.integrations.lightning import lightning_private
from gradleak.integrations.lightning.lightning_private import KEPT_ON_PURPOSE, Trainer
from gradleak.integrations.lightning.loggers import charts_for, log_folder
from gradleak.integrations.lightning.ranks import StrategyRanks
from gradleak.oom.settings import Settings, lengths_in, part_of
from gradleak.options import Options
from gradleak.report.publisher import Charts
from gradleak.report.report import Report
from gradleak.report.store import Store

_BATCH_COUNTS = {"validation": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")


class TrainerLoop(WatchedLoop):
    def __init__(
        self, options: Options, trainer: Trainer, phase: str, faults: Faults, reported: Callable[[Report], None]
    ) -> None:
        self.phase = phase
        self._group = distributed_ranks(trainer.strategy.root_device, lambda: trainer.model)
        if self._group is not None and self._group.count != trainer.world_size:
            self._group = None
        if trainer.world_size > 1:
            self.ranks = self._group or StrategyRanks(trainer)
        self.store = _store_for(trainer, options)
        if trainer.loggers:
            self.log_every = options.log_every_n_steps or trainer.log_every_n_steps
        self.has_validation = phase == "training" and trainer.enable_validation
        self.batches_per_update = trainer.accumulate_grad_batches
        self.spare_folders = (os.path.join(trainer.default_root_dir, "gradleak"),)

        # The callback keeps these current.
        self.batch_idx = 0
        self.backwards = 0
        self.validation_batches = 0

        self._trainer = trainer
        self._faults = faults
        self._reported = reported
        has_axis = bool(faults.run("reading Lightning's step", lightning_private.check_axis, trainer))
        self._follows_axis = has_axis and phase == "training"
        self._origin = lightning_private.chart_position(trainer) if has_axis else 0
        self._first_update = trainer.global_step
        self._replaced: list[tuple[object, str]] = []

    def device(self) -> torch.device:
        return self._trainer.strategy.root_device  # type: ignore[no-any-return]

    def roots(self) -> Roots:
        trainer = self._trainer
        own: dict[str, object] = {"pl_module": trainer.lightning_module, "trainer.datamodule": trainer.datamodule}
        own.update(_numbered("trainer.callbacks", trainer.callbacks))
        own.update(_numbered("trainer.optimizers", trainer.optimizers))
        own.update((f"trainer.{name}", getattr(trainer, name)) for name in _LOADERS)
        loggers = _numbered("trainer.loggers", trainer.loggers)
        # Lightning's own loggers buffer rows until their next flush.
        stock = {path: logger for path, logger in loggers.items() if type(logger).__module__.startswith(_LIGHTNING)}
        others = {path: logger for path, logger in loggers.items() if path not in stock}
        parts = {"trainer.profiler": trainer.profiler, "trainer.predict_loop": trainer.predict_loop, "trainer": trainer}
        modules = (type(trainer.lightning_module).__module__, type(trainer.datamodule).__module__)
        return Roots(own, others, {**stock, **parts}, modules=modules, kept_on_purpose=(*KEPT_ON_PURPOSE, *stock))

    def gathered(self) -> dict[str, object]:
        """The live objects in which the Trainer is gathering results, by path."""
        loop = self._trainer.predict_loop
        if self.phase == "predict" and loop.return_predictions:
            return {"trainer.predict_loop.predictions": loop.predictions}
        return {}

    def settings(self) -> Settings:
        trainer = self._trainer
        owners: dict[str, object] = {}
        for path, owner in (("trainer.datamodule", trainer.datamodule), ("pl_module", trainer.lightning_module)):
            owners[path] = owner
            owners[f"{path}.hparams"] = getattr(owner, "hparams", None)
            owners[f"{path}.tokenizer"] = part_of(owner, "tokenizer")
        return Settings("lightning", accumulation=trainer.accumulate_grad_batches, lengths=lengths_in(owners))

    def trained_model(self) -> object:
        return self._trainer.lightning_module if self.phase == "training" else None

    def own_charts(self) -> list[Charts]:
        loggers = self._trainer.loggers
        open_logger = partial(charts_for, every=self.log_every, phase=self.phase)
        opened = (self._faults.run("opening a logger", open_logger, logger) for logger in loggers)
        return [charts for charts in opened if charts]

    def position(self, batches: int) -> int:
        return lightning_private.chart_position(self._trainer) if self._follows_axis else self._origin + batches

    def is_accumulating(self) -> bool:
        return self._follows_axis and lightning_private.is_accumulating(self._trainer)

    def update_progress(self, progress: Progress) -> None:
        trainer = self._trainer
        if self.phase != "training":
            progress.steps_left = progress.epoch_steps_left = self.batches_in(self.phase) - progress.step
            return
        updates = trainer.global_step - self._first_update
        progress.updates = max(updates, self.backwards)
        progress.epoch_steps_left = trainer.num_training_batches - self.batch_idx - 1
        per_update = progress.step / updates if updates else math.inf
        progress.steps_left = _batches_left_in_fit(trainer, progress.epoch_steps_left, per_update)

    def batches_in(self, phase: str) -> float:
        """How many batches one run of validation, test or prediction has."""
        counts = getattr(self._trainer, _BATCH_COUNTS[phase])
        return float(sum(counts) if isinstance(counts, list) else counts)

    def reported(self, report: Report) -> None:
        if self._group is not None:
            report.unchecked += self._group.blind_spots()
        self._reported(report)

    def checkpoint_name(self) -> str | None:
        is_wanted = self.phase == "training" and self._trainer.checkpoint_callback is not None
        return f"halt-step={self._trainer.global_step}.ckpt" if is_wanted else None

    def save_checkpoint(self, path: str) -> None:
        if self._group is None or not self._group.is_alone:
            self._save_together(path)
        elif self._has_whole_run():
            self.save_checkpoint_alone(path)
        else:
            raise RuntimeError("the run is sharded, and the other ranks did not come to save it")

    def _save_together(self, path: str) -> None:
        try:
            with lightning_private.streamed_checkpoints(self._trainer):
                self._trainer.save_checkpoint(path, weights_only=False)
        except BaseException:
            # The ranks that succeeded are waiting at the barrier that ends save_checkpoint.
            self._trainer.strategy.barrier("gradleak")
            raise
        lightning_private.wait_for_checkpoints(self._trainer)

    def can_save_alone(self, error: BaseException) -> bool:
        return self._has_whole_run()

    def save_checkpoint_alone(self, path: str) -> None:
        lightning_private.save_checkpoint_alone(self._trainer, path)

    def _has_whole_run(self) -> bool:
        trainer = self._trainer
        # DeepSpeed, FSDP, XLA and ModelParallelStrategy each have their own way to save, in which all ranks take part.
        if type(trainer.strategy).save_checkpoint.__qualname__ != "Strategy.save_checkpoint":
            return False
        return not is_sharded(trainer.lightning_module, trainer.optimizers)

    def leave_ranks(self) -> None:
        """Call it after an error."""
        if self._group is not None:
            self._group.leave()

    def stop(self, in_validation: bool) -> None:
        if self.phase == "training":
            replaced = self._faults.attempt(
                "stopping at once", lightning_private.leave_fit, self._trainer, in_validation
            )
            self._replaced = replaced or []
            if replaced is None:
                self._trainer.should_stop = True
        if in_validation or self.phase != "training":
            raise StopIteration  # An evaluation loop takes this as the end of its data.

    def close(self) -> None:
        lightning_private.restore(self._replaced)
        super().close()


def _numbered(name: str, items: list[object]) -> dict[str, object]:
    return {f"{name}[{index}]": item for index, item in enumerate(items)}


def _batches_left_in_fit(trainer: Trainer, left_in_epoch: float, batches_per_update: float) -> float:
    """Infinite where that is unknown."""
    by_steps = by_epochs = math.inf
    if trainer.max_steps >= 0:
        by_steps = max(1, trainer.max_steps - trainer.global_step) * batches_per_update
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and left_in_epoch < math.inf:
        by_epochs = left_in_epoch + (trainer.max_epochs - trainer.current_epoch - 1) * trainer.num_training_batches
    return max(0.0, min(by_steps, by_epochs))


def _store_for(trainer: Trainer, options: Options) -> Store | None:
    if options.dirpath is not None:
        return Store(options.dirpath)
    if trainer.fast_dev_run:
        return None
    return Store(os.path.join(log_folder(trainer), "gradleak"))
