"""Meta-learning. Each inner step has a backward of its own, and the outer one needs all of their graphs."""

import torch
from common import mlp
from torch.func import functional_call

model = mlp(128)
for is_second_order in (True, False, True):
    losses = []
    for _ in range(60 if not is_second_order else 4):
        weights, inputs = dict(model.named_parameters()), torch.randn(128, 64)
        for _ in range(60 if is_second_order else 4):
            loss = functional_call(model, weights, inputs).square().mean()
            grads = torch.autograd.grad(loss, list(weights.values()), create_graph=is_second_order)
            weights = {name: weight - 0.005 * grad for (name, weight), grad in zip(weights.items(), grads)}
        losses.append(functional_call(model, weights, inputs.repeat(8, 1)).square().mean())
    torch.stack(losses).mean().backward()
