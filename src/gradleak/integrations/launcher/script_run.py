"""The session of one loop in a script that has no Trainer."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from gradleak.detect.progress import Progress
from gradleak.faults import Faults
from gradleak.heap.frames import roots_of_caller, users_locals_in
from gradleak.heap.roots import Roots
from gradleak.integrations.launcher.module_loops import ModuleLoops
from gradleak.integrations.plain.loop import PlainLoop
from gradleak.integrations.plain.ranks import is_from_a_collective
from gradleak.options import Options
from gradleak.sensors.gpu import started_device


class ScriptRun:
    def __init__(self, options: Options, phase: str, process_started: int, module_loops: ModuleLoops) -> None:
        self._faults = Faults()
        self._loop = _ScriptLoop(phase, process_started, module_loops)
        if options.on_leak == "stop":
            options = replace(options, on_leak="raise")  # There is no Trainer to stop.
        self.session = self._loop.start(options, self._faults, is_automatic=True)
        self._is_on_host = True

    def backward_starts(self, losses: object) -> None:
        if self._loop.group is not None:
            self._loop.group.backward_starts()
        for loss in losses if isinstance(losses, (list, tuple)) else (losses,):
            if isinstance(loss, Tensor):
                if self._is_on_host and not loss.is_cpu:
                    self._find_device(loss)
                self.session.see_loss(loss)

    def backward_failed(self, error: BaseException) -> None:
        """Raises LeakError if it failed because another rank has halted."""
        if is_from_a_collective(error):
            self.session.halt_if_another_rank_has()

    def see_module(self, module: torch.nn.Module) -> None:
        self._find_device(next(module.parameters(), None))

    def module_starts(self) -> None:
        """The step that the last such call began has ended."""
        if self._is_on_host:
            self._find_device(None)
        self.session.step()

    def _find_device(self, tensor: Tensor | None) -> None:
        device = started_device() if tensor is None or tensor.is_cpu else tensor.device
        if device.type != "cpu":
            self._is_on_host = False
            self.session.use(device)

    def report_error(self, error: BaseException) -> None:
        with self._loop.failed_with(error):
            self.session.report_error(error)

    def end_before_training(self) -> None:
        """A backward has come, so this loop was validation, or the forward pass of one long step."""
        self._loop.is_beside_training = True
        self.session.go_on()
        self.session.finish()

    def end(self, error: BaseException | None, is_beside_training: bool) -> None:
        self._loop.has_returned = True
        self._loop.is_beside_training = is_beside_training
        if error is None:
            self.session.finish()
            return
        with self._loop.failed_with(error):
            self.session.fail(error)


class _ScriptLoop(PlainLoop):
    def __init__(self, phase: str, process_started: int, module_loops: ModuleLoops) -> None:
        super().__init__(phase, {}, process_started)
        self._module_loops = module_loops
        self.is_beside_training = False
        # An evaluation has no optimizer whose state comes late, and may have only a few steps.
        self.warm_up_steps = 2 if phase == "training" else 1

    @property
    def has_backward(self) -> bool | None:
        """Module calls with no backward so far may be one long forward pass."""
        return True if self.phase == "training" else None

    def roots(self) -> Roots:
        return roots_of_caller(users_locals_in(self._error) if self._error else {})

    def update_progress(self, progress: Progress) -> None:
        progress.updates = progress.step
        progress.is_beside_training = self.is_beside_training
        # With no backward to tell old calls from new, each checkpoint that a loop has scored would count.
        if self.phase == "training":
            progress.models_in_use = self._module_loops.recently_called()
