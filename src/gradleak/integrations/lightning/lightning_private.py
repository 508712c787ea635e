"""Every private Lightning name that gradleak uses, and the start-up checks that they are still there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Callable

from gradleak.checkpoint import stream_to_file

Trainer = Any
"""Either package's."""

KEPT_ON_PURPOSE = ("trainer.predict_loop", "trainer.profiler")

chart_position: Callable[[Trainer], int] = attrgetter("fit_loop.epoch_loop._batches_that_stepped")
"""Where Lightning's own charts put this batch. `global_step` doubles with two optimizers."""


def check_axis(trainer: Trainer) -> bool:
    return isinstance(chart_position(trainer), int) and isinstance(is_accumulating(trainer), bool)


def is_accumulating(trainer: Trainer) -> bool:
    return bool(trainer.fit_loop.epoch_loop._should_accumulate())


def spawns_its_ranks(trainer: Trainer) -> bool:
    """Whether `fit` was called in a parent process, which no hook ever runs in."""
    launcher = trainer.strategy.launcher
    return any(kind.__name__ in ("_MultiProcessingLauncher", "_XLALauncher") for kind in type(launcher).__mro__)


def call_on_error(trainer: Trainer, action: Callable[[BaseException], None]) -> None:
    """For this run of a spawned rank, in which Lightning calls no `on_exception`. Call it from `setup`."""
    run_stage = trainer._run_stage

    def guarded() -> object:
        del trainer._run_stage
        try:
            return run_stage()
        except BaseException as error:
            action(error)
            raise

    trainer._run_stage = guarded


def save_checkpoint_alone(trainer: Trainer, path: str) -> None:
    """`Trainer.save_checkpoint` writes only on rank 0, and ends with a barrier."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    with streamed_checkpoints(trainer):
        trainer.strategy.checkpoint_io.save_checkpoint(checkpoint, path)
    wait_for_checkpoints(trainer)


@contextmanager
def streamed_checkpoints(trainer: Trainer) -> Iterator[None]:
    """Lightning's own writer first builds the whole file in memory, for which a halted run may have no room."""
    plugin = trainer.strategy.checkpoint_io
    if getattr(plugin.save_checkpoint, "__qualname__", "") != "TorchCheckpointIO.save_checkpoint":
        yield  # The user's own plugin decides how its files are written.
        return
    plugin.save_checkpoint = lambda checkpoint, path, storage_options=None: stream_to_file(checkpoint, str(path))
    try:
        yield
    finally:
        del plugin.save_checkpoint


def wait_for_checkpoints(trainer: Trainer) -> None:
    """AsyncCheckpointIO saves on one thread, in order."""
    if executor := getattr(trainer.strategy.checkpoint_io, "_executor", None):
        executor.submit(int).result()


def leave_fit(trainer: Trainer, in_validation: bool) -> list[tuple[object, str]]:
    """Make `fit` go straight to `on_train_end` once this batch's hooks have run. Returns what `restore` undoes.

    `should_stop` would wait for `min_epochs`, start a validation run, and let EarlyStopping and schedulers look
    for metrics that do not exist. Each loop takes StopIteration as its end, so the next stage of each raises that.
    """
    fit_loop = trainer.fit_loop
    epoch_loop = fit_loop.epoch_loop

    def leave(*_: object) -> None:
        raise StopIteration

    def leave_validation() -> None:
        # Half a validation run must not be taken for the epoch's result.
        epoch_loop.val_loop._on_evaluation_model_train()
        epoch_loop.val_loop._results.reset()
        trainer.training = True
        raise StopIteration

    def leave_batch(*_: object) -> None:
        if not epoch_loop._should_accumulate():
            epoch_loop._batches_that_stepped += 1
        raise StopIteration

    stages: list[tuple[object, str, Any]] = [(fit_loop, "on_advance_end", leave)]
    if in_validation:
        stages.append((epoch_loop.val_loop, "on_run_end", leave_validation))
    else:
        stages.append((epoch_loop, "on_advance_end", leave_batch))
    for loop, name, _ in stages:
        getattr(loop, name)  # Fails before anything has changed.
    for loop, name, replacement in stages:
        setattr(loop, name, replacement)
    return [(loop, name) for loop, name, _ in stages]


def restore(replaced: list[tuple[object, str]]) -> None:
    for loop, name in replaced:
        vars(loop).pop(name, None)
