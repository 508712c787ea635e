import torch
from common import FIXED

model = torch.nn.Linear(256, 1)
optimizer = torch.optim.SGD(model.parameters(), 1e-3)
history = torch.randn(64, 256)
for _ in range(200):
    history = torch.cat([history[:0] if FIXED else history, torch.randn(64, 256)])  # <- here
    optimizer.zero_grad()
    model(history).square().mean().backward()
    optimizer.step()
