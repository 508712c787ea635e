import torch
from common import FIXED, mlp

model = mlp(64).requires_grad_(False)


def score(batch):
    scores = model(batch)
    raise ValueError(f"{len(scores)} scores are out of range")


def main():
    failures = []
    for job in range(150):
        try:
            score(torch.randn(4096, 64))
        except ValueError as error:
            failures.append((job, str(error) if FIXED else error))  # <- here
    print(len(failures))


main()
