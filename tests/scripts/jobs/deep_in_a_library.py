import json
from types import SimpleNamespace

import torch
from common import FIXED, mlp

json.state = SimpleNamespace(logs=SimpleNamespace(by_name={"outputs": []}))
model = mlp(512).eval()
for _ in range(250):
    score = model(torch.randn(256, 64)).mean()
    json.state.logs.by_name["outputs"].append(score.item() if FIXED else score)  # <- here
