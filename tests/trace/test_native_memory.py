import ctypes
import mmap
import sqlite3
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from support import Job, SteadyClock, line_of, only, watch

from gradleak.detect.trends import Trends
from gradleak.explain.fixes import fix_for
from gradleak.explain.leak import Cause, Leak, MeasureFacts
from gradleak.sensors.host import Heap
from gradleak.trace import memray_lines
from gradleak.trace.native import NativeSearch

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not Heap().read(), reason="reads glibc's heap")
SIZE = 65_536


@pytest.fixture
def libc():
    library = ctypes.CDLL(None)
    library.malloc.restype, library.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return library


@pytest.fixture(autouse=True)
def _without_memray(monkeypatch, request):
    if "memray" not in request.node.name:
        monkeypatch.setattr(memray_lines, "is_installed", lambda: False)


def search(step, rate, clock=None, read=None, is_mapped=False):
    """Runs `step` under a search until that ends, and returns what it found."""
    native, count = NativeSearch(60, read or Heap().read, clock or SteadyClock()), 0
    native.ask(rate, 0, is_mapped)
    while native.is_busy:
        native.start()
        step(count := count + 1)
        if native.is_recording:
            native.pause()
            native.step_ended()
            native.resume()
    assert (sys.gettrace(), sys.getprofile(), tracemalloc.is_tracing()) == (None, None, False)
    return native.found


def test_a_run_gets_the_line_and_no_advice_about_shapes(libc):
    class Leaks(Job):
        def after(self, loss, hidden):
            libc.malloc(SIZE)

    finding = only(watch(Leaks(), 120))
    assert (finding.culprit, line_of(finding), finding.is_line_certain) == ("native memory", "libc.malloc(SIZE)", True)
    assert finding.bytes_per_step == pytest.approx(SIZE, rel=0.15)
    assert "pad" not in finding.fix


def test_tensors_arrays_and_freed_buffers_of_the_same_size_are_not_blamed(libc):
    def step(_):
        tensor = torch.ones(SIZE // 4)
        scratch = libc.malloc(SIZE)
        lost = libc.malloc(SIZE)
        array = np.ones(SIZE // 8)
        libc.free(scratch)
        return tensor, array, lost

    origin = search(step, SIZE).origin
    assert (origin.line.text, origin.is_certain) == ("lost = libc.malloc(SIZE)", True)


def test_a_leak_on_every_seventh_step(libc):
    def step(count):
        if count % 7 == 0:
            libc.malloc(7 * SIZE)

    assert search(step, SIZE).origin.line.text == "libc.malloc(7 * SIZE)"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there the trace itself moves the heap by more than a block")
def test_many_small_blocks(libc):
    def step(_):
        for _ in range(100):
            libc.malloc(104)

    assert search(step, 100 * 112).origin.line.text == "libc.malloc(104)"


def test_pages_that_are_mapped_outside_the_heap():
    def step(_):
        np.ones(SIZE)
        kept.append(mmap.mmap(-1, 16 * SIZE, flags=mmap.MAP_PRIVATE))

    kept = []
    assert search(step, 16 * SIZE, is_mapped=True).origin.line.text.startswith("kept.append(mmap.mmap(")


def test_two_lines_that_fit_are_both_shown_and_neither_is_certain(libc):
    def step(_):
        spare.append(libc.malloc(SIZE))
        libc.malloc(SIZE)
        libc.free(spare.pop())

    spare = []
    found = search(step, SIZE)
    assert {found.origin.line.text, found.other.line.text} == {"spare.append(libc.malloc(SIZE))", "libc.malloc(SIZE)"}
    assert not found.origin.is_certain


def test_a_leak_in_a_hook_of_backward(libc):
    def hook(grad):
        libc.malloc(SIZE)

    weight = torch.ones(SIZE // 4, requires_grad=True)
    weight.register_hook(hook)
    assert search(lambda _: weight.sin().exp().sum().backward(), SIZE).origin.line.text == "libc.malloc(SIZE)"


def test_a_call_into_a_library_that_keeps_what_it_is_given():
    database = sqlite3.connect(":memory:")
    database.execute("create table blobs(data)")

    def step(_):
        blob = bytes(SIZE)
        database.execute("insert into blobs values (?)", (blob,))

    assert search(step, SIZE).origin.line.text.startswith("database.execute(")


def test_an_array_whose_reference_count_is_leaked():
    def step(_):
        array = np.empty(SIZE // 8)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))

    assert search(step, SIZE).origin.line.text == "array = np.empty(SIZE // 8)"


@pytest.mark.parametrize("is_named_again", [False, True])
def test_a_copy_that_lives_until_the_next_step_leaves_no_doubt(libc, is_named_again):
    def convert():
        libc.malloc(SIZE)
        result = np.ones(SIZE // 8)
        return [result]

    def step(_):
        batch[:] = convert()
        if is_named_again:
            array = batch.pop()
            del array

    batch = []
    found = search(step, SIZE)
    assert (found.origin.line.text, found.origin.is_certain, found.other) == ("libc.malloc(SIZE)", True, None)


def test_steps_that_keep_nothing_get_no_line(libc):
    assert search(lambda _: libc.free(libc.malloc(SIZE)), SIZE) is None


def test_a_heap_that_is_slow_to_read_is_read_only_a_few_times(libc):
    class Slow(SteadyClock):
        def cpu(self):
            return len(readings) * 0.04

    def step(_):
        for _ in range(1000):
            libc.free(libc.malloc(SIZE))

    readings, read = [], Heap().read
    assert search(step, SIZE, Slow(), lambda: readings.append(1) or read()) is None
    assert len(readings) * 0.04 < 1


def test_memray_sees_a_leak_in_another_thread():
    pytest.importorskip("memray")
    database = sqlite3.connect(":memory:", check_same_thread=False)
    database.execute("create table blobs(data)")

    def insert():
        database.execute("insert into blobs values (zeroblob(65536))")

    def step(count):
        thread = threading.Thread(target=insert)
        thread.start()
        thread.join()

    origin = search(step, SIZE).origin
    assert (origin.line.text.startswith("database.execute("), origin.is_certain) == (True, True)


def test_memray_takes_no_single_block_for_a_leak():
    pytest.importorskip("memray")
    recording = memray_lines.MemrayRecording()
    try:
        block = bytes(10 * SIZE)
        assert recording.line(rate=len(block) / 10, steps=10) is None
    finally:
        recording.close()


@pytest.mark.parametrize(("sizes", "is_advised"), [((64, 64, 20), False), ((64, 48, 20), True)])
def test_padding_is_advised_only_where_batches_vary(sizes, is_advised):
    trends = Trends()
    for step, size in enumerate(sizes):
        trends.add(step, {"batch_elements": size})
    leak = Leak(Cause.NO_HOLDER, "host_growth", "", measures=MeasureFacts(batches_vary=trends.batches_vary()))
    assert (fix_for(leak).id == "pad_shapes") == is_advised


@pytest.mark.parametrize(("rate", "is_rising"), [(SIZE, True), (0, False)])
def test_the_steps_of_a_recording_neither_break_a_trend_nor_make_one(rate, is_rising):
    trends = Trends()
    for step in range(1, 131):
        sample = {"host_heap": rate * step + 5e6 * (step > 100)}
        if 100 < step < 128:
            trends.leave_out(sample, ["host_heap"])
        trends.add(step, sample)
    growth = trends.rising(50).get("host_heap")
    assert (growth and growth.rate) == (pytest.approx(SIZE, rel=0.35) if is_rising else None)
