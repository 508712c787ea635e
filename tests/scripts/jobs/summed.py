import torch
from common import FIXED, mlp

model = mlp(512).eval()
torch.set_grad_enabled(not FIXED)
print(sum(model(torch.randn(256, 64)).square().mean() for _ in range(200)).item())  # <- here
