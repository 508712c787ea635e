"""All that the monitor reads from the machine. A test passes its own readings in their place."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Callable

import torch

from gradleak.measure import capacity, gpu, host
from gradleak.measure.nvml import Nvml
from gradleak.measure.workers import Workers, read_workers


@dataclass
class Sensors:
    """For one run, which closes them."""

    resident: host.Resident = field(default_factory=host.Resident)
    heap: Callable[[], int | None] = field(default_factory=lambda: host.Heap().read)
    python_bytes: Callable[[], int | None] = host.python_bytes
    peak_rss: Callable[[], int] = host.peak_rss
    free_host_bytes: Callable[[], int] = capacity.free_host_bytes
    workers: Callable[[], Workers | None] = read_workers
    allocator: Callable[[torch.device], gpu.Allocator | None] = gpu.allocator_for
    nvml: Callable[[str], Nvml] = Nvml
