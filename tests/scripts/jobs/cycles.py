import gc

import torch
from common import FIXED, mlp


class Result:
    def __init__(self, outputs):
        self.outputs = outputs
        if not FIXED:
            self.first = self  # <- here


gc.disable()
model = mlp(512)
for _ in range(250):
    Result([{"score": model(torch.randn(256, 64)).mean()}])
