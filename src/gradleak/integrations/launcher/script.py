"""Finds the steps of a script that has no Trainer: its backward calls or, where it makes none, its module calls."""

from __future__ import annotations

import atexit
import multiprocessing.util
import os
import sys
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Callable

import torch
from torch.utils.data import get_worker_info

from gradleak import torch_private
from gradleak.errors import LeakError
from gradleak.faults import Faults
from gradleak.integrations.launcher.loaders import report_worker_failure, wait_for_a_dying_worker
from gradleak.integrations.launcher.module_loops import ModuleLoops
from gradleak.integrations.launcher.settings import Settings
from gradleak.step_lock import StepLock

if TYPE_CHECKING:
    from gradleak.integrations.launcher.script_run import ScriptRun

_BEFORE_OTHER_FINALIZERS = 1000
_WATCHING_WORKERS = "watching the loader's workers"
_BASE = "gradleak.integrations.base"
# A script may run out of memory on every other batch, and carry on. Explaining that gets this much of its time.
_SECONDS_FOR_EXPLAINING = 5.0
_SHARE_FOR_EXPLAINING = 0.02


@dataclass
class _Caught:
    """The errors that the script has printed since its last step. It keeps none of them, nor their frames."""

    run: ScriptRun
    last_error: tuple[int, str] | None = None
    """Its id and text, as one error may be printed several times on its way out."""
    out_of_memory_errors: int = 0


