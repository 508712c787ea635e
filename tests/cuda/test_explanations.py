"""Explanations of the errors of torch's CUDA allocator, and Report.memory on a GPU."""

import contextlib

import pytest
import torch
from gpu_jobs import MIB, apart, block, stand_in, stand_in_only, start_another_job, take_from_the_driver
from oom_jobs import Model, number_in, size_in, text_of, train
from torch import nn

from gradleak import Watcher

GPU = {"gpu_mib": 2048}
USUAL = (8, 64)


def run(shapes, checkpoints=False, autocast=False, before_step=id):
    """The report, and the most that tensors ever held."""
    report = train(Model(checkpoints).cuda(), shapes, autocast=autocast, before_step=before_step)
    return report, torch.cuda.max_memory_allocated()


def on_a_gpu(*arguments, **options):
    return apart(run, *arguments, **GPU, **options)


def with_adam(layers, **options):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(layers))).cuda()
    report = train(model, [(4096, 2048)] * 4, torch.optim.Adam(model.parameters(), **options))
    free, total = torch.cuda.mem_get_info()
    return report, torch.cuda.memory_reserved(), total - free


def test_the_parts_add_up_to_what_the_process_has_on_the_gpu():
    report, reserved, used = apart(with_adam, 4, **GPU)
    memory, weights = report.memory, 4 * 2049 * 2048 * 4
    expected = {"parameters": weights, "gradients": weights, "optimizer": 2 * weights, "activations": 4 * 32 * MIB}
    assert (memory.device, {name: memory.parts[name] for name in expected}) == ("cuda:0", expected)
    assert memory.parts["outside_torch"] == used - reserved
    assert sum(memory.parts.values()) == used


def test_a_long_batch_gets_a_length_and_a_size_that_fit():
    report, _ = on_a_gpu([USUAL] * 6 + [(8, 2048)])
    assert "tokens [8, 2048], where the usual is [8, 64]" in report.out_of_memory[0]
    assert "A request for 512.0 MiB on cuda:0 failed in module blocks." in text_of(report)
    length, size = number_in(report, r"longer than (\d+)"), number_in(report, r"batch size of (\d+)")
    assert not on_a_gpu([USUAL, (8, length), (size, 2048)])[0].out_of_memory
    assert on_a_gpu([USUAL, (8, int(1.3 * length))])[0].out_of_memory


def test_each_estimate_for_a_first_step_is_what_the_remedy_saves():
    shape = (1024, 96)
    report, _ = on_a_gpu([shape])
    assert report.out_of_memory[0].startswith("Cause: the first step never fitted")
    size = number_in(report, r"batch size of (\d+)")
    assert not on_a_gpu([(size, 96)] * 2)[0].out_of_memory
    # The whole batch does not fit, so a quarter of it is measured.
    peak = on_a_gpu([(256, 96)])[1]
    saved = 4 * (peak - on_a_gpu([(256, 96)], checkpoints=True)[1])
    assert size_in(report, r"Checkpoint .*? about {}") == pytest.approx(saved, rel=0.2)
    # Autocast keeps the attention weights in both precisions, and would save nothing here.
    assert on_a_gpu([(256, 96)], autocast=True)[1] > 0.95 * peak
    assert "mixed precision" not in text_of(report)


def perceptron(rows, autocast=False):
    model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(512, 512), nn.GELU()))).cuda()
    return train(model, [(rows, 512)], autocast=autocast), torch.cuda.max_memory_allocated()


def test_mixed_precision_saves_what_was_said():
    report, _ = apart(perceptron, 40_000, **GPU)
    assert not apart(perceptron, 40_000, autocast=True, **GPU)[0].out_of_memory
    full, mixed = (apart(perceptron, 20_000, autocast, **GPU)[1] for autocast in (False, True))
    assert size_in(report, r"mixed .*? about {}") == pytest.approx(2 * (full - mixed), rel=0.2)


def test_the_optimizers_first_step():
    report = apart(with_adam, 28, **GPU)[0]
    assert report.out_of_memory[0].startswith("Cause: the optimizer's first step never fitted"), str(report)
    assert size_in(report, "the state of Adam, {}") == pytest.approx(2 * 28 * 16 * MIB, rel=0.01)


def load(layers, dtype=torch.float32):
    model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(layers)))
    with contextlib.suppress(torch.cuda.OutOfMemoryError), Watcher() as watcher:
        model.to(dtype).to_empty(device="cuda")
    return watcher.report


