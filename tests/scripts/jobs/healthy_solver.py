"""A generator hands its graphs on and ends, before the backward that uses them."""

import torch
from common import mlp


def solve(state, steps):
    for _ in range(steps):
        slope = model(state)
        state = state + 0.01 * model(state + 0.005 * slope)
        yield state


model = mlp(256)
for steps in (100, 100, 200, 400):
    path = torch.stack(list(solve(torch.randn(96, 64), steps)))
    # One more loop of module calls, by which time the generator's variables are gone.
    ends = [model(state) for state in path[-30:]]
    (path.square().mean() + sum(ends).mean()).backward()
