import gc

import torch
from common import FIXED, mlp


class Node:
    def __init__(self, parent=None):
        self.parent, self.children, self.state = parent, [], None


def best_child(root):
    for _ in range(10):
        node = Node(root)
        path = [root, node]
        node.state = model(torch.randn(8, 64)).repeat(16, 1)
        node.children = [Node(node) for _ in range(8)]
        root.children.append(node)
    return path[-1]


torch.set_grad_enabled(False)
model, root = mlp(64), Node()
for move in range(400):
    root = best_child(root)  # <- here
    if FIXED:
        root.parent = None
    if move % 5 == 0:
        gc.collect(1 + FIXED * (move % 50 == 0))
