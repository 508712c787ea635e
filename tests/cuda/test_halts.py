"""With default options, a halt comes before the GPU is full."""

import contextlib
import random

import lightning as L
import pytest
import torch
from gpu_jobs import LONG, MIB, Job, apart, block, doomed, only, stand_in, stand_in_only, start_another_job, watched
from torch import nn

from gradleak import LeakError, Watcher


class Heavy(Job):
    """Keeps 4 MiB a step. As in most real jobs, a step needs far more than it leaves: a third of the GPU."""

    def on_after_backward(self):  # Any earlier, a cuBLAS workspace would split the large block for good.
        activations = block(320)
        self.kept.append(block(4))
        del activations


class PeakLogger(L.Callback):
    def on_train_batch_end(self, *_):
        self.peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()


class ResetsThePeak(Heavy):
    def user_callbacks(self):
        return [PeakLogger()]


class AwkwardSize(Job):
    """torch carves these from segments of 20 MiB, so 30% of the GPU is never allocated."""

    def after(self, loss, hidden):
        self.kept.append(block(7))


class Fragmented(Job):
    """What is kept lands in the freed activations of earlier steps, and pins their segments."""

    def after(self, loss, hidden):
        activations = [block(random.randint(12, 80)) for _ in range(4)]
        self.kept.append(block(random.uniform(1.5, 4)))
        del activations


class AfterAStartUpPeak(Heavy):
    def on_fit_start(self):
        block(torch.cuda.mem_get_info()[0] // MIB - 4)  # As a search for the batch size does.
        torch.cuda.empty_cache()


class BesideAnotherJob(Heavy):
    def on_fit_start(self):
        start_another_job(300)


class JoinedByAnotherJob(Heavy):
    def on_train_batch_start(self, *_):
        if self.global_step == 20:
            start_another_job(300)


class WithAFraction(Heavy):
    def on_fit_start(self):
        torch.cuda.set_per_process_memory_fraction(600 * MIB / torch.cuda.mem_get_info()[1])


class Expandable(Fragmented):
    def __init__(self):
        super().__init__()
        torch.cuda.memory._set_allocator_settings("expandable_segments:True")

    def on_train_start(self):
        assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


class CachedSinceStartUp(Heavy):
    """The peak counter is stuck, and nearly the whole GPU is reserved."""

    def on_train_batch_start(self, *_):
        if self.global_step == 1:
            block(torch.cuda.mem_get_info()[0] // MIB - 4)


class NeedsMostOfTheGpu(ResetsThePeak):
    def on_after_backward(self):
        activations = block(720)
        self.kept.append(block(2))
        del activations


class ResetsAndEmpties(ResetsThePeak):
    def on_train_batch_end(self, *_):
        torch.cuda.empty_cache()


class SlowlyFragmented(Job):
    def after(self, loss, hidden):
        activations = [block(random.randint(20, 120)) for _ in range(3)]
        self.kept.append(block(1.2))
        del activations


class WithAPrivatePool(Heavy):
    """As a CUDA graph's, whose blocks look free between two replays."""

    def on_fit_start(self):
        self.pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(self.pool):
            block(300)


class WithALateFraction(Heavy):
    def on_train_batch_start(self, *_):
        if self.global_step == 20:
            WithAFraction.on_fit_start(self)


class WithoutNvml(BesideAnotherJob):
    def setup(self, stage):
        stand_in("has_no_nvml").value = 1


class OnTheAsyncAllocator(BesideAnotherJob):
    allocator = "backend:cudaMallocAsync"

    def on_train_start(self):
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"


@pytest.mark.parametrize(
    "job",
    [
        Heavy,
        ResetsThePeak,
        AwkwardSize,
        Fragmented,
        AfterAStartUpPeak,
        BesideAnotherJob,
        JoinedByAnotherJob,
        WithAFraction,
        Expandable,
        CachedSinceStartUp,
        NeedsMostOfTheGpu,
        ResetsAndEmpties,
        SlowlyFragmented,
        WithAPrivatePool,
        WithALateFraction,
        pytest.param(WithoutNvml, marks=stand_in_only),
        OnTheAsyncAllocator,
    ],
)
def test_a_tensor_leak_is_halted_before_the_gpu_is_full(job):
    end, run = doomed(job).died_at, watched(job, on_leak="stop")
    assert run.died_at is None, f"It ran out of memory at step {run.died_at}.\n{run.report}"
    assert (run.report.halted, only(run.report).culprit) == (True, "pl_module.kept")
    assert end / 4 < run.report.steps < end


class PinsActivations(Job):
    """Eight steps fill the segment of a freed activation, and the next activation needs a whole new one."""

    def on_after_backward(self):
        activations = [block(98), block(96)]
        del activations
        self.kept.append(block(12))


@pytest.mark.parametrize("gpu_mib", [850, 900, 1000])
def test_a_halt_comes_before_the_last_large_segment_fails(gpu_mib):
    end = doomed(PinsActivations, gpu_mib).died_at
    run = watched(PinsActivations, gpu_mib=gpu_mib, on_leak="stop")
    assert (run.died_at, run.report.halted) == (None, True), str(run.report)
    assert 0.75 * end < run.report.steps <= end


class OnAPluggableAllocator(Job):
    allocator = "pluggable"

    def after(self, loss, hidden):
        self.kept.append(block(4))

    def on_train_batch_end(self, *_):
        """This allocator has no figures to note."""


class HeldByCppOnAPluggableAllocator(OnAPluggableAllocator):
    def after(self, loss, hidden):
        torch.cuda.caching_allocator_alloc(4 * MIB)


@stand_in_only
def test_a_pluggable_allocator_is_watched_through_nvml_alone():
    finding = only(watched(OnAPluggableAllocator, 150).report)
    assert (finding.culprit, finding.steps_to_oom) == ("pl_module.kept", pytest.approx(240 - 150, abs=15))
    report = watched(HeldByCppOnAPluggableAllocator, 300, on_leak="stop").report
    assert report.halted
    assert 0.85 < report.steps / 240 < 1


def plain_loop():
    model, outputs = nn.Linear(16, 32768).cuda(), []
    with contextlib.suppress(LeakError), Watcher(on_leak="raise") as watcher:
        for _ in range(LONG):
            output = model(torch.ones(32, 16, device="cuda"))
            loss = output.square().mean()
            loss.backward()
            outputs.append(output.detach())
            watcher.step(loss)
    return watcher.report


def test_a_watcher_halts_a_plain_loop_before_the_gpu_is_full():
    finding = only(report := apart(plain_loop))
    assert (report.halted, finding.culprit, finding.device) == (True, "outputs", "cuda:0")
    assert finding.bytes_per_step == pytest.approx(4 * MIB, rel=0.1)
