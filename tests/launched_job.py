"""Plain loops that know nothing of gradleak, for `gradleak run`: launched_job.py JOB [ARGS]."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gate = x.tanh()
        return ctx.gate

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.gate.square())


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 512), nn.Tanh(), nn.Linear(512, 1))


def update(model):
    """An optimizer would import Dynamo, which takes seconds."""
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.001 * weight.grad
            weight.grad = None


class Transformed(torch.utils.data.Dataset):
    transform = nn.Softsign()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return self.transform(torch.full((32, 16), float(index)))


def healthy():
    """An unrolled cell, a nested backward, workers that call a module, validation and compiling: 80 steps in all."""
    random.seed(0)
    model, cell, state = new_model(), nn.Linear(16, 16), torch.ones(1, 16)
    for _ in range(100):
        state = cell(state).tanh()
    for _ in range(3):
        for batch in DataLoader(Transformed(), batch_size=None, num_workers=1, multiprocessing_context="fork"):
            inputs = (batch + torch.randn(16)).requires_grad_()
            (checkpoint(model, inputs, use_reentrant=True).square().mean() + state.sum()).backward()
            state = state.detach()
            update(model)
        with torch.no_grad():
            predictions = []
            for _ in range(30):
                predictions.append(model[0].eval()(torch.ones(32, 16)))
    print(predictions[0].sum().item().hex(), torch.rand(1).item(), random.random())
    compiled()


class Loop:
    def __init__(self):
        self.model, self.losses = new_model(), []

    def fit(self):
        for _ in range(200):
            loss = self.model(torch.ones(32, 16)).square().mean()
            loss.backward()
            update(self.model)
            self.losses.append(loss)


def keeps_losses():
    Loop().fit()


def evaluates():
    model, criterion, outputs = new_model().eval(), nn.MSELoss(), []
    for _ in range(120):
        output = model(torch.ones(32, 16))
        criterion(output, torch.ones(32, 1))
        outputs.append(output)


def hoards(ending):
    model, kept = new_model(), []
    for step in range(60):
        model(torch.ones(32, 16)).sum().backward()
        kept.append(torch.ones(2**16))
        if step == 50 and ending == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 50:
            torch.empty(2**60, dtype=torch.uint8)


def hoards_when_spawned():
    torch.multiprocessing.start_processes(lambda _: hoards("error"), start_method="fork")


def train_rank(rank, is_in_step):
    dist.init_process_group("gloo", init_method=Path("rendezvous").resolve().as_uri(), rank=rank, world_size=2)
    model, steps = new_model(), 0
    # Out of step, rank 0 takes its first step only when rank 1 has halted.
    while rank == 0 and not (is_in_step or Path("steps-1").exists()):
        time.sleep(0.01)
    try:
        for steps in range(1, 101):
            (Gate.apply if rank == 1 else torch.tanh)(model(torch.ones(32, 16))).sum().backward()
            if is_in_step or (rank == 0 and steps == 2):
                dist.all_reduce(model[0].bias.grad)
    finally:
        Path(f"steps-{rank}").write_text(str(steps))
        if rank == 1:
            dist.barrier() if is_in_step else dist.recv(torch.ones(1), 0)
        elif is_in_step:
            dist.barrier()


def on_two_ranks(how):
    if "RANK" in os.environ:
        train_rank(int(os.environ["RANK"]), how == "in-step")
    else:
        torch.multiprocessing.start_processes(train_rank, (how == "in-step",), nprocs=2, start_method="fork")


def compiled():
    from torch._dynamo.utils import counters

    def step(inputs):
        model(inputs).square().mean().backward()

    model = new_model()
    whole, compiled_step = torch.compile(model, backend="eager", fullgraph=True), torch.compile(step, backend="eager")
    with torch.no_grad():
        for _ in range(10):
            whole(torch.ones(32, 16))
    for _ in range(20):
        compiled_step(torch.ones(32, 16))
        update(model)
    traced = torch.jit.trace(model, torch.ones(32, 16))
    print(dict(counters["stats"]), dict(counters["frames"]), len(list(traced.inlined_graph.nodes())))
    print(torch.fx.symbolic_trace(model).code)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
