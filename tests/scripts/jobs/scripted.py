import torch
from common import mlp

model = torch.jit.script(mlp(512))
outputs = []
for _ in range(150):
    outputs.append(model(torch.randn(256, 64)).mean())
