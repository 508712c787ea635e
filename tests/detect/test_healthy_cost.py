"""What the monitor does not do on a healthy run. Work is counted here, and timed in the benchmarks."""

from dataclasses import replace

from played import MIB, Machine
from support import Hoarder, Job, SteadyClock, watch

from gradleak.engine.looker import Looker
from gradleak.engine.step import Engine
from gradleak.report.tensorboard import TensorBoardCharts


def note_calls(monkeypatch, owner, name, calls):
    method = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(name) or method(*args))
    return calls


def test_a_loop_that_shows_no_loss_takes_the_fast_path(monkeypatch):
    whole_samples = note_calls(monkeypatch, Engine, "step", [])
    assert Machine().play(5_000).steps == 5_000
    assert len(whole_samples) < 500


def test_what_logging_holds_for_a_moment_is_not_taken_for_a_climb():
    class Logged(Machine):
        log_every = 50

        def sensors(self):
            return replace(super().sensors(), python_bytes=self.python_bytes)

        def python_bytes(self):
            read_at.append(self.step)
            return 50 * MIB + 400 * self.step + (60_000 if self.step % 50 == 0 else 0)

    class Quicker(SteadyClock):
        """It makes a reading due a little before each logged step."""

        def cpu(self):
            return 0.8 * super().cpu()

    read_at = []
    Logged().play(3_000, Quicker())
    assert len([step for step in read_at if step > 500 and step % 50]) <= 5


def test_the_picture_is_drawn_before_the_snapshot_that_later_ones_are_compared_with(monkeypatch):
    calls = note_calls(monkeypatch, Looker, "look", note_calls(monkeypatch, TensorBoardCharts, "memory", []))
    watch(Hoarder(), 10, {"logger": True})
    assert calls[:2] == ["memory", "look"]
    assert calls.count("memory") == 1


def test_a_flat_run_gets_few_looks(monkeypatch):
    looks = note_calls(monkeypatch, Looker, "look", [])
    watch(Job(), 1_000, patience=100)
    assert len(looks) <= 4
