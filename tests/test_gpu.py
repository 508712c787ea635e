"""The whole job on a real card: `pytest -m gpu`."""

import pytest
import torch
from mechanisms import RunningTotal, TensorHook
from support import HIDDEN_BYTES, Cyclic, Hoarder, Job, only, trainer_for, watch

from gradleak import Watcher, custom_std

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]

ON_GPU = {"accelerator": "cuda", "devices": 1}
MIB = 1024**2


def test_our_figures_are_torchs_and_the_peak_is_not_reset():
    class Reads(Hoarder):
        def on_train_batch_end(self, *_):
            cuda = torch.cuda
            self.figures = cuda.memory_allocated(), cuda.max_memory_allocated(), cuda.memory_reserved()
            self.free, self.total = cuda.mem_get_info()

    torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
    history = watch(job := Reads(), 10, ON_GPU).history
    ours = [history[f"gpu_{name}_mib"][-1] for name in ("allocated", "peak", "reserved")]
    assert ours == pytest.approx([figure / MIB for figure in job.figures], abs=0.01)
    assert ours[1] >= 256
    if hasattr(torch.cuda.get_device_properties(0), "uuid"):
        assert history["gpu_nvml_mib"][-1] == pytest.approx((job.total - job.free) / MIB, abs=1024)


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_cycle_halts_and_the_mended_run_resumes(precision):
    options = {**ON_GPU, "precision": precision}
    report = watch(Cyclic(), 40, {**options, "enable_checkpointing": True}, on_leak="stop")
    assert (only(report).culprit, only(report).device, report.steps <= 5) == ("Gate.ctx.gate", "cuda:0", True)
    trainer = trainer_for(max_steps=40, **options)
    trainer.fit(Cyclic(fixed=True), ckpt_path=report.checkpoint)
    assert trainer.global_step == 40


@pytest.mark.parametrize(
    ("job", "culprit"), [(Hoarder, "pl_module.kept"), (RunningTotal, "pl_module.total"), (TensorHook, "hook damp")]
)
def test_growth_is_named_on_the_card(job, culprit):
    finding = only(watch(job(), 80, ON_GPU))
    assert finding.culprit == culprit
    if job is not RunningTotal:
        assert (finding.device, finding.bytes_per_step) == ("cuda:0", pytest.approx(HIDDEN_BYTES, rel=0.1))


def test_the_default_budget_halts_before_the_card_is_full():
    torch.cuda.empty_cache()
    share = torch.cuda.mem_get_info()[0] // 30

    class Fast(Job):
        def after(self, loss, hidden):
            self.kept.append(torch.empty(share, dtype=torch.uint8, device=self.device))

    job = Fast()
    report = watch(job, trainer=ON_GPU, patience=100, on_leak="stop")
    job.kept.clear()
    assert (report.halted, only(report).culprit) == (True, "pl_module.kept")


def test_watching_never_synchronises():
    weight, kept = torch.ones(1000, device="cuda", requires_grad=True), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        with Watcher(patience=20) as watcher:
            for _ in range(60):
                loss = (weight * 2).sum()
                loss.backward()
                kept.append(loss)
                watcher.step(loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert only(watcher.report).culprit == "kept"


def test_custom_std_under_autocast():
    x = torch.randn(8, 64, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        ours, theirs = custom_std(x.half(), 1), x.half().std(1)
    assert torch.equal(ours, theirs)
    gradients = [torch.autograd.grad(one.sum(), x)[0] for one in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-2)