class Script:
    """It imports the monitor only at the first step, so a launcher or a loader worker that has torch pays little.

    The steps of all threads go to the same two sessions: one for training, and one for the evaluation in progress.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._faults = Faults()
        self._training: ScriptRun | None = None
        self._evaluation: ScriptRun | None = None
        self._inherited: list[ScriptRun | None] = []
        self._reset()
        atexit.register(self._at_exit)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        # A fork's copies of its parent's runs are never ended, and never freed either: their files are the parent's.
        self._inherited += self._training, self._evaluation
        self._training = self._evaluation = None
        self._options = self._settings.options
        self._lock = StepLock()
        self._loops = ModuleLoops()
        self._caught: _Caught | None = None
        self._recovered = 0
        self._process_started = time.time_ns()
        self._started = time.monotonic()
        self._spent_explaining = 0.0
        self._has_ended = False
        self._has_exit_hook = False

    def backward_starts(self, losses: object) -> bool:
        """False if this backward is no step."""
        # With `with_stack=True`, torch's profiler can also fail if the monitor's imports run under it.
        if not self._is_watching() or torch_private.is_being_traced():
            return False
        if self._caught is not None:
            self._lock.run(self._recover)
        if self._training is None:
            self._lock.run(self._start_training)
        if (run := self._training) is None:
            return False
        run.backward_starts(losses)
        return True

    def backward_ended(self) -> None:
        # Only now is it known whether that backward has used the evaluation's graphs.
        if self._evaluation is not None:
            self._lock.run(self._end_evaluation)
        self._loops.backward_ended()
        if (run := self._training) is not None:
            self._may_halt(run.session.step)

    def backward_failed(self, error: BaseException) -> None:
        if (run := self._training) is not None:
            self._may_halt(run.backward_failed, error)

    def module_starts(self, module: torch.nn.Module, call_site: int) -> None:
        steps = self._loops.steps_ended_by(module, call_site)
        if not steps:
            return
        if not self._is_watching() or torch_private.is_being_traced():
            self._loops.forget()
            return
        if self._caught is not None:
            self._lock.run(self._recover)
        if self._evaluation is None:
            self._lock.run(self._start_evaluation, module)
        if (run := self._evaluation) is not None:
            for _ in range(steps):
                self._may_halt(run.module_starts)

    def error_caught(self, error: Exception) -> None:
        """Whether it ends the run is not known yet, but only now can its frames be seen."""
        self._check_workers(error)
        if self._is_watching() and error.__traceback__ is not None and not isinstance(error, LeakError):
            self._lock.run(self._faults.attempt, "explaining the error", self._note_error, error)

    def _check_workers(self, error: BaseException | None) -> None:
        if isinstance(error, Exception):
            self._faults.run(_WATCHING_WORKERS, report_worker_failure, self._settings, error)

    def _is_watching(self) -> bool:
        """A Trainer's callback and a Watcher count the steps themselves."""
        is_taken = getattr(sys.modules.get(_BASE), "running", None)
        return not (self._has_ended or is_taken) and get_worker_info() is None

    def _end_evaluation(self) -> None:
        if (evaluation := self._evaluation) is not None:
            self._evaluation = None
            self._loops.loop_ended(evaluation.session.batches + 1)
            self._may_halt(evaluation.end_before_training)

    def _start_training(self) -> None:
        if self._training is None:
            self._training = self._start("training")

    def _start_evaluation(self, module: torch.nn.Module) -> None:
        try:
            run = self._evaluation or self._start("validation")
        except BaseException:
            # A handler that raises often would interrupt every new attempt, and the script would get nowhere.
            self._loops.put_off()
            raise
        if run is not None and run is not self._evaluation:
            run.session.unmeasured_batches = 1  # The step that this call begins.
            self._evaluation = run
            self._faults.run("finding the model's device", run.see_module, module)

    def _start(self, phase: str) -> ScriptRun | None:
        return self._faults.run("starting the monitor", self._new_run, phase)

    def _new_run(self, phase: str) -> ScriptRun:
        from gradleak.integrations.launcher.script_run import ScriptRun

        if not self._has_exit_hook:
            # Unlike `atexit`, this also runs in a process that multiprocessing forked.
            multiprocessing.util.Finalize(None, self._at_exit, exitpriority=_BEFORE_OTHER_FINALIZERS)
            # Exit hooks run last in, first out, and a later one may free a leak, as pyplot's closes its figures.
            # This is called just before them all. It refuses once the main thread has ended.
            with suppress(RuntimeError):
                vars(threading)["_register_atexit"](atexit.register, self._at_exit)
            self._has_exit_hook = True
        return ScriptRun(self._options, phase, self._process_started, self._loops)

    def _may_halt(self, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except LeakError:
            # A script that catches it stays watched, but a second halt would only land in its handler.
            self._options = replace(self._options, on_leak="warn")
            raise

    def _note_error(self, error: Exception) -> None:
        run = self._caught.run if self._caught else self._evaluation or self._training
        if run is None and not self._is_first_failure(error):
            return
        from gradleak.oom import is_out_of_memory
        from gradleak.session import failure_in

        cause = next(filter(is_out_of_memory, _chain(error)), None)
        if cause is None and not _reached_the_script(error):
            return
        caught = self._caught = self._caught or _Caught(run or self._new_run("training"))
        caught.run.session.caught_error = failure_in(cause or error)
        if cause is None or (id(cause), str(cause)) == caught.last_error:
            return
        caught.last_error = (id(cause), str(cause))
        caught.out_of_memory_errors += 1
        start = time.monotonic()
        if self._spent_explaining < _SECONDS_FOR_EXPLAINING + _SHARE_FOR_EXPLAINING * (start - self._started):
            caught.run.report_error(cause)
            self._spent_explaining += time.monotonic() - start

    def _is_first_failure(self, error: Exception) -> bool:
        """Most runs that do not fit run out of memory in their first forward pass, before any loop has shown."""
        base = sys.modules.get(_BASE)
        if base is not None and base.WatchedLoop.has_any_started:
            return False
        # Telling for sure takes imports, which a script should not pay for each error that it logs.
        words = " ".join(f"{type(link).__name__} {link}" for link in _chain(error)).lower()
        if "memory" not in words and "alloc" not in words:
            return False
        from gradleak.oom import is_out_of_memory

        return any(map(is_out_of_memory, _chain(error)))

    def _recover(self) -> None:
        """A step has followed the errors, so they did not end the run."""
        caught, self._caught = self._caught, None
        if caught is None:
            return
        session = caught.run.session
        session.caught_error = None
        self._recovered += caught.out_of_memory_errors
        session.recovered = self._recovered
        if session.report.error:
            session.go_on()
        if caught.run not in (self._training, self._evaluation):
            self._faults.attempt("ending the run", caught.run.end, None, False)

    def _at_exit(self) -> None:
        error = _last_error()
        try:
            if not self._has_ended:
                self._faults.run(_WATCHING_WORKERS, wait_for_a_dying_worker, error)
            self.end(error)
        finally:
            self._check_workers(error)

    def end(self, error: BaseException | None) -> None:
        """Writes the last reports. `error` is what has ended the script."""
        if self._has_ended:
            return
        if isinstance(error, Exception) and not (self._training or self._evaluation or self._caught):
            self.error_caught(error)
        self._has_ended = True
        self._end_runs(error)

    def _end_runs(self, error: BaseException | None) -> None:
        latest_first = [self._caught.run if self._caught else None, self._evaluation, self._training]
        runs = list(dict.fromkeys(filter(None, latest_first)))
        # The stack ends every run, even if a signal handler raises while it ends one.
        with ExitStack() as stack:
            for run in reversed(runs):
                # Any other error belongs to the loop that was running.
                own_error = error if run is runs[0] or isinstance(error, LeakError) else None
                is_beside_training = self._training not in (None, run)
                stack.callback(self._faults.attempt, "ending the run", run.end, own_error, is_beside_training)
        self._training = self._evaluation = self._caught = None


def _last_error() -> BaseException | None:
    """The error that is ending the process."""
    # Before Python 3.12.4, multiprocessing runs the exit hooks first, and prints the error after them.
    _, error, trace = sys.exc_info()
    if trace is not None and trace.tb_frame.f_globals.get("__name__") == "multiprocessing.process":
        return error
    return getattr(sys, "last_value", None)


def _chain(error: BaseException) -> list[BaseException]:
    """A wrapper may raise an error of its own from the real one."""
    links = [error]
    while (cause := links[-1].__cause__) is not None and len(links) < 8:
        links.append(cause)
    return links


def _reached_the_script(error: BaseException) -> bool:
    """Libraries also format errors that they handle themselves, as Dynamo does at a graph break."""
    from gradleak.heap.user_code import is_library_file

    return not all(is_library_file(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))
