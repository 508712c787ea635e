"""A small language model that runs out of memory, and the means to apply what the explanation advises."""

import contextlib
import re

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradleak import Watcher

MIB = 1024**2
WIDTH, HEADS = 32, 4
_UNITS = {"KiB": 1024, "MiB": MIB, "GiB": 1024 * MIB}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        query, key, value = self.project(x).view(*x.shape[:2], 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        self.checkpoints = checkpoints
        self.embed = nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, tokens):
        x = self.embed(tokens.unsqueeze(-1))
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return F.mse_loss(self.head(x).squeeze(-1).float(), tokens)


def train(model, shapes, optimizer=None, autocast=False, before_step=id):
    """A plain loop over batches of these shapes. Gives the report, whether or not memory ran out."""
    device = next(model.parameters()).device
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=1e-6)
    with contextlib.suppress(RuntimeError), Watcher() as watcher:
        for step, shape in enumerate(shapes):
            before_step(step)
            tokens = torch.ones(shape, device=device)
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = model(tokens).sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            watcher.step(loss)
    assert len(watcher.report.out_of_memory) <= 23
    assert watcher.report.out_of_memory or watcher.report.steps == len(shapes)
    return watcher.report


def text_of(report):
    return " ".join(" ".join(report.out_of_memory).split())


def number_in(report, pattern):
    found = re.search(pattern, text_of(report))
    assert found, str(report)
    return int(found[1])


def size_in(report, pattern):
    """The size that stands where the pattern has `{}`."""
    found = re.search(pattern.format(r"([\d.]+) ([KMG]iB)"), text_of(report))
    assert found, str(report)
    return float(found[1]) * _UNITS[found[2]]
