"""Two classifiers of handwritten digits that use CustomStd, and a leaky twin.

    gradleak fit --config configs/healthy.yaml
    gradleak fit --config configs/leaky.yaml

The data is scikit-learn's copy of the UCI digits (E. Alpaydin and C. Kaynak): 1,797 images of 8 by 8 pixels.
"""

from __future__ import annotations

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from examples.layers import LeakyStdNorm, StatisticsPooling, StdNorm


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 32):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        digits = load_digits()
        data = TensorDataset(torch.tensor(digits.images, dtype=torch.float32) / 16, torch.tensor(digits.target))
        self.train, self.validation = random_split(data, [1500, 297], torch.Generator().manual_seed(0))

    def train_dataloader(self):
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.validation, 128)


class Classifier(L.LightningModule):
    def __init__(self, net, learning_rate):
        super().__init__()
        self.net = net
        self.learning_rate = learning_rate

    def training_step(self, batch, batch_idx):
        images, labels = batch
        loss = F.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        self.log("val_accuracy", (self.net(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


class NormalisedMlp(Classifier):
    """An MLP with a normalisation layer."""

    norm = StdNorm

    def __init__(self, width: int = 256, learning_rate: float = 3e-3):
        layers = nn.Flatten(), nn.Linear(64, width), self.norm(width), nn.ReLU(), nn.Linear(width, 10)
        super().__init__(nn.Sequential(*layers), learning_rate)


class LeakyMlp(NormalisedMlp):
    """LEAKS ON PURPOSE. It learns just as NormalisedMlp does, and its checkpoints load into that."""

    norm = LeakyStdNorm


class PooledConvNet(Classifier):
    """Reads an image as a sequence of columns, and pools them as speaker-recognition models pool frames."""

    def __init__(self, width: int = 96, learning_rate: float = 5e-3):
        layers = nn.Conv1d(8, width, 3, padding=1), nn.GELU(), nn.Conv1d(width, width, 3), nn.GELU()
        super().__init__(nn.Sequential(*layers, StatisticsPooling(), nn.Linear(2 * width, 10)), learning_rate)
