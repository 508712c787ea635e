import torch
from common import mlp


def squared_gradients(batches):
    weights = dict(model.named_parameters())
    total = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for inputs, scale in batches:
        grads = torch.autograd.grad(model(inputs).square().mean(), list(weights.values()), create_graph=True)
        for name, grad in zip(weights, grads):
            total[name] += scale * grad**2
    return total


model = mlp()
data = [(torch.rand(256, 64), 1.0) for _ in range(24)]
print(len(squared_gradients(data)))
