"""A standard deviation as a custom autograd Function that does not leak."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradleak.options import refuse


class CustomStd(torch.autograd.Function):
    """`CustomStd.apply(input, dim=None, keepdim=False, eps=0.0, unbiased=True)`, equal to `torch.std`.

    The output goes through `save_for_backward`. As an attribute of `ctx` it would close the cycle
    output -> grad_fn -> ctx -> output, and the step's graph would outlive the step.

    A positive `eps` is a floor under the standard deviation that backward divides by. It never changes the value.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(
        input: Tensor,
        dim: int | Sequence[int] | None = None,
        keepdim: bool = False,
        eps: float = 0.0,
        unbiased: bool = True,
    ) -> Tensor:
        if not eps >= 0:
            refuse("eps", eps, "zero or positive")
        return torch.std(input, _axes(input, dim), correction=int(unbiased), keepdim=keepdim)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        # torch.compile passes only the arguments that the caller gave.
        input, dim, _, eps, unbiased = inputs + (None, None, False, 0.0, True)[len(inputs) :]
        ctx.axes, ctx.eps, ctx.unbiased, ctx.arguments = _axes(input, dim), eps, unbiased, len(inputs)
        ctx.save_for_backward(input, output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, std = ctx.saved_tensors
        reduced = [axis % max(input.dim(), 1) for axis in ctx.axes]
        shape = [1 if axis in reduced else size for axis, size in enumerate(input.shape)]
        divisor = math.prod([size for axis, size in enumerate(input.shape) if axis in reduced]) - int(ctx.unbiased)
        # Half precision would overflow or underflow on the way to a gradient that it can hold.
        wide = torch.promote_types(input.dtype, torch.float32)
        values = input.to(wide)
        std = std.reshape(shape).to(wide.to_real() if wide.is_complex else wide)
        # Rounding can give a constant input a tiny standard deviation, and torch then a gradient of order 1.
        first = values[tuple(slice(0, 1) if axis in reduced else slice(None) for axis in range(input.dim()))]
        constant = (std == 0) | ((values != first).sum(ctx.axes, keepdim=True) == 0)
        # Replaced before the division, so that second derivatives see no 0/0 either.
        floored = std.masked_fill(constant, 1).clamp(min=ctx.eps)
        standardised = (values - values.mean(ctx.axes, keepdim=True)) / floored
        result = standardised.masked_fill(constant, 0) * grad.reshape(shape) / divisor
        return (result.to(input.dtype), *[None] * (ctx.arguments - 1))


def custom_std(
    input: Tensor,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    eps: float = 0.0,
    unbiased: bool = True,
) -> Tensor:
    """`CustomStd.apply`, with keywords."""
    result: Tensor = CustomStd.apply(input, dim, keepdim, eps, unbiased)
    return result


def _axes(input: Tensor, dim: int | Sequence[int] | None) -> tuple[int, ...]:
    axes = () if dim is None else tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)
    return axes or tuple(range(input.dim()))
