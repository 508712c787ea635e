"""Does the monitor's cost grow faster than the job?

python -m benchmarks.scaling
"""

import logging
import statistics
import subprocess
import sys
import tempfile
import time
import warnings

import torch
from torch.utils.tensorboard import SummaryWriter

from gradleak import Watcher
from gradleak.measure import host

WINDOW = 1_000


def long_run(kind):
    """Prints the mean cost of a step around step 1,000 and step 100,000."""
    weight, total, kept, costs = torch.ones((), requires_grad=True), 0.0, [], []
    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer, Watcher(writer=writer) as watcher:
        for _ in range(100_000 + WINDOW):
            loss = (weight * 2).sin()
            if kind == "chained":
                loss = total = total + loss
            elif kind == "kept":
                kept.append(loss)
            start = time.perf_counter()
            watcher.step(loss)
            costs.append(time.perf_counter() - start)
    early, late = (statistics.mean(costs[first : first + WINDOW]) for first in (1_000, 100_000))
    found = ", ".join(finding.culprit for finding in watcher.report.findings)
    print(f"| {kind} | {1e6 * early:.0f} µs | {1e6 * late:.0f} µs | {late / early:.2f} | {found} |")


def own_memory(kind):
    """Prints what 100,000 steps take with the monitor beyond what they take without."""
    weight, kept = torch.ones((), requires_grad=True), []

    def run(step):
        before = (host.Heap().read() or 0) + host.python_bytes()
        for _ in range(100_000):
            loss = (weight * 2).sin()
            if kind == "kept":
                kept.append(loss)
            step(loss)
        return (host.Heap().read() or 0) + host.python_bytes() - before

    plain = run(lambda loss: None)
    with Watcher() as watcher:
        print(f"| {kind} | {(run(watcher.step) - plain) / 2**20:.1f} MiB |")


def wide_graph(nodes):
    """Prints the cost of counting one node."""
    weight, costs = torch.ones((), requires_grad=True), []
    for _ in range(5):
        with Watcher() as watcher:
            loss = torch.stack([weight * 2 for _ in range(int(nodes))]).sum()
            start = time.perf_counter()
            watcher.step(loss)
            costs.append(time.perf_counter() - start)
    print(f"| {int(nodes):,} | {1e6 * statistics.median(costs) / int(nodes):.2f} µs |")


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.gate = x.tanh()
        return ctx.gate


def longest_pause(kind):
    """Prints the longest step of the costliest diagnoses, beside 5 million objects."""
    weight, records, costs = torch.ones(1000, requires_grad=True), [[] for _ in range(5_000_000)], []

    def step():
        hidden = weight * 2
        if kind == "cycle off the loss":
            Gate.apply(hidden)
        else:
            hidden.grad_fn.register_prehook(lambda _: hidden)

    with Watcher(roots={"records": records}) as watcher:
        for _ in range(300):
            step()
            start = time.perf_counter()
            watcher.step()
            costs.append(time.perf_counter() - start)
    print(f"| {kind} | {max(costs):.2f} s | {', '.join(finding.culprit for finding in watcher.report.findings)} |")


TABLES = [
    (long_run, ("healthy", "chained", "kept"), ("Graph", "Step 1,000", "Step 100,000", "Ratio", "Findings")),
    (wide_graph, ("10000", "100000"), ("Nodes in one step", "Per node")),
    (own_memory, ("healthy", "kept"), ("Graph", "Monitor's own memory")),
    (longest_pause, ("cycle off the loss", "hook on a node"), ("Leak", "Longest pause", "Findings")),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if sys.argv[1:]:
        globals()[sys.argv[1]](sys.argv[2])
    else:
        for measure, cases, headings in TABLES:
            print(f"\n| {' | '.join(headings)} |\n{'|---' * len(headings)}|", flush=True)
            for case in cases:
                subprocess.run([sys.executable, "-m", "benchmarks.scaling", measure.__name__, case], check=True)
