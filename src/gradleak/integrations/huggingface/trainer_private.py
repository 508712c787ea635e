"""Every private name of the `transformers` Trainer that gradleak uses.

A callback is given no Trainer, no loss and no exception, so for the length of a run a few methods are wrapped.
"""

from __future__ import annotations

import functools
import os
import shutil
import sys
from types import FrameType
from typing import Any, Callable

Trainer = Any

AFTER_STEP = "_maybe_log_save_evaluate"


def loop_methods(trainer: Trainer) -> tuple[str, ...]:
    """What an error in the loop passes through. Older releases have no method for a whole epoch."""
    return ("_run_epoch",) if hasattr(trainer, "_run_epoch") else ("get_batch_samples", "training_step", AFTER_STEP)


def calling_trainer() -> tuple[Trainer, str]:
    """The Trainer that has called the running hook, and the name of its method that did."""
    kind = sys.modules["transformers.trainer"].Trainer
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        # Reading a frame's locals keeps them alive for as long as it runs, and this one has a batch's tensors.
        is_candidate = "self" in (*code.co_varnames[:1], *code.co_cellvars) and code.co_name != "evaluation_loop"
        if is_candidate and isinstance(trainer := frame.f_locals.get("self"), kind):
            return trainer, code.co_name
        frame = frame.f_back
    raise RuntimeError("no Trainer has called this hook")


class Wrapped:
    """Methods that are replaced on single objects, until `restore`."""

    def __init__(self) -> None:
        self._replaced: list[tuple[object, str, object]] = []

    def wrap(self, owner: object, name: str, wrapper: Callable[..., object]) -> None:
        """`wrapper` gets the method, and then its arguments."""
        if (method := getattr(owner, name, None)) is not None:
            self._replaced.append((owner, name, vars(owner).get(name)))
            setattr(owner, name, functools.wraps(method)(functools.partial(wrapper, method)))

    def restore(self) -> None:
        while self._replaced:
            owner, name, earlier = self._replaced.pop()
            if earlier is None:
                vars(owner).pop(name, None)
            else:
                setattr(owner, name, earlier)


def save_checkpoint(trainer: Trainer, path: str, wait: Callable[[], None]) -> None:
    """Collective. The Trainer picks its own name, and deletes older checkpoints beside it, so it gets a new folder."""
    draft, wrapped = os.path.join(os.path.dirname(path), f"tmp-{os.path.basename(path)}"), Wrapped()
    wrapped.wrap(trainer, "_get_output_dir", lambda *_, **__: draft)
    try:
        os.makedirs(os.path.join(draft, name := f"checkpoint-{trainer.state.global_step}"), exist_ok=True)
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    finally:
        wrapped.restore()
        wait()
    if trainer.args.should_save:
        os.rename(os.path.join(draft, name), path)
        shutil.rmtree(draft, ignore_errors=True)
