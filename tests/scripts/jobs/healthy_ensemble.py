import torch
from common import mlp, trained

members = []
for _ in range(8):
    members.append(trained(mlp(), steps=25))
with torch.no_grad():
    print(sum(member(torch.ones(8, 64)) for member in members).mean())
