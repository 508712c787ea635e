"""Looking at the heap must not disturb the run. Each test provokes what once went wrong."""

import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import only, run_script

import gradleak
from gradleak import Watcher
from gradleak.heap import collector
from gradleak.heap.gradients import grad_of


def test_a_thread_that_fills_tuples_survives_every_listing():
    """CPython raises SystemError in a thread whose unfinished tuple has a second reference."""
    tensor, errors, is_done = torch.ones(1), [], threading.Event()

    def items():
        for _ in range(30):
            yield tensor
            is_done.wait(0.0001)

    def fill():
        try:
            while not is_done.is_set():
                tuple(items())
        except SystemError as error:
            errors.append(error)

    thread = threading.Thread(target=fill)
    thread.start()
    try:
        for _ in range(40):
            with collector.collector_paused():
                listings = collector.all_tensors(), collector.referrers([tensor]), collector.young_garbage()
                is_done.wait(0.005)
            del listings
        gradleak.holders()
    finally:
        is_done.set()
        thread.join()
    assert errors == []


CLEARS_GRADIENTS = """
import threading, time, torch
from gradleak.heap.gradients import grad_of

weight, sizes = torch.zeros(512, 512, requires_grad=True), set()

def read():
    for _ in range(3000):
        gradient = grad_of(weight)
        sizes.add(0 if gradient is None else gradient.untyped_storage().nbytes())
        del gradient
        time.sleep(0)

thread = threading.Thread(target=read)
thread.start()
while thread.is_alive():
    weight.grad = torch.ones(512, 512)
    time.sleep(0)
    weight.grad = None
print(max(sizes))
"""


def test_a_gradient_is_not_read_while_another_thread_clears_it():
    result = run_script(CLEARS_GRADIENTS)
    assert (result.returncode, result.stdout) == (0, f"{4 * 512 * 512}\n"), result.stderr


def test_reading_a_gradient_keeps_nothing_alive():
    weight = torch.ones(1, requires_grad=True)
    weight.grad = torch.ones(1)
    references = weakref.ref(weight), weakref.ref(weight.grad)
    with collector.collector_paused():
        assert grad_of(weight) is weight.grad
        del weight
        assert [reference() for reference in references] == [None, None]


SMALL_STACK = """
import threading, torch
from gradleak import Watcher

def train():
    weight, total = torch.ones((), requires_grad=True), 0
    with Watcher(patience=10) as watcher:
        for _ in range(3000):
            total = total + weight * 2
            watcher.step(total)
    del total
    print(watcher.report.findings[0].culprit)

threading.stack_size(512 * 1024)
thread = threading.Thread(target=train)
thread.start()
thread.join()
"""


def test_a_long_chain_that_was_walked_is_freed_on_a_small_stack():
    result = run_script(SMALL_STACK)
    assert (result.returncode, result.stdout) == (0, "total\n"), result.stderr


def test_steps_may_come_from_a_pool():
    model, kept = torch.nn.Linear(8, 4096), []

    def work():
        for _ in range(60):
            with torch.no_grad():
                kept.append(model(torch.ones(8, 8)))
            watcher.step()

    with Watcher(patience=20) as watcher, ThreadPoolExecutor(3) as pool:
        for future in [pool.submit(work) for _ in range(3)]:
            future.result()
    assert (watcher.report.steps, only(watcher.report).culprit) == (180, "kept")


def test_no_metaclass_is_asked_to_hash_or_compare():
    calls = []

    class Nosy(type):
        def __hash__(cls):
            calls.append("hash")
            return 0

        def __eq__(cls, other):
            calls.append("eq")
            return cls is other

    class Record(metaclass=Nosy):
        def __init__(self):
            self.values = torch.ones(10_000)

    kept = []
    with Watcher(patience=10) as watcher:
        for _ in range(40):
            kept.append(Record())
            watcher.step()
    gradleak.holders()
    assert (only(watcher.report).culprit, calls) == ("kept", [])


def test_a_kept_locals_stays_as_it_was():
    kept = []
    settings = locals()
    with Watcher(patience=10) as watcher:
        for _ in range(40):
            kept.append(torch.ones(10_000))
            watcher.step()
    names = set(settings)
    assert (names, only(watcher.report).culprit) == ({"kept"}, "kept")


def test_young_garbage_leaves_a_data_sets_items_alone():
    """Touching them would copy every page that the process shares with its loader workers."""
    resource = pytest.importorskip("resource")
    gc.disable()
    records = [bytes([number % 256]) * 4096 for number in range(5000)]
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os._exit(len(os.read(reader, 1)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    collector.young_garbage()
    copied = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    gc.enable()
    os.write(writer, b"x")
    os.waitpid(child, 0)
    assert copied < len(records) / 2


def test_a_search_for_unnamed_lists_keeps_no_tuple_that_another_thread_is_filling(monkeypatch):
    monkeypatch.setattr(collector, "_MOST_RECENT_OBJECTS", 5)
    monkeypatch.setattr(collector, "_MOST_FOR_ONE_OBJECT", 5)
    is_done = threading.Event()

    def fill():
        while not is_done.is_set():
            tuple([] for _ in range(300))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        filling = pool.submit(fill)
        try:
            for _ in range(300):
                collector.recent_lists().clear()
                collector.with_identity(id(is_done), list)
        finally:
            is_done.set()
            sys.setswitchinterval(interval)
    assert filling.exception() is None
