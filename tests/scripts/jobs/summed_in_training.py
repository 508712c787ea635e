import torch
from common import FIXED, mlp, trained


def step():
    score = trained(model, 1)(torch.randn(256, 64)).abs().mean()  # <- here
    return score.item() if FIXED else score


model = mlp(512)
print(sum(step() for _ in range(200)))
