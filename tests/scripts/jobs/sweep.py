import torch
from common import FIXED, mlp, trained


def trial():
    model = trained(mlp(), steps=12)
    with torch.no_grad():
        return {"score": model(torch.randn(8, 64)).mean().item(), "model": None if FIXED else model}


results = {seed: trial() for seed in range(20)}  # <- here
print(max(result["score"] for result in results.values()))
