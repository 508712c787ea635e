import torch
from common import FIXED, mlp, trained

model, targets = mlp(64), []
for _ in range(700):
    trained(model, 1)
    if not FIXED:
        targets.append(torch.ones(128, 256).flatten())  # <- here
