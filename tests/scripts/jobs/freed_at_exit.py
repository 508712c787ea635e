import atexit

import torch
from common import FIXED, mlp

model = mlp(64).requires_grad_(False)
previews = []
for step in range(300):
    output = model(torch.randn(1024, 64))
    if not FIXED:
        previews.append(output)  # <- here
    if step == 20:
        atexit.register(previews.clear)  # As a library that is imported late does.
