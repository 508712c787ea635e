"""Explanations of real out-of-memory errors on the host, under a limit on the address space as `ulimit -v` sets it.

Each remedy is applied, and its estimate is checked. tests/cuda/ has the causes that only a GPU can have.
"""

import contextlib
import ctypes
import gc
import sys
import weakref

import psutil
import pytest
import torch
from oom_jobs import MIB, Model, number_in, size_in, text_of, train
from support import Job, Validated, needs_saved_tensors, trainer_for
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader

from gradleak import LeakMonitor, Report, Watcher
from gradleak.engine.step import Engine
from gradleak.oom import is_out_of_memory, post_mortem, was_on_gpu
from gradleak.oom.message import figures_in
from gradleak.oom.step import meter
from gradleak.trace import tracer

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
_M_MMAP_THRESHOLD = -3


@contextlib.contextmanager
def room_of(mib):
    # glibc would otherwise keep freed tensors mapped, and a second run would have more room than the first.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 64 * 1024)
    libc.malloc.restype = ctypes.c_void_p
    # A BLAS takes its buffers at its first large product, and OpenBLAS tries for ever if it cannot have them.
    torch.ones(600, 512) @ torch.ones(512, 512)
    gc.collect()
    before, mapped = resource.getrlimit(resource.RLIMIT_AS), psutil.Process().memory_info().vms
    try:
        # The holes in the heap are room too, and their size depends on what ran before. So they are filled.
        resource.setrlimit(resource.RLIMIT_AS, (mapped, before[1]))
        while libc.malloc(128 * 1024):
            pass
        resource.setrlimit(resource.RLIMIT_AS, (mapped + mib * MIB, before[1]))
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def within(mib, *arguments, **options):
    with room_of(mib):
        return train(*arguments, **options)


def activations(model, shape, **options):
    return train(model, [shape], **options).memory.parts["activations"]


@needs_saved_tensors
def test_a_long_batch_is_named_with_its_line_and_each_remedy_works():
    report = within(70, Model(), [(8, 32)] * 8 + [(8, 320)])
    assert report.out_of_memory[0] == (
        "Cause: this batch is larger than usual: tokens [8, 320], where the usual is [8, 32]."
    )
    text = text_of(report)
    assert "A request for 12.5 MiB on the host failed in module blocks." in text
    assert "weights = (query @ key.mT).softmax(-1)" in text
    assert size_in(report, "moment: {} activations") > 30 * MIB

    length, size = number_in(report, r"longer than (\d+) on axis 1"), number_in(report, r"batch size of (\d+)")
    assert not within(70, Model(), [(8, length), (size, 320)]).out_of_memory
    assert within(70, Model(), [(8, int(1.4 * length))]).out_of_memory
    assert within(70, Model(), [(2 * size, 320)]).out_of_memory
    whole, kept = activations(Model(), (8, 320)), activations(Model(checkpoints=True), (8, 320))
    # Backward brings back one of the six blocks at a time.
    assert size_in(report, r"each Block of blocks \S+ saves about {}") == pytest.approx((whole - kept) * 5 / 6, rel=0.1)


@needs_saved_tensors
def test_a_first_step_that_is_too_large_is_foreseen_from_the_blocks_that_ran():
    report = within(60, Model(), [(64, 96)])
    assert report.out_of_memory[0].startswith("Cause: the first step never fitted, with input [64, 96].")
    size = number_in(report, r"batch size of (\d+) in place of 64")
    assert not within(60, Model(), [(size, 96)] * 2).out_of_memory
    assert within(60, Model(), [(2 * size, 96)]).out_of_memory
    assert not within(60, Model(checkpoints=True), [(64, 96)]).out_of_memory
    saved = activations(Model(), (64, 96)) - activations(Model(), (64, 96), autocast=True)
    assert size_in(report, r"mixed precision .*? saves about {}") == pytest.approx(saved, rel=0.15)


