import torch
from common import FIXED, mlp

model = mlp(64)


def activations_of(batch):
    seen = []
    handle = model[0].register_forward_hook(lambda module, inputs, output: seen.append(output.clone()))  # <- here
    torch.autograd.grad(model(batch).sum(), model[0].weight)
    if FIXED:
        handle.remove()
    return seen[0].sum().item()


for _ in range(60):
    activations_of(torch.randn(800, 64))
