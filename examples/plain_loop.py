"""A plain PyTorch loop under Watcher. It LEAKS ON PURPOSE, by adding up losses with their graphs.

python -m examples.plain_loop
"""

import torch

from gradleak import Watcher


def main():
    model = torch.nn.Linear(16, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    total = 0.0
    with Watcher(patience=20) as watcher:
        for _ in range(300):
            loss = model(torch.randn(32, 16)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss
            watcher.step(loss)
    return watcher.report


if __name__ == "__main__":
    main()
