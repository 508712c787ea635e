"""The one module that all regression jobs are built on, and helpers to train it and read what it logged."""

import linecache
import subprocess
import sys
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from gradleak import LeakMonitor, torch_private

ROOT = Path(__file__).parent.parent
HIDDEN_BYTES = 32 * 512 * 4
QUIET = {"enable_model_summary": False, "enable_progress_bar": False, "accelerator": "cpu"}

needs_saved_tensors = pytest.mark.skipif(
    not torch_private.shows_saved_tensors(), reason="this torch cannot show saved tensors without unpacking them"
)


def batches(count):
    return DataLoader(torch.randn(count, 32, 16, generator=torch.Generator().manual_seed(0)), batch_size=None)


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(32, 16)


class Job(L.LightningModule):
    """Subclasses override `through`, to change the hidden activations, or `after`, to keep something."""

    epoch_length = 25

    def __init__(self, fixed=False):
        super().__init__()
        torch.manual_seed(0)
        self.fixed = fixed
        self.batches_seen = 0
        self.encoder, self.head = nn.Linear(16, 512), nn.Linear(512, 1)
        self.kept = []
        self.prepare()

    def prepare(self):
        pass

    def through(self, hidden):
        return hidden.tanh()

    def after(self, loss, hidden):
        pass

    def loss_of(self, batch):
        hidden = self.through(self.encoder(batch))
        loss = F.mse_loss(self.head(hidden), batch[..., :1].sin())
        self.after(loss, hidden)
        self.batches_seen += 1
        return loss

    def training_step(self, batch, batch_idx):
        return self.loss_of(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-3)

    def train_dataloader(self):
        return batches(self.epoch_length)


class Validated(Job):
    validations = 0

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.encoder(batch).square().mean())

    def on_validation_start(self):
        self.validations += 1

    def val_dataloader(self):
        return batches(4)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.source = x
        ctx.gate = x.tanh()
        return ctx.gate

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.gate.square())


class Cyclic(Job):
    def through(self, hidden):
        return hidden.tanh() if self.fixed else Gate.apply(hidden)


class Hoarder(Job):
    def after(self, loss, hidden):
        self.kept.append(hidden.detach())


def trainer_for(*callbacks, **options):
    defaults = {"enable_checkpointing": False, "logger": False, "max_epochs": -1, "max_steps": 100, **QUIET}
    return L.Trainer(callbacks=list(callbacks), **{**defaults, **options})


def watch(module, steps=100, trainer=None, **options):
    """Train `module` under a monitor, and return the report."""
    monitor = LeakMonitor(**{"patience": 20, **options})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer_for(monitor, max_steps=steps, **(trainer or {})).fit(module)
    return monitor.report


def only(report):
    assert len(report.findings) == 1, str(report)
    assert len(str(report.findings[0]).splitlines()) <= 25
    return report.findings[0]


def line_of(finding):
    """The line that `location` points to, read from the file itself."""
    file, _, number = finding.location.rpartition(":")
    return linecache.getline(file, int(number)).strip()


def reachable(*losses):
    seen, stack = {}, [loss.grad_fn for loss in losses]
    while stack:
        if (node := stack.pop()) is not None and id(node) not in seen:
            seen[id(node)] = node
            stack += [child for child, _ in node.next_functions]
    return len(seen)


def events(folder):
    accumulator = EventAccumulator(str(folder), size_guidance={"scalars": 0, "tensors": 0})
    accumulator.Reload()
    return accumulator


def series(folder, tag):
    return {event.step: event.value for event in events(folder).Scalars(f"gradleak/{tag}")}


def run_python(*arguments, seconds=240):
    """Lightning traps SIGTERM, so a hang is ended with the SIGKILL that `timeout` sends."""
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=seconds)
