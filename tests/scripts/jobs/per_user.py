import random
from collections import defaultdict

import torch
from common import FIXED
from torch import nn

random.seed(0)
model = nn.Linear(16, 256).requires_grad_(False)
history = defaultdict(list)


def handle(user):
    output = model(torch.randn(100, 16))
    if not FIXED:
        history[user].append(output)  # <- here


for _ in range(3000):
    handle(random.randrange(1000))
