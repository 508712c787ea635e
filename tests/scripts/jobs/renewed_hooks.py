import torch
from common import FIXED, mlp


def saliency(layer, inputs):
    captured = {}

    def keep(module, arguments, output):
        captured["activation"] = output.detach().clone()

    handle = layer.register_forward_hook(keep)  # <- here
    model(inputs).max().backward()
    if FIXED:
        handle.remove()
    return captured["activation"].mean().item()


model = mlp(512)
for _ in range(130):
    saliency(model[1], torch.randn(256, 64))
