"""The checkpoint that a halt leaves."""

from __future__ import annotations

from torch.distributed import is_available as has_distributed

from gradleak.adapter.lightning_private import Trainer
from gradleak.adapter.ranks import Ranks
from gradleak.faults import Faults
from gradleak.report.store import Store


def save_halt_checkpoint(trainer: Trainer, store: Store, ranks: Ranks, faults: Faults) -> tuple[str | None, str | None]:
    """Collective. Returns the checkpoint's path, or else why it could not be written."""
    stem = f"halt-step={trainer.global_step}"
    path, error = store.path(f"{stem}.ckpt"), None
    if ranks.rank == 0:
        path = faults.attempt("choosing the checkpoint's name", store.unused_path, stem, ".ckpt") or path
    path = ranks.from_first(path)
    try:
        trainer.save_checkpoint(path, weights_only=False)
    except _failures() as failure:
        error = f"{type(failure).__name__}: {failure}"
        # The ranks that succeeded are waiting at the barrier that ends save_checkpoint.
        ranks.wait()
    error = next(filter(None, ranks.gather(error)), None)
    return (None, error) if error else (path, None)


def _failures() -> tuple[type[BaseException], ...]:
    if not has_distributed():
        return (Exception,)
    # A sharded checkpoint's error is not an Exception.
    from torch.distributed.checkpoint.api import CheckpointException

    return Exception, CheckpointException
