"""Layers built on CustomStd, and one that makes the classic mistake."""

import torch
from torch import nn

from gradleak import custom_std


class StdNorm(nn.Module):
    """Normalises the last axis, with the same parameters and result as nn.LayerNorm."""

    def __init__(self, width, eps=1e-5):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))
        self.eps = eps

    def std(self, x):
        return custom_std(x, dim=-1, keepdim=True, unbiased=False)

    def forward(self, x):
        scale = (self.std(x).square() + self.eps).rsqrt()
        return (x - x.mean(-1, keepdim=True)) * scale * self.weight + self.bias


class StatisticsPooling(nn.Module):
    """Turns (batch, channels, time) into each channel's mean and standard deviation over time."""

    def forward(self, x):
        return torch.cat([x.mean(-1), custom_std(x, dim=-1, eps=1e-5)], dim=1)


class LeakyStd(torch.autograd.Function):
    """LEAKS ON PURPOSE: it returns the very tensor that it keeps on ctx. Do not copy it."""

    @staticmethod
    def forward(ctx, x):
        ctx.centred = x - x.mean(-1, keepdim=True)
        ctx.std = ctx.centred.square().mean(-1, keepdim=True).sqrt()
        return ctx.std

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.centred / (ctx.std * ctx.centred.shape[-1])


class LeakyStdNorm(StdNorm):
    """LEAKS ON PURPOSE."""

    def std(self, x):
        return LeakyStd.apply(x)
