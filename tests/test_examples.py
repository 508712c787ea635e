import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from support import ROOT, events, needs_saved_tensors, only


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_both_norms_equal_layer_norm():
    from examples.layers import LeakyStdNorm, StdNorm

    x = torch.randn(4, 3, 16, requires_grad=True)
    outputs = [norm(16)(x) for norm in (torch.nn.LayerNorm, StdNorm, LeakyStdNorm)]
    gradients = [torch.autograd.grad(output.sin().sum(), x)[0] for output in outputs]
    for output, gradient in zip(outputs, gradients):
        torch.testing.assert_close((output, gradient), (outputs[0], gradients[0]))


def test_the_plain_loop():
    from examples import plain_loop

    finding = only(plain_loop.main())
    assert (finding.culprit, finding.confirmed, finding.source) == ("total", True, "total += loss")


@needs_saved_tensors
@pytest.mark.parametrize("number", range(5))
def test_the_autograd_page_shows_what_its_examples_print(number, capsys):
    from examples.autograd_questions import QUESTIONS

    QUESTIONS[number]()
    assert f"```text\n{capsys.readouterr().out}```" in (ROOT / "docs" / "autograd.md").read_text(encoding="utf-8")


@pytest.mark.download
def test_fine_tuning_distilgpt2_healthy_and_leaky(monkeypatch):
    pytest.importorskip("transformers")
    if torch.__version__ >= "2.4":  # The same update, in a fifth of the time.
        monkeypatch.setattr(torch.optim, "AdamW", partial(torch.optim.AdamW, fused=True))
    from examples import finetune_gpt2

    assert not finetune_gpt2.main(["--steps", "5"]).findings
    assert all(0 < event.value < 6 for event in events("lightning_logs/version_0").Scalars("train_loss"))
    report = finetune_gpt2.main(["--leaky"])
    assert (report.halted, report.steps <= 5, only(report).culprit) == (True, True, "LeakyStd.ctx.std")


@pytest.mark.download
def test_fine_tuning_distilgpt2_with_the_trainer_is_halted_by_its_leak():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    from examples import finetune_with_trainer

    report = finetune_with_trainer.main(["--leaky"])
    assert (report.halted, report.steps < 20, only(report).source) == (True, True, "self.losses.append(loss)")
    assert Path(report.checkpoint, "optimizer.pt").is_file()
    shutil.rmtree(report.checkpoint)
