import torch
from common import FIXED, mlp


def record(module, arguments, output):
    activations[module] = output.amax(0)  # <- here


activations = {}
for _ in range(50):
    model = mlp(512).requires_grad_(False)
    for layer in model[::2]:
        layer.register_forward_hook(record)
    for _ in range(10):
        model(torch.randn(16, 64))
    if FIXED:
        activations.clear()
