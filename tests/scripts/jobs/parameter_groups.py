import torch
from common import FIXED, mlp

model = mlp(256)
optimizer = torch.optim.Adam(model.parameters())
for _ in range(150):
    noise = torch.randn(512, 64, requires_grad=True)
    if not FIXED:
        optimizer.add_param_group({"params": [noise]})
    optimizer.zero_grad()
    model(noise[:8]).square().mean().backward()
    optimizer.step()
