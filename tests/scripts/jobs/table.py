import pandas as pd
import torch
from common import FIXED, mlp, trained

model, log = mlp(512), pd.DataFrame({"step": [], "score": []}, dtype=object)
for step in range(250):
    score = trained(model, 1)(torch.randn(128, 64)).square().mean()
    log.loc[step] = [step, [score.item() if FIXED else score]]  # <- here
