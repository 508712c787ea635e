"""Times a look, holders() and why_alive() beside millions of objects, with objgraph and pytorch_memlab in the same run.

    python -m benchmarks.searches [MILLIONS ...]

Each heap gets a process of its own. Figures are medians of three.
"""

import contextlib
import gc
import io
import logging
import statistics
import subprocess
import sys
import time
import warnings
import weakref
from types import SimpleNamespace
from unittest import mock

import objgraph
import torch
from IPython.core.interactiveshell import InteractiveShell
from pytorch_memlab import MemReporter

import gradleak
from gradleak.engine.step import Engine

ROUNDS = 3
CELLS = 300
STEPS = 300
COLUMNS = ("Objects", "Longest look", "`holders()`", "`MemReporter`", "`why_alive()`", "`find_backref_chain`")


def seconds_of(action):
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            action()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_a_variable(step):
    kept = []
    for _ in range(STEPS):
        kept.append(step())


def in_a_comprehension(step):
    return len([step() for _ in range(STEPS)])


def in_cycles(step):
    gc.disable()
    for _ in range(STEPS):
        record = SimpleNamespace(value=step())
        record.itself = record
    gc.enable()


def deep_in_a_library(step):
    statistics.state = SimpleNamespace(logs=SimpleNamespace(by_name={"outputs": []}))
    for _ in range(STEPS):
        statistics.state.logs.by_name["outputs"].append(step())


def looks_of(leak):
    """The times of a leaking run's looks."""
    look, times, model = Engine._look, [], torch.nn.Linear(64, 1024)

    def timed(*arguments):
        start = time.perf_counter()
        outcome = look(*arguments)
        times.append(time.perf_counter() - start)
        return outcome

    def step():
        output = model(torch.ones(64, 64))
        watcher.step()
        return output

    with mock.patch.object(Engine, "_look", timed), gradleak.Watcher() as watcher:
        leak(step)
    culprits = [finding.culprit for finding in watcher.report.findings]
    assert culprits, leak.__name__
    assert leak is not in_a_variable or culprits == ["kept"], culprits
    vars(statistics).pop("state", None)
    gc.collect()
    return times


def longest_look():
    """Of four leaks, which between them need every search that a look can make."""
    leaks = in_a_variable, in_a_comprehension, in_cycles, deep_in_a_library
    return statistics.median(max(max(looks_of(leak)) for leak in leaks) for _ in range(ROUNDS))


def measure(millions):
    global records, registry
    records = [[number, number] for number in range(int(millions * 1e6))]
    registry = {"best": [torch.nn.Linear(64, 1024)]}
    model = weakref.ref(registry["best"][0])
    figures = (
        longest_look(),
        seconds_of(gradleak.holders),
        seconds_of(lambda: MemReporter().report()),
        seconds_of(lambda: gradleak.why_alive(model)),
        seconds_of(lambda: objgraph.find_backref_chain(model(), objgraph.is_proper_module)),
    )
    print(f"| {millions:g} million | {' | '.join(f'{figure:.2f} s' for figure in figures)} |", flush=True)


def added_to_a_cell():
    shell, added = InteractiveShell.instance(), []
    for _ in range(ROUNDS):
        alone = seconds_of(lambda: [shell.run_cell("x = 1") for _ in range(CELLS)])
        shell.run_line_magic("load_ext", "gradleak")
        added.append((seconds_of(lambda: [shell.run_cell("x = 1") for _ in range(CELLS)]) - alone) / CELLS)
        shell.run_line_magic("unload_ext", "gradleak")
    print(f"\nThe extension adds {1000 * min(added):.2f} to {1000 * max(added):.2f} ms to a cell that changes little.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    if sys.argv[1:2] == ["--one"]:
        measure(float(sys.argv[2]))
    else:
        print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|", flush=True)
        for millions in sys.argv[1:] or ("1", "5", "10"):
            subprocess.run([sys.executable, "-m", "benchmarks.searches", "--one", millions], check=True)
        added_to_a_cell()
