"""The jobs that the benchmark times. All are healthy unless they say otherwise."""

import ctypes
import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


class Job(L.LightningModule):
    steps = 600
    steps_per_turn = 1
    log_every_n_steps = 50
    leaks = False

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)

    def training_step(self, batch, batch_idx):
        loss = self.loss_of(batch)
        self.log("loss", loss)
        return loss

    def train_dataloader(self):
        return DataLoader(self.data(), batch_size=None)


class Transformer(Job):
    """Many nodes and little arithmetic: what a launch-bound GPU job looks like to the host."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.1, batch_first=True)
        self.net = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)

    def loss_of(self, batch):
        return F.mse_loss(self.net(batch), batch)

    def data(self):
        return torch.randn(200, 8, 24, 64)


class Linear(Job):
    steps = 5000
    steps_per_turn = 8

    def __init__(self):
        super().__init__()
        self.net = nn.Linear(32, 1)

    def loss_of(self, batch):
        return F.mse_loss(self.net(batch), batch[:, :1])

    def data(self):
        return torch.randn(1000, 64, 32)


class LinearLoggingEveryStep(Linear):
    log_every_n_steps = 1


class DistilGpt2(Job):
    steps = 100

    def __init__(self):
        super().__init__()
        from transformers import AutoModelForCausalLM

        self.net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()

    def loss_of(self, batch):
        return self.net(batch, labels=batch).loss

    def data(self):
        return torch.randint(50_000, (100, 1, 32))


class ResNet(Job):
    steps = 200

    def __init__(self):
        super().__init__()
        from transformers import AutoModelForImageClassification

        self.net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()

    def loss_of(self, batch):
        return self.net(batch, labels=torch.arange(len(batch), device=self.device)).loss

    def data(self):
        return torch.randn(100, 2, 3, 96, 96)


class Record:
    __slots__ = ("index",)

    def __init__(self, index):
        self.index = index


class Crowded(Transformer):
    """5 million Python objects that the collector tracks, and a heap with 200,000 free chunks."""

    def __init__(self):
        super().__init__()
        self.records = [Record(None) for _ in range(5_000_000)]
        if sys.platform == "linux":
            libc = ctypes.CDLL(None)
            libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
            for chunk in [libc.malloc(200 + index % 7 * 64) for index in range(400_000)][::2]:
                libc.free(chunk)


class CrowdedAndLeaky(Crowded):
    """Adds each loss, graph and all, to a total."""

    steps = 10_000
    leaks = True
    total = 0.0

    def loss_of(self, batch):
        loss = super().loss_of(batch)
        self.total = self.total + loss
        return loss


JOBS = {
    "transformer": Transformer,
    "linear": Linear,
    "linear-logged": LinearLoggingEveryStep,
    "distilgpt2": DistilGpt2,
    "resnet": ResNet,
    "crowded": Crowded,
    "crowded-leaky": CrowdedAndLeaky,
}
