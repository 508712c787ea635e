"""A Trainer's loggers as charts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradleak.report import tags
from gradleak.report.publisher import Charts
from gradleak.report.tensorboard import TensorBoardCharts


class _AnyLogger:
    """Goes to the logger itself: `pl_module.log_dict` costs five times as much, even on steps that are not logged."""

    def __init__(self, logger: Any) -> None:
        self._logger = logger

    def scalars(self, row: Mapping[str, float], step: int) -> None:
        self._logger.log_metrics({tags.PREFIX + tag: value for tag, value in row.items()}, step=step)

    def text(self, diagnosis: str, step: int) -> None:
        """Lightning's Logger has no call for text."""


def charts_for(logger: Any) -> Charts:
    is_tensorboard = any(kind.__name__ == "TensorBoardLogger" for kind in type(logger).__mro__)
    return TensorBoardCharts(logger.experiment) if is_tensorboard else _AnyLogger(logger)
