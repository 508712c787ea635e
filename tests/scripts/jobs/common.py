"""Each script leaks at its line marked `<- here`, unless it is given `--fixed`. They are model-written."""

import sys

import torch
from torch import nn

FIXED = "--fixed" in sys.argv


def mlp(width=1024):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 64))


def trained(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 64)).square().mean().backward()
        optimizer.step()
    return model
