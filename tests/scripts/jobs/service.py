import torch
from common import FIXED, mlp


class Service:
    def __init__(self):
        self.model, self.sessions = mlp(64).requires_grad_(False), {}

    def answer(self, key):
        self.sessions[key] = self.model(torch.randn(1024, 64))  # <- here
        return self.sessions[key].sum().item()


def main():
    service = Service()
    for key in range(300):
        service.answer(0 if FIXED else key)


main()
