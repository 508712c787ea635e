"""Healthy runs stay quiet, and cost the device nothing."""

import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from gpu_jobs import MIB, Job, apart, block, fit, stand_in, stand_in_only, take_from_the_driver, watched
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from test_backward_thread import Recomputed
from test_halts import PeakLogger

from gradleak import Watcher


class VaryingShapes(Job):
    def on_after_batch_transfer(self, batch, _):
        return batch.repeat(random.randint(1, 64), 1)


class EmptiesTheCache(VaryingShapes):
    def on_train_batch_start(self, *_):
        torch.cuda.empty_cache()


class FillsABuffer(Job):
    """Half of the GPU, by step 240."""

    def after(self, loss, hidden):
        self.kept.append(block(2))
        del self.kept[:-240]


class FillsABufferInAFullCache(FillsABuffer):
    """The whole GPU is reserved, and the peak counter says nothing."""

    def on_fit_start(self):
        block(torch.cuda.mem_get_info()[0] // MIB - 30)

    def user_callbacks(self):
        return [PeakLogger()]


class FillsABufferBetweenActivations(Job):
    def after(self, loss, hidden):
        activations = [block(random.randint(12, 60)) for _ in range(3)]
        self.kept += [block(2)] * (self.global_step < 100)
        del activations


class LoadsKernels(Job):
    def after(self, loss, hidden):
        if self.global_step in (0, 1, 2, 3, 5, 8, 50, 400):
            take_from_the_driver(40 * MIB)


class BesideAGrowingJob(Job):
    def after(self, loss, hidden):
        stand_in("others").value = min(self.global_step, 850) * MIB


@pytest.mark.parametrize(
    "job",
    [
        VaryingShapes,
        EmptiesTheCache,
        FillsABuffer,
        FillsABufferInAFullCache,
        FillsABufferBetweenActivations,
        LoadsKernels,
        pytest.param(BesideAGrowingJob, marks=stand_in_only),
    ],
)
def test_a_healthy_run_stays_quiet(job):
    report = watched(job, 1000, on_leak="stop").report
    assert (report.steps, report.halted, report.findings) == (1000, False, []), str(report)


def fill_nine_tenths(item_mib, step_mib):
    """In a plain loop of unknown length, where no forecast can excuse it."""
    model, buffer = torch.nn.Linear(16, 16).cuda(), []

    def step():
        model(torch.ones(8, 16, device="cuda")).sum().backward()
        return block(step_mib)

    step()
    capacity = int(0.9 * torch.cuda.mem_get_info()[0] / MIB / item_mib)
    with Watcher(on_leak="raise") as watcher:
        for _ in range(capacity + 100):
            activations = step()
            if len(buffer) < capacity:
                buffer.append(block(item_mib))
            del activations
            watcher.step()
    return watcher.report.halted


@pytest.mark.parametrize(("item_mib", "step_mib"), [(0.25, 1), (2, 1), (2, 320), (4, 100), (32, 1), (64, 1), (90, 100)])
def test_a_buffer_that_takes_nine_tenths_of_the_free_memory_finishes(item_mib, step_mib):
    assert not apart(fill_nine_tenths, item_mib, step_mib)


def count_calls(job, monitor):
    fit(job, 300, monitor)
    return stand_in("waits").value, stand_in("contexts").value


@stand_in_only
@pytest.mark.parametrize("job", [Job, Recomputed, FillsABuffer])
def test_watching_never_waits_for_the_device_and_starts_no_context(job):
    assert apart(count_calls, job, {}, gpus=2) == apart(count_calls, job, None, gpus=2)


class LooksAtTheHistory(VaryingShapes):
    def after(self, loss, hidden):
        assert not torch._C._cuda_isHistoryEnabled()


def test_a_run_that_does_not_grow_is_never_recorded():
    assert watched(LooksAtTheHistory, 300).report.steps == 300


class OnTwoRanks(Job):
    """Lightning's own start and end wait for the device, so only the batches between are counted."""

    def on_train_batch_end(self, *_):
        self.figures[self.global_step - 1] = stand_in("waits").value


def count_waits_of_rank(rank, port, monitors):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.update(TORCHELASTIC_RUN_ID="test", WORLD_SIZE="2", LOCAL_WORLD_SIZE="1", LOCAL_RANK="0")
    os.environ.update(RANK=str(rank), GROUP_RANK=str(rank))
    strategy = DDPStrategy(process_group_backend="gloo")
    run = fit(OnTwoRanks, 45, monitors, logger=CSVLogger("."), strategy=strategy, num_nodes=2)
    return run.figures[-1, 0] - run.figures[0, 0]


@stand_in_only
def test_the_ranks_exchanges_never_wait_for_the_device():
    def waits(monitors):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(lambda rank: apart(count_waits_of_rank, rank, port, monitors), range(2)))

    assert waits({}) == waits(None)
