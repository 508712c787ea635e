"""Figures and diagnoses as TensorBoard events."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from gradleak import torch_private
from gradleak.report import tags
from gradleak.report.bars import bar_charts
from gradleak.report.memory import StepMemory
from gradleak.report.picture import picture_of

_RGB = 3


def _chart(*names: str) -> list[Any]:
    return ["Multiline", [f"^{re.escape(tags.PREFIX)}{name}$" for name in names]]


_GPU = {
    "GPU tensors (MiB)": _chart("gpu_allocated_mib", "gpu_peak_mib"),
    "GPU taken (MiB)": _chart("gpu_reserved_mib", "gpu_nvml_mib"),
}
_HOST = {"Host heap (MiB)": _chart("host_heap_mib"), "Host resident (MiB)": _chart("host_rss_mib")}
_GRAPH = {
    "Left from finished batches (nodes)": _chart("stale_nodes"),
    "Live Functions (instances)": _chart(f"{tags.FUNCTIONS}.*"),
    "Graph of one batch (nodes)": _chart("graph_nodes", "nodes_created"),
}


class TensorBoardCharts:
    """Writes to a `SummaryWriter`, torch's or tensorboardX's, or to the launcher's event file."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer
        self._is_torchs = any(kind.__module__.startswith("torch.") for kind in type(writer).__mro__)
        self._takes_summaries = self._is_torchs or hasattr(type(writer), "add_summary")
        self._described: set[str] = set()

    def scalars(self, row: Mapping[str, float], step: int) -> None:
        if not self._described:
            # TensorBoard shows a run's first layout. Writing ours this late leaves that place to the user's own.
            gpu = _GPU if "gpu_allocated_mib" in row else {}
            self._writer.add_custom_scalars({"Memory": {**gpu, **_HOST}, "Graph and Functions": _GRAPH})
        if self._takes_summaries:
            # One event for the row costs half as much as one for each value.
            summary = Summary()
            for tag, figure in row.items():
                value = summary.value.add(tag=tags.PREFIX + tag, simple_value=figure)
                if tag not in self._described:
                    value.metadata.summary_description = tags.describe(tag)
                    value.metadata.plugin_data.plugin_name = "scalars"
            self._add_summary(summary, step)
        else:
            for tag, figure in row.items():
                self._writer.add_scalar(tags.PREFIX + tag, figure, step)
        self._described.update(row)

    def memory(self, memory: StepMemory, step: int) -> None:
        if not (charts := bar_charts(memory)):
            return
        picture = picture_of(charts)
        tag = f"{tags.PREFIX}step_memory"
        if self._takes_summaries:
            # add_image would convert, resize and compress it, at several times the cost.
            png = io.BytesIO()
            picture.save(png, "PNG", compress_level=1)
            summary = Summary()
            image = summary.value.add(tag=tag).image
            image.width, image.height = picture.size
            image.colorspace = _RGB
            image.encoded_image_string = png.getvalue()
            self._add_summary(summary, step)
        elif hasattr(self._writer, "add_image"):
            self._writer.add_image(tag, np.asarray(picture.convert("RGB")), step, dataformats="HWC")

    def text(self, diagnosis: str, step: int) -> None:
        # TensorBoard renders Markdown. Nothing in an indented block can end it, as a fence could be ended.
        self._writer.add_text(f"{tags.PREFIX}report", textwrap.indent(diagnosis, "    ", lambda _: True), step)
        self._writer.flush()

    def _add_summary(self, summary: Summary, step: int) -> None:
        writer = torch_private.event_writer(self._writer) if self._is_torchs else self._writer
        writer.add_summary(summary, step)
