"""Before the crash: the largest batch under a real limit, and warnings about what is yet to come."""

import json
import logging
import sys
from collections import deque

import pytest
import torch
from fit_jobs import Transformer, loss_of
from oom_jobs import MIB, Model, text_of
from support import Job, needs_saved_tensors, run_python, trainer_for
from test_out_of_memory import room_of
from torch import nn
from torch.utils.data import DataLoader

from gradleak import LeakMonitor, Report, Watcher
from gradleak.report import out_of_memory

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS"), needs_saved_tensors]

UNDER_A_LIMIT = """
import json, os, resource, sys, psutil, torch, torch._dynamo, fit_jobs, gradleak.session

def in_fork(size, is_watched):
    reader, writer = os.pipe()
    if os.fork() == 0:
        torch.ones(600, 512) @ torch.ones(512, 512)
        limit = psutil.Process().memory_info().vms + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            report = fit_jobs.train(getattr(fit_jobs, sys.argv[1])(), size, is_watched=is_watched)
            answer = report.largest_batch if is_watched else True
        except (RuntimeError, MemoryError):
            answer = False
        os.write(writer, json.dumps(answer).encode())
        os._exit(0)
    os.close(writer)
    os.wait()
    return json.loads(os.read(reader, 100) or "false")

largest = in_fork(int(sys.argv[2]), True)
print(json.dumps([largest, in_fork(largest, False), in_fork(round(1.3 * largest), False)]))
"""


@pytest.mark.parametrize(("model", "size"), [("Perceptron", 256), ("ConvNet", 32), ("Transformer", 16)])
def test_the_largest_batch_runs_and_one_30_percent_larger_does_not(model, size, monkeypatch):
    # With glibc's own threshold the holes in the heap differ from run to run.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    result = run_python("-c", UNDER_A_LIMIT, model, size)
    assert result.returncode == 0, result.stderr
    largest, fits, larger_fits = json.loads(result.stdout)
    assert (largest > 4 * size, fits, larger_fits) == (True, True, False), largest


def run(step, steps=6, **options):
    with Watcher(**options) as watcher:
        for index in range(steps):
            loss = step(index)
            loss.backward()
            watcher.step(loss)
    return watcher.report


@pytest.mark.parametrize("sizes", [(256, 32), (32, 256), (4, 32)])
def test_an_evaluation_in_the_step_is_not_taken_for_its_batch(sizes):
    model = nn.Sequential(nn.Linear(64, 4096), nn.ReLU(), nn.Linear(4096, 1))

    def largest_batch(sizes):
        def step(_):
            losses = {size: model(torch.ones(size, 64)).sum() for size in sizes}
            return losses[32]

        return run(step).largest_batch

    assert largest_batch(sizes) == pytest.approx(largest_batch([32]), rel=0.2)


def test_the_closing_line_has_the_peak_the_room_and_the_largest_batch(caplog):
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 1))
    with caplog.at_level(logging.INFO, "gradleak"):
        report = run(lambda _: model(torch.ones(32, 64)).sum(), steps=120)
    (line,) = caplog.messages
    assert "\n" not in line
    assert all(word in line for word in ("no leak found", "Peak", "of room", f"{report.largest_batch:,}"))
    assert min(report.room["cpu"], report.peak["cpu"]) > 0


def test_no_batch_is_named_where_memory_does_not_go_with_the_batch():
    model = nn.Linear(64, 48)

    def contrastive(_):
        embeddings = model(torch.ones(32, 64))
        return (embeddings @ embeddings.T).softmax(-1).sum()

    assert run(contrastive).largest_batch is None
    with Watcher() as watcher:
        for length in (5, 9, 7, 6):
            batch = torch.ones(32, length, 64)
            model(batch).sum().backward()
            watcher.step()
    assert watcher.report.largest_batch is None


@pytest.mark.parametrize(("max_length", "is_too_long"), [(4096, True), (64, False)])
def test_a_configured_length_that_will_not_fit_is_told_early(max_length, is_too_long):
    model = Model()
    with room_of(200):
        report = run(lambda index: model(torch.ones(8, 32 + index)), roots={"config": {"max_length": max_length}})
        assert [risk.kind for risk in report.risks] == ["max_length"] * is_too_long
        if is_too_long:
            length = report.risks[0].facts["fitting_length"]
            model(torch.ones(8, length)).backward()
            with pytest.raises(RuntimeError, match="allocate"):
                model(torch.ones(8, round(1.4 * length))).backward()


