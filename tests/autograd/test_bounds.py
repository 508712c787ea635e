"""The monitor's cost in memory and in nodes touched. Deep chains get a process each, as a failure is a segfault."""

import json
import sys

import pytest
import torch
from support import run_script

from gradleak import inspect_graph

# Freeing 50,000 nodes that Python has touched overflows a stack of 8 MiB.
CHAINS = {
    "one step": """
with Watcher() as watcher:
    total = weight
    for _ in range(200_000):
        total = -total
    watcher.step(total)
    assert inspect_graph(total).is_lower_bound
""",
    "a running total": """
with Watcher(patience=20, writer=SummaryWriter("logs"), log_every_n_steps=1) as watcher:
    total = weight
    for _ in range(300):
        for _ in range(500):
            total = -total
        watcher.step(total)
assert [one.culprit for one in watcher.report.findings] == ["total"], watcher.report
""",
    "a leak that starts past the cap": """
with Watcher(patience=20) as watcher:
    total = weight
    for _ in range(30):
        for _ in range(12_000):
            total = -total
        watcher.step(total)
assert [one.culprit for one in watcher.report.findings] == ["total"], watcher.report
""",
    "inspected on every step": """
total = weight
for _ in range(60_000):
    total = total + 1
    if _ % 500 == 0:
        inspect_graph(total)
""",
    "all states stacked": """
states = [weight]
for _ in range(100_000):
    states.append(states[-1] + 1)
total = torch.stack(states).sum()
del states
inspect_graph(total)
""",
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_deep_chain_can_be_watched_and_then_freed(name):
    script = f"""
import torch
from torch.utils.tensorboard import SummaryWriter
from gradleak import Watcher
from gradleak import inspect_graph
weight = torch.ones((), requires_grad=True)
{CHAINS[name]}
del total
print("freed", inspect_graph(weight * 2).nodes)
"""
    result = run_script(script)
    assert (result.returncode, result.stdout.strip()) == (0, "freed 2"), result.stderr


def test_a_wide_graph_is_counted_whole():
    weight = torch.ones((), requires_grad=True)
    summary = inspect_graph(torch.stack([weight * 2 for _ in range(30_000)]))
    assert summary.nodes == 30_002


@pytest.mark.parametrize("keep", ["None", "kept.append(loss)"])
def test_memory_and_report_stay_bounded_over_100000_steps(keep):
    script = f"""
import json, os, torch
from gradleak import Watcher, clock, session
from gradleak.sensors import host
session.Clock = clock.Clock  # Or the heap, which this fragments, would be read every few steps.
weight, kept = torch.ones((), requires_grad=True), []

def run(step):
    before = (host.Heap().read() or 0) + host.python_bytes()
    for _ in range(100_000):
        loss = weight * 2
        {keep}
        step(loss)
    return (host.Heap().read() or 0) + host.python_bytes() - before

plain = run(lambda loss: None)
with Watcher(dirpath="out") as watcher:
    watched = run(watcher.step)
print(json.dumps([watched - plain, os.path.getsize("out/report.json"), watcher.report.history["step"]]))
"""
    result = run_script(script)
    assert result.returncode == 0, result.stderr
    own_bytes, file_bytes, steps = json.loads(result.stdout)
    assert own_bytes < 10 * 2**20
    assert file_bytes < 100_000
    assert (steps[0], steps[-1], steps == sorted(set(steps))) == (1, 100_000, True)


DEEP_GRAPH = """
import os, threading, torch
from gradleak import Watcher

def train():
    weight = torch.ones((), requires_grad=True)
    with Watcher() as watcher:
        for _ in range(6):
            loss = weight
            for _ in range(9000):
                loss = loss * 1.0
            watcher.step(loss)
    print("finished", len(watcher.report.findings), flush=True)
"""


@pytest.mark.parametrize("kib", [256, 1024])
def test_a_deep_graph_on_a_thread_with_a_small_stack(kib):
    script = f"""{DEEP_GRAPH}
threading.stack_size({kib} * 1024)
thread = threading.Thread(target=train)
thread.start()
thread.join()
"""
    result = run_script(script)
    assert (result.returncode, result.stdout.strip()) == (0, "finished 0"), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_STACK")
def test_a_deep_graph_under_a_low_stack_limit():
    script = f"""{DEEP_GRAPH}
import resource
resource.setrlimit(resource.RLIMIT_STACK, (1024**2, 1024**2))
train()
"""
    result = run_script(script)
    assert (result.returncode, result.stdout.strip()) == (0, "finished 0"), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_deep_graph_in_a_process_that_a_thread_with_a_small_stack_has_forked():
    script = f"""{DEEP_GRAPH}
def fork():
    threading.stack_size(0)
    if not (child := os.fork()):
        train()
        os._exit(0)
    print(os.waitpid(child, 0)[1])

threading.stack_size(512 * 1024)
thread = threading.Thread(target=fork)
thread.start()
thread.join()
"""
    result = run_script(script)
    assert result.stdout.split() == ["finished", "0", "0"], result.stderr