@pytest.mark.parametrize(("layers", "remedies"), [(40, ["half_weights", "shard_weights"]), (80, ["shard_weights"])])
def test_weights_that_do_not_fit_get_only_remedies_that_work(layers, remedies):
    cause = apart(load, layers, **GPU).cause
    assert (cause.kind, cause.facts["weights"]) == ("weights", layers * 64 * MIB)
    assert [remedy["id"] for remedy in cause.facts["remedies"]] == remedies
    assert (apart(load, layers, torch.bfloat16, **GPU).cause is None) == ("half_weights" in remedies)


PINS = []


def scatter(step):
    """Small tensors that live on pin the segments of large ones that are freed. Then a larger one is needed."""
    if step == 5:
        for _ in range(16):
            large = block(100)
            del large
            PINS.extend([block(2), block(98)])
        del PINS[1::2]
        block(600)


def test_fragmentation_is_named_and_expandable_segments_fix_it():
    report, _ = on_a_gpu([USUAL] * 8, before_step=scatter)
    assert report.out_of_memory[0].startswith("Cause: fragmentation."), str(report)
    assert size_in(report, "expandable_segments:True.*? up to {}") == pytest.approx(15 * 98 * MIB, rel=0.1)
    fixed, _ = on_a_gpu([USUAL] * 8, before_step=scatter, allocator="expandable_segments:True")
    assert not fixed.out_of_memory


def another_job_is_there(step):
    if step == 0:
        start_another_job(1500)


def another_job_comes(step):
    if step == 6:
        torch.cuda.empty_cache()
        start_another_job(1500)


@stand_in_only
@pytest.mark.parametrize("before_step", [another_job_is_there, another_job_comes])
def test_another_process_is_named(before_step):
    shapes = [(8, 768)] * 8
    report, _ = on_a_gpu(shapes, before_step=before_step)
    assert report.out_of_memory[0] == "Cause: another process has 1.5 GiB of the 2.0 GiB on cuda:0."
    assert not on_a_gpu(shapes)[0].out_of_memory


@stand_in_only
def test_a_process_that_was_always_there_is_not_blamed_for_a_long_batch():
    report, _ = on_a_gpu([USUAL] * 6 + [(8, 768)], before_step=another_job_is_there)
    assert report.out_of_memory[0].startswith("Cause: this batch"), str(report)
    assert "1.5 GiB other processes" in text_of(report)


def a_library_leaks(_):
    torch.cuda.empty_cache()
    take_from_the_driver(20 * MIB)


def test_growth_outside_the_allocator_is_said_to_be_there():
    report, _ = on_a_gpu([(8, 256)] * 200, before_step=a_library_leaks)
    assert "outside torch's allocator" in report.out_of_memory[0], str(report)
    assert "flat" not in text_of(report)


def a_library_fails(step):
    if step == 3:
        raise RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED")


def test_a_librarys_error_is_the_gpus():
    report, _ = on_a_gpu([USUAL] * 6, before_step=a_library_fails)
    assert "A request on cuda:0 failed" in text_of(report)
    assert "host" not in text_of(report)


def in_wsl(_):
    stand_in("in_wsl").value = 1


@stand_in_only
def test_a_figure_that_wsl_does_not_give_is_not_put_down_to_a_library():
    report, _ = on_a_gpu([(1024, 96)], before_step=in_wsl)
    assert "outside torch" not in text_of(report)
    assert number_in(report, r"batch size of (\d+)") < 1024


def pinning_fails(step):
    if step == 3:
        stand_in("cannot_pin").value = 1
        torch.ones(MIB).pin_memory()


@stand_in_only
def test_a_failure_to_pin_is_the_hosts():
    report, _ = on_a_gpu([USUAL] * 6, before_step=pinning_fails)
    assert "pinned" in text_of(report)
    assert "cuda:0" not in text_of(report)


def a_quarter_of_the_gpu(step):
    torch.cuda.set_per_process_memory_fraction(0.25)


def test_a_memory_fraction_is_the_limit_that_counts():
    report, _ = on_a_gpu([(32, 512)], before_step=a_quarter_of_the_gpu)
    assert "under the memory fraction's 512.0 MiB" in text_of(report)
    size = number_in(report, r"batch size of (\d+)")
    assert not on_a_gpu([(size, 512)] * 2, before_step=a_quarter_of_the_gpu)[0].out_of_memory
