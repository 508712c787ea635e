from contextvars import ContextVar

import torch
from common import FIXED

model = torch.nn.Linear(64, 2048)
spans = ContextVar("spans", default=())


def handle(request):
    with torch.no_grad():
        output = model(request)
    spans.set((*spans.get(), output.shape if FIXED else output))  # <- here


for _ in range(300):
    handle(torch.randn(64, 64))
