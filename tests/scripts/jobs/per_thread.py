import threading

import torch
from common import FIXED

model = torch.nn.Linear(64, 2048).requires_grad_(False)
local = threading.local()


def handle(request):
    output = model(request)
    local.answers.append(output.shape if FIXED else output)  # <- here


def serve():
    local.answers = []
    for _ in range(300):
        handle(torch.randn(64, 64))


thread = threading.Thread(target=serve)
thread.start()
thread.join()
