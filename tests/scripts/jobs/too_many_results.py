import resource

import psutil
import torch

MIB = 1024**2
model = torch.nn.Linear(64, 2048).requires_grad_(False)
model(torch.ones(256, 64))
limit = psutil.Process().memory_info().vms + 700 * MIB
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def batches():
    for _ in range(220):
        yield torch.randn(256, 64)
    yield torch.randn(50_000, 64)


results = [model(batch) for batch in batches()]
