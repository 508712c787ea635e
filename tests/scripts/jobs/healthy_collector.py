import torch
from common import mlp


class Collector:
    def __init__(self):
        self.outputs = []

    def add(self, output):
        self.outputs.append(output)

    def mean(self):
        return torch.cat(self.outputs).mean()


def evaluate(model):
    collector = Collector()
    for _ in range(300):
        collector.add(model(torch.randn(1024, 64)))
    return collector.mean()


print(evaluate(mlp(64).requires_grad_(False)))
