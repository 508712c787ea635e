import torch
from common import FIXED, mlp, trained

model = mlp(512)


def step():
    score = trained(model, steps=1)(torch.randn(256, 64)).mean()
    return score.item() if FIXED else score


scores = [step() for _ in range(200)]  # <- here
