import torch
from common import FIXED, mlp

model = mlp(512).eval()
torch.set_grad_enabled(not FIXED)
predictions = torch.cat([model(torch.randn(256, 64))[:, :2] + 1 for _ in range(200)])  # <- here
