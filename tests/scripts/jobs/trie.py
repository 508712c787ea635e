import random

import torch
from common import FIXED, mlp


class Node:
    def __init__(self, state=None):
        self.state, self.children = state, {}


class Cache:
    def __init__(self):
        self.root = Node()

    def encode(self, chunks):
        node = self.root
        for depth, chunk in enumerate(chunks):
            child = node.children.get(chunk) or Node(model(torch.randn(256, 64)))
            if not FIXED or depth == 0:
                node.children[chunk] = child  # <- here
            node = child


random.seed(0)
cache, model = Cache(), mlp(64).requires_grad_(False)
for _ in range(700):
    cache.encode([(random.randrange(3),) * 8, (random.random(),) * 8, (random.random(),) * 8])
