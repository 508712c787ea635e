"""Compares the step of one plain loop alone, under Watcher and under `gradleak run`.

    python -m benchmarks.launcher [--rounds N]

Each loop gets a process of its own. Both monitors write a report and TensorBoard events.
"""

import argparse
import contextlib
import json
import platform
import statistics
import subprocess
import sys
import tempfile

import torch
from torch import nn

from benchmarks.turns import Turns, keep_to_one_core, run_in_turns, shift_heap

WAYS = ("alone", "Watcher", "gradleak run")
STEPS_PER_TURN = 10


def one_layer():
    return nn.Linear(16, 1), torch.randn(32, 16), 5000


def transformer():
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 4), torch.randn(8, 16, 64), 500


JOBS = {"one-layer": one_layer, "transformer": transformer}


def train(job, way, folder):
    # Loaded in every process, so that the turns time steps and not imports.
    from torch.utils.tensorboard import SummaryWriter

    from gradleak import Watcher

    shift_heap()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, batch, steps = JOBS[job]()
    optimizer, turns = torch.optim.SGD(model.parameters(), lr=1e-3), Turns()
    turns.take()
    watcher = Watcher(dirpath=folder, writer=SummaryWriter(folder)) if way == "Watcher" else None
    with watcher or contextlib.nullcontext():
        for step in range(1, steps + 1):
            loss = model(batch).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if watcher:
                watcher.step(loss)
            if step % STEPS_PER_TURN == 0:
                turns.end()
                turns.take()
    return turns.seconds / steps


def run_one(job, way):
    with tempfile.TemporaryDirectory() as folder:
        if way != "gradleak run":
            print(json.dumps(train(job, way, folder)))
            return
        target = ["-m", "benchmarks.launcher", job, "--one", "alone"]
        subprocess.run([sys.executable, "-m", "gradleak", "run", "--dir", folder, *target], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(JOBS)} (default: all)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    if options.one:
        run_one(options.jobs[0], options.one)
        return
    keep_to_one_core()
    print(f"{platform.machine()} CPU, one thread; torch {torch.__version__}, Python {platform.python_version()}\n")
    print("| Job | Way | Step | Added | Added, of the step |\n" + "|---" * 5 + "|")
    for job in options.jobs or JOBS:
        rounds = [run_in_turns(["benchmarks.launcher", job, "--one"], WAYS) for _ in range(options.rounds)]
        for way in WAYS:
            step = statistics.median(seconds[way] for seconds in rounds)
            added = statistics.median(seconds[way] - seconds["alone"] for seconds in rounds)
            shares = sorted(seconds[way] / seconds["alone"] - 1 for seconds in rounds)
            cost = " | " if way == "alone" else f"{1e6 * added:,.0f} µs | {shares[0]:.1%} to {shares[-1]:.1%}"
            print(f"| {job} | {way} | {1000 * step:.3f} ms | {cost} |", flush=True)


if __name__ == "__main__":
    main()