@needs_saved_tensors
def test_a_first_step_that_could_not_be_traced_is_foreseen_from_its_weights(monkeypatch):
    traced = within(60, Model(), [(64, 96)])
    monkeypatch.setattr(meter, "_FIRST_STEP_CALLS", 0)
    monkeypatch.setattr(tracer, "_EVENTS_PER_CHECK", 1)
    untraced = within(60, Model(), [(64, 96)])
    for pattern in ("needs about {} more", r"each Block of blocks \S+ saves about {}"):
        assert size_in(untraced, pattern) == pytest.approx(size_in(traced, pattern), rel=0.2)


@needs_saved_tensors
def test_a_step_that_fails_in_its_first_layers_gets_no_promise():
    report = within(40, Model(), [(512, 128)])
    assert report.cause.facts["is_extrapolated"]
    # Later layers may save far less than the first, so the figure is no lower bound.
    assert "at least" not in text_of(report)
    assert " or less in place of 512" in text_of(report)


def test_a_request_before_any_step_is_not_blamed_on_a_batch():
    model = Model()
    with room_of(50), contextlib.suppress(RuntimeError), Watcher() as watcher:
        model(torch.ones(MIB, 100))
    facts = watcher.report.cause.facts
    assert (facts["is_before_any_step"], facts["lacking"], facts["remedies"]) == (True, None, [])


@needs_saved_tensors
def test_a_larger_batch_in_an_evaluation_that_builds_graphs_is_told_no_grad():
    def evaluate(step):
        if step == 6:
            model.eval()
            model(torch.ones(160, 32))

    report = within(40, model := Model(), [(8, 32)] * 8, before_step=evaluate)
    assert (report.cause.kind, report.cause.facts["remedies"][0]["id"]) == ("graphs_in_evaluation", "no_grad")


def test_a_holder_in_a_function_that_the_error_has_ended_is_not_called_released():
    def loop(watcher):
        outputs = []
        while True:
            outputs.append(torch.ones(MIB // 4))
            watcher.step()

    with room_of(200), contextlib.suppress(RuntimeError), Watcher() as watcher:
        loop(watcher)
    report = watcher.report
    assert (report.released, report.cause.facts["leak"]["finding"]["culprit"]) == ([], "outputs"), str(report)


@needs_saved_tensors
def test_a_flat_sequential_is_told_its_segments():
    class Segmented(nn.Sequential):
        def forward(self, x):
            return checkpoint_sequential(list(self), segments, x, use_reentrant=False)

    layers = [layer for _ in range(18) for layer in (nn.Linear(16, 16), nn.GELU())]
    report = within(50, nn.Sequential(*layers), [(32768, 16)])
    segments = number_in(report, r"checkpoint_sequential, in (\d+) segments")
    saved = activations(nn.Sequential(*layers), (32768, 16)) - activations(Segmented(*layers), (32768, 16))
    assert size_in(report, "segments: saves about {}") == pytest.approx(saved, rel=0.1)
    assert not within(50, Segmented(*layers), [(32768, 16)]).out_of_memory


@pytest.mark.parametrize(("room", "rows", "steps"), [(50, 4, 0), (92, 1000, 1)])
def test_the_optimizers_state_never_fitted(room, rows, steps):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24)))
    report = within(room, model, [(rows, 512)] * 2, torch.optim.Adam(model.parameters()))
    assert (report.steps, "optimizer" in report.out_of_memory[0]) == (steps, True), str(report)
    assert size_in(report, "the state of Adam, {}") == pytest.approx(48 * MIB, rel=0.01)
    model.zero_grad()
    assert not within(room, model, [(rows, 512)] * 2).out_of_memory
    assert steps or size_in(report, "plain SGD: saves about {}") == pytest.approx(48 * MIB, rel=0.01)


