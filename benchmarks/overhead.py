"""Compares no callback, LeakMonitor, DeviceStatsMonitor and a gc scan, on the same jobs in one run.

    python -m benchmarks.overhead [JOB ...] [--rounds N] [--baseline SRC]

Each fit gets a process of its own, so every one pays for its start-up.
"""

import argparse
import gc
import json
import logging
import os
import platform
import statistics
import sys
import tempfile
import time
import warnings
from time import perf_counter

import lightning as L
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor

from benchmarks.jobs import JOBS
from benchmarks.turns import Turns, keep_to_one_core, run_in_turns, shift_heap

# The scan costs the same on every step, and too much to sit through.
SCANNED_STEPS = 10
# The work that a run has only once is done by this step.
START_UP_STEPS = 8


class GcScan(L.Callback):
    """The usual do-it-yourself check."""

    def on_train_batch_end(self, trainer, *_):
        count = sum(issubclass(type(obj), torch.Tensor) for obj in gc.get_objects())
        trainer.logger.log_metrics({"tensors": count}, trainer.global_step)


def leak_monitor(source=None):
    sys.path[:0] = [source] if source else []
    from gradleak import LeakMonitor

    return LeakMonitor()


CALLBACKS = {
    "none": None,
    "none again": None,  # Two processes that do the same differ too. This shows by how much.
    "LeakMonitor": leak_monitor,
    "baseline": lambda: leak_monitor(os.environ["BASELINE_SOURCE"]),
    "DeviceStatsMonitor": DeviceStatsMonitor,
    "gc scan": GcScan,
}


def time_hooks(callback):
    """Returns a list that holds the total seconds inside the callback's own hooks, and the longest call."""
    clock = [0.0, 0.0]

    def timed(hook):
        def call(*args, **kwargs):
            start = perf_counter()
            hook(*args, **kwargs)
            spent = perf_counter() - start
            clock[0] += spent
            if spent > clock[1]:
                clock[1] = spent

        return call

    own = (kind for kind in type(callback).__mro__ if kind.__name__ not in ("Callback", "object"))
    for name in {name for kind in own for name in vars(kind)}:
        if name.startswith("on_") or name in ("setup", "teardown"):
            setattr(callback, name, timed(getattr(callback, name)))
    return clock


def fit(job_name, callback_name):
    shift_heap()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    job, kind = JOBS[job_name](), CALLBACKS[callback_name]
    callback = kind and kind()
    clock = time_hooks(callback) if callback else [0.0, 0.0]
    steps = SCANNED_STEPS if kind is GcScan else job.steps
    turns, start_up = Turns(), [0.0]
    # The monitor paces itself by the clock, and would take the other processes' turns for slow steps.
    time.perf_counter = turns.now

    def change_turn(*_):
        if job.global_step % job.steps_per_turn == 0:
            turns.end()
            turns.take()
        if job.global_step == START_UP_STEPS:
            start_up[0] = clock[0]

    job.on_train_batch_start = change_turn
    with tempfile.TemporaryDirectory() as folder:
        trainer = L.Trainer(
            callbacks=[callback] if callback else [],
            max_steps=steps,
            log_every_n_steps=job.log_every_n_steps,
            default_root_dir=folder,
            devices=1,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        turns.take()
        trainer.fit(job)
        turns.end()
    findings = [finding.culprit for finding in callback.report.findings] if hasattr(callback, "report") else []
    return {
        "step": turns.seconds / steps,
        "hooks": clock[0] / steps,
        "start-up": start_up[0],
        "later": (clock[0] - start_up[0]) / (steps - START_UP_STEPS),
        "pause": clock[1],
        "findings": findings,
    }


def fit_in_turns(job_name, names):
    return run_in_turns(["benchmarks.overhead", job_name, "--one"], names)


def spread(shares):
    """The mean, its standard error and the range."""
    percents = sorted(100 * share for share in shares)
    if not percents:
        return ""
    mean = f"{statistics.mean(percents):.2f}%"
    if len(percents) == 1:
        return mean
    error = statistics.stdev(percents) / len(percents) ** 0.5
    return f"{mean} ± {error:.2f} ({percents[0]:.2f} to {percents[-1]:.2f})"


def compare(job_name, rounds, names):
    paired = [name for name in names if name != "gc scan"]
    rows = [fit_in_turns(job_name, paired) for _ in range(rounds)]
    runs = {name: [row[name] for row in rows] for name in paired}
    if "gc scan" in names:
        runs["gc scan"] = [fit_in_turns(job_name, ["gc scan"])["gc scan"]]
    for name, results in runs.items():
        step = statistics.median(run["step"] for run in results)
        cells = [job_name, name, f"{1000 * step:.2f} ms", "", "", "", "", "", ""]
        if name != "none":
            cells[3:] = (
                f"{1e3 * statistics.median(run['start-up'] for run in results):,.0f} ms",
                f"{1e6 * statistics.median(run['later'] for run in results):,.0f} µs",
                spread(run["hooks"] / (run["step"] - run["hooks"]) for run in results),
                spread(run["step"] / plain["step"] - 1 for run, plain in zip(results, runs.get("none", ()))),
                f"{1000 * max(run['pause'] for run in results):,.0f} ms",
                ", ".join(sorted({culprit for run in results for culprit in run["findings"]})),
            )
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    others = [name for name in CALLBACKS if name not in ("none", "baseline")]
    parser.add_argument("--callbacks", nargs="+", choices=others, default=others)
    parser.add_argument("--baseline", metavar="SRC", help="also time the LeakMonitor in another checkout's src folder")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    if options.one:
        print(json.dumps(fit(options.jobs[0], options.one)))
        return
    if options.baseline:
        os.environ["BASELINE_SOURCE"] = os.path.abspath(options.baseline)
        options.callbacks = [*options.callbacks, "baseline"]
    keep_to_one_core()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU, one thread"
    print(f"{device}; torch {torch.__version__}, Lightning {L.__version__}, Python {platform.python_version()}\n")
    print("| Job | Callback | Step | Start-up | A later step | In hooks | End to end | Longest pause | Findings |")
    print("|---" * 9 + "|")
    for name in options.jobs or JOBS:
        if JOBS[name].leaks:
            compare(name, 1, ["none", "LeakMonitor"])  # 10,000 steps are too long to repeat.
        else:
            compare(name, options.rounds, ["none", *options.callbacks])


if __name__ == "__main__":
    main()
