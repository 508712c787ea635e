"""A small regression model that normalises its features with a custom standard deviation."""

from __future__ import annotations

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from gradleak.tools.std import custom_std


class LeakyStd(torch.autograd.Function):
    """LEAKS ON PURPOSE: it returns the very tensor that it keeps on `ctx`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.centred = x - x.mean(1, keepdim=True)
        ctx.std = x.std(1, keepdim=True)
        return ctx.std  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.centred / (ctx.std * (ctx.centred.shape[1] - 1))  # type: ignore[no-any-return]


class Regressor(LightningModule):
    def __init__(self, leaky: bool) -> None:
        super().__init__()
        self.leaky = leaky
        self.encoder = nn.Linear(16, 1024)
        self.head = nn.Linear(1024, 1)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        hidden = self.encoder(x)
        std = LeakyStd.apply(hidden) if self.leaky else custom_std(hidden, dim=1, keepdim=True)
        loss = nn.functional.mse_loss(self.head((hidden / std).relu()), y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-3)

    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        x = torch.randn(100, 256, 16)
        return DataLoader(TensorDataset(x, x[..., :1].sin()), batch_size=None)