@needs_saved_tensors
@pytest.mark.parametrize("has_no_grad", [False, True])
def test_a_validation_that_builds_graphs(has_no_grad):
    model, losses = Model(), []
    each = activations(model, (8, 64))
    with room_of(60), contextlib.suppress(RuntimeError), Watcher() as watcher:
        for _ in range(3):
            model(torch.ones(8, 64)).backward()
            watcher.step()
        model.eval()
        with torch.set_grad_enabled(not has_no_grad):
            for _ in range(20):
                losses.append(model(torch.ones(8, 64)))
    assert bool(watcher.report.out_of_memory) != has_no_grad
    if not has_no_grad:
        assert watcher.report.out_of_memory[0].startswith("Cause: evaluation never fitted, as it builds graphs.")
        batches = size_in(watcher.report, r"no_grad.*? saves about {}") / each
        assert 4 < batches == pytest.approx(len(losses) + 0.5, abs=0.6)


def fit(job, mib, loader=None, **options):
    monitor = LeakMonitor()
    with room_of(mib), pytest.raises(RuntimeError, match="allocate"):
        trainer_for(monitor, num_sanity_val_steps=0, **options).fit(job, loader)
    assert Report.load("gradleak/report.json") == monitor.report
    return monitor.report


def test_lightning_names_the_batch_even_when_backward_fails():
    class Squares(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + 0)
        backward = staticmethod(lambda ctx, grad: grad + (grad @ grad.T).mean())

    class Keyed(Job):
        def training_step(self, batch, batch_idx):
            return Squares.apply(self.encoder(batch["x"])).sum()

    data = [{"x": torch.ones(rows, 16), "id": torch.ones(1)} for rows in (30, 32, 34, 32, 5000)]
    report = fit(Keyed(), 70, DataLoader(data, batch_size=None))
    assert "batch['x'] [5000, 16], where the usual is [32, 16]" in report.out_of_memory[0]
    assert "failed in backward" in text_of(report)


def test_a_validation_step_that_is_too_large_is_not_put_down_to_training():
    class Wide(Validated):
        def validation_step(self, batch, batch_idx):
            self.encoder(batch.repeat(4000, 1))

    report = fit(Wide(), 60)
    assert report.out_of_memory[0].startswith("Cause: a step of validation never fitted")
    assert "Checkpoint" not in text_of(report)


