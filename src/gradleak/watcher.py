"""Watcher: the monitor for plain PyTorch and Fabric loops."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
import torch.distributed
from torch import Tensor

from gradleak.diagnose.census import Roots
from gradleak.diagnose.frames import calling_frames, locals_of
from gradleak.diagnose.out_of_memory import is_out_of_memory
from gradleak.diagnose.source import Running
from gradleak.engine import Engine
from gradleak.errors import LeakError
from gradleak.faults import Faults
from gradleak.measure.gpu import started_device
from gradleak.options import Options, optional_whole_number, refuse
from gradleak.report.feed import Feed
from gradleak.report.finding import calls_for_action
from gradleak.report.publisher import Publisher
from gradleak.report.report import Report
from gradleak.report.store import Store
from gradleak.report.tensorboard import Board

_LOG_EVERY = 50
_STEP = "watching a step"


class Watcher:
    """Watches any training loop. It takes LeakMonitor's options, and makes no collective: each rank is on its own.

    Args:
        on_leak: "warn" or "raise". There is no Trainer to stop.
        log_every_n_steps: How often to log to `writer`. None is every 50 steps.
        dirpath: Where `report.json` goes. None writes no file.
        roots: Names and objects that the census starts from, besides the caller's locals and your globals.
        writer: A `SummaryWriter`.
        total_steps: The length of the run, for the default budget. None counts as endless.

    Raises:
        ValueError: If an argument is not allowed.

    Example::

        with Watcher(on_leak="raise", roots={"model": model}) as watcher:
            for batch in loader:
                loss = model(batch)
                loss.backward()
                watcher.step(loss)
    """

    def __init__(
        self,
        *,
        on_leak: Literal["warn", "raise"] = "warn",
        patience: int = 100,
        max_growth: int | float | str | None = None,
        ignore: str | Sequence[str] = (),
        repair: bool = False,
        log_every_n_steps: int | None = None,
        dirpath: str | os.PathLike[str] | None = None,
        roots: Mapping[str, object] | None = None,
        writer: Any = None,
        total_steps: int | None = None,
    ) -> None:
        self._options = Options.checked(
            ("warn", "raise"),
            on_leak=on_leak,
            patience=patience,
            max_growth=max_growth,
            ignore=ignore,
            repair=repair,
            log_every_n_steps=log_every_n_steps,
            dirpath=dirpath,
        )
        if roots is not None and not (isinstance(roots, Mapping) and all(isinstance(name, str) for name in roots)):
            refuse("roots", roots, "None, or a dict of names and objects such as {'model': model}")
        if writer is not None and not hasattr(writer, "add_scalar"):
            refuse("writer", writer, "None, or a SummaryWriter")
        self._roots, self._writer = roots or {}, writer
        self._total_steps = optional_whole_number("total_steps", total_steps) or math.inf
        self._is_open = False
        self._engine: Engine | None = None
        self.report = Report()
        """The findings of the current `with` block, or of the last one."""

    def __enter__(self) -> Watcher:
        if self._is_open:
            raise RuntimeError("This Watcher is already open. Use one `with` block at a time.")
        options, faults = self._options, Faults()
        store = Store(options.dirpath) if options.dirpath else None
        self._publisher = Publisher(options.on_leak, store, [Board(self._writer)] if self._writer else [], faults)
        self._faults, self._is_open, self.report = faults, True, Report()
        self._engine = faults.run("starting the monitor", Engine, options, torch.device("cpu"), self._all_roots, faults)
        if self._engine is not None:
            self._feed = Feed(self._engine.history)
        return self

    def step(self, loss: Tensor | None = None) -> None:
        """Call it once a step, after backward. Without `loss`, the nodes of the step's graph are not counted."""
        if not self._is_open:
            raise RuntimeError("Watcher.step() must be called inside `with Watcher(...) as watcher:`.")
        if loss is not None and not isinstance(loss, Tensor):
            refuse("loss", loss, "the loss tensor, or None")
        if (engine := self._engine) is None:
            return
        self._faults.run(_STEP, self._step, engine, loss)
        if engine.docket.has_news:
            self._publish(engine, is_last=False)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        engine, self._engine, self._is_open = self._engine, None, False
        if engine is None:
            return
        try:
            if error is None and not self.report.halted:
                self._faults.run(_STEP, engine.finish)
                self._publish(engine, is_last=True)
            elif error is not None and not self.report.halted:
                self._faults.attempt("reporting on the failed run", self._report_failure, engine, error)
        finally:
            engine.close()

    def _all_roots(self) -> Roots:
        frames = list(calling_frames())
        variables = {name: value for frame in reversed(frames) for name, value in locals_of(frame).items()}
        running = tuple(Running(frame.f_code.co_filename, frame.f_code.co_name, frame.f_lineno) for frame in frames)
        return Roots(
            self._roots,
            variables=variables,
            running=running,
            modules=(str(frames[0].f_globals.get("__name__")),) if frames else (),
        )

    def _step(self, engine: Engine, loss: Tensor | None) -> None:
        progress, sampler = engine.progress, engine.sampler
        if sampler.memory.device == "cpu":
            device = started_device() if loss is None else loss.device
            if device.type != "cpu":
                sampler.use(device)
        position = progress.step
        progress.updates, progress.steps_left = position + 1, self._total_steps - position - 1
        is_logged = self._writer is not None and (position + 1) % (self._options.log_every_n_steps or _LOG_EVERY) == 0
        if loss is not None:
            sampler.see_loss(loss, is_logged)
        if is_logged:
            self._feed.add(position + 1, engine.step(None, position, is_logged))
            self._publisher.chart(self._feed.take().values())
        elif not engine.repeats(position):
            engine.step(None, position, is_logged)

    def _publish(self, engine: Engine, is_last: bool) -> None:
        self._gather(engine)
        self.report.halted = self._options.on_leak == "raise" and any(map(calls_for_action, self.report.findings))
        self._save(engine, with_last_steps=self.report.halted or (is_last and not self._feed.last_step))
        self._publisher.announce(self.report)
        if self.report.halted:
            raise LeakError(self.report)
        if is_last:
            self._publisher.conclude(self.report)

    def _report_failure(self, engine: Engine, error: BaseException) -> None:
        explained = engine.explain_out_of_memory(error) if is_out_of_memory(error) else ()
        self._gather(engine)
        self.report.out_of_memory = explained
        self._save(engine, with_last_steps=True)
        if explained:
            self._publisher.announce(self.report)
            self._publisher.conclude(self.report)

    def _gather(self, engine: Engine) -> None:
        engine.docket.has_news = False
        findings = [replace(finding, ranks=(_rank(),)) for finding in engine.docket.findings()]
        self.report = Report(findings, steps=engine.progress.step, history=engine.history.columns())

    def _save(self, engine: Engine, with_last_steps: bool) -> None:
        if with_last_steps:
            self._feed.catch_up()
            self._publisher.chart(self._feed.take().values())
        self._publisher.save(self.report, max(0, engine.progress.step - 1), _rank())


def _rank() -> int:
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_distributed else 0
