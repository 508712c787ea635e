import sys

import numpy as np
import torch

model = torch.nn.Linear(64, 2048).requires_grad_(False)
way = sys.argv[1] if len(sys.argv) > 2 else "tensors"
batches = torch.randn(250, 64, 64)
if way == "tensors":
    index = torch.cat([model(batch) for batch in batches])
elif way == "kept":
    parts = [(number, {"rows": model(batch)}) for number, batch in enumerate(batches)]
    print(len(parts))
elif way == "arrays":
    index = np.concatenate([model(batch).numpy().astype("float64") for batch in batches])
elif way == "arrays by name":
    table = {f"text {number}": model(batch).numpy() for number, batch in enumerate(batches)}
    print(len(table))
elif way == "lists":
    rows = [model(batch)[:8].tolist() for batch in batches]
elif way == "tuple":
    index = torch.cat(tuple(model(batch) for batch in batches))
elif way == "summed for one backward":
    model.requires_grad_(True)
    sum(model(batch).relu().mean() for batch in batches).backward()
