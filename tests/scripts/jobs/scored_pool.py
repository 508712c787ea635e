import torch
from common import FIXED, mlp


class Candidate:
    uncertainty: float = 0.0


model, pool = mlp(512), [Candidate() for _ in range(250)]
torch.set_grad_enabled(not FIXED)
for index in range(250):
    pool[index].uncertainty = model(torch.randn(128, 64)).softmax(-1).std()  # <- here
