"""What a Trainer tells about its job: the objects to search, and how much is left to run."""

from __future__ import annotations

import math
from collections.abc import Iterator

from gradleak.adapter.lightning_private import KEPT_ON_PURPOSE, Trainer
from gradleak.diagnose.census import Roots

_LIGHTNING = ("lightning.", "pytorch_lightning.")
_LOADERS = ("train_dataloader", "val_dataloaders", "test_dataloaders", "predict_dataloaders")
_BATCH_COUNTS = {"validation": "num_val_batches", "test": "num_test_batches", "predict": "num_predict_batches"}


def roots_of(trainer: Trainer) -> Roots:
    own: dict[str, object] = {"pl_module": trainer.lightning_module, "trainer.datamodule": trainer.datamodule}
    own.update(_numbered("trainer.callbacks", trainer.callbacks))
    own.update(_numbered("trainer.optimizers", trainer.optimizers))
    own.update((f"trainer.{name}", getattr(trainer, name)) for name in _LOADERS)
    loggers = dict(_numbered("trainer.loggers", trainer.loggers))
    # Lightning's own loggers buffer rows until their next flush.
    stock = {path: one for path, one in loggers.items() if type(one).__module__.startswith(_LIGHTNING)}
    others = {path: one for path, one in loggers.items() if path not in stock}
    parts = {"trainer.profiler": trainer.profiler, "trainer.predict_loop": trainer.predict_loop, "trainer": trainer}
    modules = tuple(type(one).__module__ for one in (trainer.lightning_module, trainer.datamodule))
    return Roots(own, others, {**stock, **parts}, modules=modules, kept_on_purpose=(*KEPT_ON_PURPOSE, *stock))


def _numbered(name: str, items: list[object]) -> Iterator[tuple[str, object]]:
    return ((f"{name}[{index}]", item) for index, item in enumerate(items))


def batches_left_in_fit(trainer: Trainer, left_in_epoch: float, batches_per_update: float) -> float:
    """Infinite where that is unknown."""
    by_steps = by_epochs = math.inf
    if trainer.max_steps >= 0:
        by_steps = max(1, trainer.max_steps - trainer.global_step) * batches_per_update
    if trainer.max_epochs is not None and trainer.max_epochs >= 0 and left_in_epoch < math.inf:
        by_epochs = left_in_epoch + (trainer.max_epochs - trainer.current_epoch - 1) * trainer.num_training_batches
    return max(0.0, min(by_steps, by_epochs))


def batches_in(trainer: Trainer, phase: str) -> float:
    """How many batches one run of validation, test or prediction has."""
    counts = getattr(trainer, _BATCH_COUNTS[phase])
    return float(sum(counts) if isinstance(counts, list) else counts)
