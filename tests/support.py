"""The one module that all regression jobs are built on, and helpers to train it and read what it logged."""

import itertools
import linecache
import logging
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from gradleak import LeakMonitor, session, torch_private
from gradleak.clock import Clock

ROOT = Path(__file__).parent.parent
HIDDEN_BYTES = 32 * 512 * 4
QUIET = {"enable_model_summary": False, "enable_progress_bar": False, "accelerator": "cpu"}

needs_saved_tensors = pytest.mark.skipif(
    not torch_private.shows_saved_tensors(), reason="this torch cannot show saved tensors without unpacking them"
)


class SteadyClock(Clock):
    """Between two looks at it, a millisecond passes, and a tenth of that is spent."""

    def __init__(self):
        self._ticks, self._spent = itertools.count(), itertools.count()

    def now(self):
        return next(self._ticks) / 1000

    def cpu(self):
        return next(self._spent) / 10_000


# The monitor paces itself by its clock, and no verdict in a test may depend on the machine's speed.
session.Clock = SteadyClock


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


def run_script(text, name="script.py", seconds=240):
    Path(name).write_text(text)
    return run_forked(name, seconds=seconds)


def run_forked(*arguments, seconds=240):
    """Like `run_python` for a file, in a fork that has done the slow imports. It is a process of its own."""
    return _start(arguments, {}, seconds)()


def run_ranks(*arguments, seconds=240):
    """Two such processes, started as torchrun starts them. Their output is joined."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": 0}
    shared.update(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2)
    waits = [_start(arguments, {**shared, "RANK": rank, "LOCAL_RANK": rank}, seconds) for rank in range(2)]
    first, second = (wait() for wait in waits)
    outputs = first.stdout + second.stdout, first.stderr + second.stderr
    return subprocess.CompletedProcess(arguments, first.returncode or second.returncode, *outputs)


def _start(arguments, variables, seconds):
    """Returns a function that waits for the process."""
    arguments, variables = list(map(str, arguments)), {name: str(value) for name, value in variables.items()}
    out, err = tempfile.TemporaryFile("w+"), tempfile.TemporaryFile("w+")  # noqa: SIM115
    can_fork = sys.platform == "linux" and not torch.cuda.is_initialized()
    if not can_fork:
        process = subprocess.Popen([sys.executable, *arguments], stdout=out, stderr=err, env=os.environ | variables)
    elif (pid := os.fork()) == 0:
        os.environ.update(variables)
        _run_as_main(arguments, out, err, seconds)

    def wait():
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if can_fork else process.wait(seconds)
        with out, err:
            return subprocess.CompletedProcess(arguments, status, *(file.seek(0) or file.read() for file in (out, err)))

    return wait


def _run_as_main(arguments, out, err, seconds):
    status = 1
    try:
        signal.alarm(seconds)
        os.dup2(out.fileno(), 1)
        os.dup2(err.fileno(), 2)
        sys.stdout, sys.stderr, sys.argv = out, err, arguments
        sys.path.insert(0, os.path.dirname(os.path.abspath(arguments[0])))
        rank_zero_only.rank = int(os.environ.get("RANK", 0))
        logging.root.handlers.clear()
        warnings.showwarning = lambda *warning: err.write(warnings.formatwarning(*warning[:4]))
        runpy.run_path(os.path.abspath(arguments[0]), run_name="__main__")
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        out.flush()
        err.flush()
        os._exit(status)