@pytest.mark.parametrize("mib_a_step", [2, 20])
def test_a_leak_comes_first_however_fast_it_is(mib_a_step):
    class Keeps(Job):
        def after(self, loss, hidden):
            self.kept.append(torch.ones(mib_a_step * MIB // 4))

    report = fit(Keeps(), 90)
    assert report.out_of_memory[0].startswith("Cause: a leak."), str(report)
    assert "pl_module.kept" in text_of(report)
    assert "batch size" not in text_of(report)


def test_a_look_that_comes_when_no_room_is_left_still_names_the_holder(monkeypatch):
    look, kept = Engine._look, []

    def look_with_no_room(*arguments):
        with room_of(0):
            return look(*arguments)

    monkeypatch.setattr(Engine, "_look", look_with_no_room)
    with Watcher(patience=20, roots={"kept": kept}) as watcher:
        for _ in range(40):
            kept.append([torch.ones(MIB // 16), *([] for _ in range(300))])
            watcher.step()
    # `room_of` itself leaks what it fills the heap's holes with, which may be a second finding.
    assert "kept" in [finding.culprit for finding in watcher.report.findings]


def test_a_small_leak_is_not_blamed_for_a_large_batch():
    kept = []
    report = within(60, Model(), [(2, 8)] * 30 + [(2, 2000)], before_step=lambda _: kept.append(torch.ones(30_000)))
    assert report.out_of_memory[0].startswith("Cause: this batch"), str(report)


def test_a_request_that_has_nothing_to_do_with_the_model_gets_no_made_up_remedy():
    report = within(60, Model(), [(2, 8)] * 9, before_step=lambda step: step == 8 and torch.ones(100 * MIB))
    assert "one step was too large" in report.out_of_memory[0]
    assert "A request for 400.0 MiB" in text_of(report)
    assert "What would help" not in text_of(report)


@pytest.mark.skipif(torch.__version__ < "2.2", reason="this torch crashes there by itself")
def test_it_works_with_the_last_page_taken():
    model, kept = Model(), []
    with room_of(40), contextlib.suppress(MemoryError, RuntimeError), Watcher() as watcher:
        model(torch.ones(2, 8)).backward()
        watcher.step()
        for size in (MIB, 32 * 1024, 2048):
            with contextlib.suppress(MemoryError):
                while True:
                    kept.append(bytearray(size))
        model(torch.ones(64, 256))
    assert watcher.report.out_of_memory[0].startswith("Cause: ")
    assert "parameters" in text_of(watcher.report)


def test_the_error_is_unchanged_and_a_retry_has_all_its_memory_back():
    model, outputs, changes = Model(), [], []
    model.blocks[0].register_forward_hook(lambda *call: outputs.append(weakref.ref(call[2])))

    def attempt(size):
        try:
            with Watcher() as watcher:
                model(torch.ones(size, 96)).backward()
                watcher.step()
        except RuntimeError as error:
            changes.append((error.__context__, getattr(error, "__notes__", None), error.args[1:]))
            assert watcher.report.out_of_memory
            return False
        return True

    with room_of(60):
        gc.disable()
        try:
            assert [attempt(size) for size in (128, 64, 16)] == [False, False, True]
            assert changes == [(None, None, ())] * 2
            assert [output() for output in outputs] == [None] * len(outputs)
        finally:
            gc.enable()


@pytest.mark.usefixtures("forgiving")
@pytest.mark.parametrize("part", ["pool_of", "CallStack", "measure_failure", "leak_in", "remedies_for"])
def test_a_part_that_fails_leaves_the_rest(monkeypatch, part):
    monkeypatch.setattr(post_mortem, part, lambda *_: bytearray(2**60))
    with pytest.warns(RuntimeWarning, match="explaining the out-of-memory error failed"):
        report = within(40, Model(), [(512, 128)])
    assert report.out_of_memory[0].startswith("Cause: the first step never fitted")


@pytest.mark.parametrize(
    ("text", "on_gpu"),
    [
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("CUSPARSE_STATUS_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("CUDA error: out of memory", True),
        ("cudaErrorMemoryAllocation", True),
        ("CUDA_ERROR_OUT_OF_MEMORY", True),
        ("NCCL error: Cuda failure 2 'out of memory'", True),
        ("MPS backend out of memory (MPS allocated: 1.00 GB)", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED", False),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes. Is CUDA there?", False),
        ("std::bad_alloc", False),
        ("Caught AcceleratorError in pin memory thread for device 0. CUDA error: out of memory", False),
        ("unable to mmap 64 bytes from file </dumps/ship>: Cannot allocate memory (12)", False),
    ],
)
def test_whose_memory_ran_out(text, on_gpu):
    assert (is_out_of_memory(RuntimeError(text)), was_on_gpu(RuntimeError(text))) == (True, on_gpu)


def test_a_process_cannot_have_more_than_the_whole_gpu():
    text = "GPU 0 has a total capacity of 8.00 GiB of which 0 bytes is free. this process has {} GiB memory in use."
    assert [figures_in(MemoryError(text.format(own))).own for own in ("7.00", "17179869184.00")] == [7168 * MIB, None]


def test_the_size_is_read_from_each_allocators_message():
    texts = ("Tried to allocate 1.50 GiB.", "you tried to allocate 12 bytes", "Unable to allocate 2.0 MiB for an array")
    assert [figures_in(MemoryError(text)).asked for text in texts] == [1536 * MIB, 12, 2 * MIB]
