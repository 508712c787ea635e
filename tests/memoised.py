"""In a file of its own, so that a spawned worker need not import Lightning."""

import torch
from torch.utils.data import Dataset


class Memoised(Dataset):
    def __init__(self, fixed):
        self.fixed, self.cache = fixed, {}

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        if self.fixed:
            self.cache.clear()
        self.cache[index] = torch.ones(32, 16, 16)
        return self.cache[index][..., 0].clone()
