import torch
from common import FIXED, mlp


def create_handler():
    model, jobs = mlp(64).requires_grad_(False), {}

    def handle(job):
        jobs[job] = model(torch.randn(1024, 64))  # <- here
        return (jobs.pop(job) if FIXED else jobs[job]).sum().item()

    return handle


print(sum(map(create_handler(), range(300))))
