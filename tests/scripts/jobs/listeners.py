import sys

import torch
from common import FIXED, mlp

listeners = []


class Served(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp(2048)
        if not FIXED:
            listeners.append(self.on_change)  # <- here

    def on_change(self):
        pass

    def forward(self, x):
        return self.net(x)


for _ in range(14):
    model = Served()
    with torch.no_grad():
        for _ in range(5):
            model(torch.randn(4, 64))
if "--tidy" in sys.argv:
    listeners.clear()