@pytest.mark.parametrize(("capacity", "is_too_large"), [(100_000, True), (150, False)])
def test_a_buffer_that_will_not_fit_is_told_while_it_is_small(capacity, is_too_large, caplog):
    model, replay, told_at = nn.Linear(8, 1), deque(maxlen=capacity), []

    def step(index):
        replay.append(torch.ones(MIB // 16))
        if "replay" in caplog.text:
            told_at.append(index)
        return model(torch.ones(4, 8)).sum()

    with room_of(1000):
        run(step, steps=300)
    assert bool(told_at) == is_too_large
    assert min(told_at, default=0) < 150


class Scorer(Transformer):
    supports_gradient_checkpointing = True

    def forward(self, input_ids, labels=None):
        logits = super().forward(input_ids)
        return {"loss": loss_of(logits, labels), "logits": logits}


def rows(count, length=64):
    return [{"input_ids": [1] * length, "labels": [1] * length}] * count


def trainer_of(train_dataset, eval_dataset=None, **settings):
    transformers = pytest.importorskip("transformers")
    from gradleak.huggingface import LeakCallback

    callback = LeakCallback()
    settings = {"max_steps": 3, "per_device_train_batch_size": 4, "save_strategy": "no", **settings}
    arguments = transformers.TrainingArguments(".", use_cpu=True, disable_tqdm=True, **settings)
    data = {"train_dataset": train_dataset, "eval_dataset": eval_dataset}
    trainer = transformers.Trainer(Scorer(), arguments, **data, compute_metrics=lambda _: {}, callbacks=[callback])
    return trainer, callback


@pytest.mark.parametrize(
    ("examples", "settings", "risks"),
    [(20_000, {}, ["gathered_logits"]), (100, {}, []), (20_000, {"prediction_loss_only": True}, [])],
)
def test_logits_that_evaluation_will_gather_are_told_in_the_first_step(examples, settings, risks, caplog):
    trainer, callback = trainer_of(rows(16), rows(examples), **settings)
    with room_of(1000):
        trainer.train()
    assert [risk.kind for risk in callback.report.risks] == risks
    assert caplog.text.count("preprocess_logits_for_metrics") == len(risks)
    if risks:
        assert callback.report.risks[0].facts["logits"] == examples * 64 * 500 * 4
        assert Report.load("gradleak/report.json").risks == callback.report.risks


def test_logits_that_fill_the_memory_in_a_few_batches_are_the_cause():
    settings = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 320}
    trainer, callback = trainer_of(rows(16), rows(20_000), **settings)
    with room_of(300), pytest.raises(RuntimeError, match="allocate"):
        trainer.train()
    cause = callback.report.cause
    assert cause.kind == "gathered_logits", str(callback.report)
    assert [remedy["id"] for remedy in cause.facts["remedies"]] == ["gather_less"]


def test_the_longest_example_of_a_trainer_is_told_before_it_comes():
    trainer, callback = trainer_of(rows(64) + rows(1, 20_000), max_steps=1)
    with room_of(1000):
        trainer.train()
    (risk,) = callback.report.risks
    assert (risk.kind, risk.is_certain, risk.facts["length"]) == ("max_length", True, 20_000)


def test_remedies_are_in_the_transformers_trainers_settings():
    trainer, callback = trainer_of(rows(512, 256), per_device_train_batch_size=128, gradient_accumulation_steps=2)
    with room_of(300), pytest.raises(RuntimeError, match="allocate"):
        trainer.train()
    remedy = next(remedy for remedy in callback.report.cause.facts["remedies"] if remedy["id"] == "smaller_batch")
    assert remedy["size"] * remedy["accumulation"] >= 256
    setting = f"per_device_train_batch_size={remedy['size']}, gradient_accumulation_steps={remedy['accumulation']}"
    assert setting in text_of(callback.report)
    assert "gradient_checkpointing=True" in text_of(callback.report)


def test_remedies_are_in_lightnings_settings_and_the_text_is_made_from_the_stored_cause():
    class Deep(Job):
        def prepare(self):
            self.model = Model()

        def training_step(self, batch, batch_idx):
            return self.model(batch)

    monitor = LeakMonitor()
    with room_of(60), pytest.raises(RuntimeError, match="allocate"):
        trainer_for(monitor).fit(Deep(), DataLoader(torch.ones(128, 96), batch_size=64))
    report = Report.load("gradleak/report.json")
    assert "accumulate_grad_batches=" in text_of(report)
    assert (report.cause.kind, report.cause.facts["batch"]) == ("first_step", {"": [64, 96]})
    assert out_of_memory.explanation(report.cause) == report.out_of_memory


@pytest.mark.parametrize("steps", [0, 4])
def test_inference_gets_no_remedy_about_training(steps):
    model = nn.Sequential(nn.Linear(512, 4096), nn.ReLU(), nn.Linear(4096, 512))
    with room_of(60), pytest.raises(RuntimeError, match="allocate"), Watcher() as watcher, torch.no_grad():  # noqa: PT012
        for size in [8] * steps + [4096]:
            batch = torch.ones(size, 512)
            model(batch)
            watcher.step()
    remedies = {remedy["id"] for remedy in watcher.report.cause.facts["remedies"]}
    assert {"smaller_inference_batch"} <= remedies <= {"smaller_inference_batch", "half_weights"}


def test_the_longest_example_is_read_from_an_arrow_table():
    datasets = pytest.importorskip("datasets")
    trainer, callback = trainer_of(datasets.Dataset.from_list(rows(64) + rows(1, 20_000)), max_steps=1)
    with room_of(1000):
        trainer.train()
    assert [risk.facts["length"] for risk in callback.report.risks] == [20_000]
