"""Run by test_ranks.py as `distributed_job.py STRATEGY MODE LEAKING_RANKS [VARIANT]`, on two gloo processes."""

import json
import os
import sys
from pathlib import Path

import lightning as L
import torch
import torch.distributed
from lightning.pytorch.plugins import TorchCheckpointIO
from support import Gate, Validated, batches, trainer_for

from gradleak import LeakError, LeakMonitor
from gradleak.integrations.distributed import StoreRanks
from gradleak.integrations.lightning import ranks as ranks_module

COLLECTIVES = ("all_reduce", "all_gather_object")


class OnSomeRanks(Validated):
    def __init__(self, ranks, variant):
        super().__init__()
        self.ranks, self.variant = ranks, variant

    def through(self, hidden):
        return Gate.apply(hidden) if self.global_rank in self.ranks else hidden.tanh()

    def configure_model(self):
        if self.variant == "sharded":
            from torch.distributed.fsdp import fully_shard

            for layer in (self.encoder, self.head):
                fully_shard(layer, mesh=self.device_mesh["data_parallel"])

    def validation_step(self, batch, batch_idx):
        pass

    def val_dataloader(self):
        return batches(2 + 11 * self.global_rank)


class Witness(L.Callback):
    """Writes what each rank knew at the end, and how many collectives the monitor made."""

    def __init__(self, monitor):
        self.monitor, self.collectives = monitor, 0

    def on_train_start(self, trainer, pl_module):
        for name in COLLECTIVES:
            setattr(torch.distributed, name, self.counted(getattr(torch.distributed, name)))

    def counted(self, collective):
        def call(*args, **kwargs):
            frame = sys._getframe()
            while frame and not frame.f_globals["__name__"].startswith("gradleak"):
                frame = frame.f_back
            self.collectives += frame is not None
            return collective(*args, **kwargs)

        return call

    def write(self, trainer, pl_module, *_):
        seen = {"batches": pl_module.batches_seen, "collectives": self.collectives, **self.monitor.report.to_dict()}
        Path(f"rank{trainer.global_rank}.json").write_text(json.dumps(seen))

    on_train_end = write

    def on_exception(self, trainer, pl_module, exception):
        if pl_module.batches_seen:
            self.write(trainer, pl_module)
            trainer.strategy.barrier()


class FullDisk(TorchCheckpointIO):
    def save_checkpoint(self, *_, **__):
        raise OSError("No space left on device")


def main(strategy, mode, ranks, variant=""):
    if variant == "sharded":
        strategy = L.pytorch.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    if variant == "broken" and os.environ.get("LOCAL_RANK") == "1":
        del os.environ["GRADLEAK_STRICT"]
        sys.modules["gradleak.engine.step"].Engine.step = None
    if "store" in variant:
        # The route that NCCL takes.
        ranks_module.distributed_ranks = StoreRanks
    monitor = LeakMonitor(on_leak=mode, patience=20)
    trainer = trainer_for(
        monitor,
        Witness(monitor),
        strategy=strategy,
        devices=2,
        max_steps=100,
        logger=True,
        enable_checkpointing=True,
        use_distributed_sampler=False,
        plugins=[FullDisk()] if variant == "full" else None,
    )
    job = OnSomeRanks(json.loads(ranks), variant)
    try:
        trainer.fit(job)
    except LeakError:
        print("caught LeakError")
        raise
    finally:
        if trainer.is_global_zero:
            Path("main.json").write_text(json.dumps(monitor.report.to_dict()))
    if "evaluate" in variant:
        trainer.validate(job)


if __name__ == "__main__":
    main(*sys.argv[1:])
