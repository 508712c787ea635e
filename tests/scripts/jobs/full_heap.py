import heapq
from dataclasses import dataclass, field

import torch
from common import mlp, trained


@dataclass(order=True)
class Example:
    hardness: torch.Tensor
    features: torch.Tensor = field(compare=False)


torch.manual_seed(0)
model, heap = mlp(128), []
for _ in range(900):
    inputs = torch.randn(128, 64)
    example = Example(trained(model, 1)(inputs).max(), inputs[0].clone())
    (heapq.heappush if len(heap) < 500 else heapq.heappushpop)(heap, example)
