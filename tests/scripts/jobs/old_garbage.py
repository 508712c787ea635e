import gc

import torch
from common import mlp


class Canvas:
    def __init__(self):
        self.pixels = b"x" * 200_000
        self.parts = [[self] for _ in range(100)]


gc.collect()
model = mlp(64)
for _ in range(600):
    model(torch.randn(8, 64)).sum().backward()
    canvas = Canvas()
    gc.collect(1)  # Drawing a real figure takes it past the young collections.
