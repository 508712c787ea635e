import torch
from common import mlp

model, outputs = mlp(128).requires_grad_(False), []
for _ in range(300):
    outputs.append(model(torch.randn(1024, 64)))
print(len(outputs))
