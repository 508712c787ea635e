"""Of several lines that store to one name, the finding shows the one that leaks."""

import numpy as np
from support import Job, line_of, only, watch


def test_the_line_with_the_key_that_grows():
    class Histories(Job):
        def prepare(self):
            self.history = {"loss": [], "image": [], "graph": []}

        def after(self, loss, hidden):
            self.history["loss"].append(0.5)
            self.history["image"].append(np.ones(10_000))
            self.history["graph"].append(loss)

    assert {one.culprit: line_of(one) for one in watch(Histories(), 60).findings} == {
        "pl_module.history['image']": 'self.history["image"].append(np.ones(10_000))',
        "pl_module.history['graph']": 'self.history["graph"].append(loss)',
    }


def test_the_line_that_stores_a_graph():
    class Adds(Job):
        total = 0.0

        def after(self, loss, hidden):
            self.total += loss.item()
            self.total += loss.detach()
            self.total += 0.1 * loss

    assert line_of(only(watch(Adds(), 60))) == "self.total += 0.1 * loss"


def test_the_line_that_stores_a_tensor():
    class Mixed(Job):
        def after(self, loss, hidden):
            self.kept.append(loss.item())
            self.kept.append(hidden.detach())

    assert line_of(only(watch(Mixed(), 60))) == "self.kept.append(hidden.detach())"
