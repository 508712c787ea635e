import queue
import threading
import time

import numpy as np
import torch
from common import FIXED, mlp


def decode():
    while True:
        frames.put(np.ones((512, 64), np.float32))  # <- here
        time.sleep(0.001)


frames = queue.Queue(4 if FIXED else 0)
model = mlp(64).requires_grad_(False)
threading.Thread(target=decode, daemon=True).start()
for _ in range(300):
    model(torch.from_numpy(frames.get()))
    time.sleep(0.004)
