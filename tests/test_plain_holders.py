"""Each rule of when a holder of graphs is plain, on a job of a few lines."""

import textwrap

import pytest
from support import run_script

METRIC = """
class Sum(torchmetrics.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("sum", torch.zeros(()))
    def update(self, value):
        self.sum = self.sum + value
    def compute(self):
        return self.sum
"""
TEMPLATE = """
import lightning as L, torch, torchmetrics
from support import Job, only, watch
VERBOSE = False
{top}
class Model(Job):
    def __init__(self):
        super().__init__()
        self.losses, self.total, self.is_on = [], 0.0, True
        {init}

    def after(self, loss, hidden):
{after}

    def on_train_epoch_end(self):
        {epoch}

model = Model()
finding = only(watch(model, 30))
print(finding.confirmed or finding.notes[-1])
{end}
"""
APPEND, ADD = "self.losses.append(loss)", "self.total = self.total + loss"
METER = """
class Meter:
    def __init__(self):
        self.sum = 0.0
    def update(self, value):
        self.sum = self.sum + value
"""
LATE = "if self.current_epoch == 9: "

PLAIN = {
    "a list": {"after": APPEND},
    "a chain": {"after": ADD},
    "a chain beside self.log": {"after": f"self.log('loss', loss, on_epoch=True)\n{ADD}"},
    "+= on a list": {"after": "self.losses += [loss]"},
    "an attribute that is a setting": {"after": f"if self.is_on and not VERBOSE: {APPEND}"},
    "a variable made of settings": {"after": f"on = self.is_on\nif on: {ADD}"},
    "self.training": {"after": f"if self.training: {APPEND}"},
    "a hyperparameter": {
        "init": "self.save_hyperparameters({'keeps': True})",
        "after": f"if self.hparams.keeps: {APPEND}",
    },
    "reads by builtins and torch": {
        "after": APPEND,
        "epoch": "torch.stack(self.losses[-3:]), len(self.losses), sum(self.losses)",
    },
    "a list under a key": {"init": "self.log_of = {'loss': []}", "after": "self.log_of['loss'].append(loss)"},
    "a loop over the batch": {"after": f"for _ in range(hidden.dim()): {ADD}"},
    "a state of two tensors": {
        "init": "self.pair = 0.0, 0.0",
        "after": "self.pair = self.pair[0] + loss, self.pair[1] + loss",
    },
    "a write in place through an alias": {
        "init": "self.teacher = torch.nn.Linear(512, 1, bias=False).requires_grad_(False)",
        "after": "for weight in self.teacher.parameters(): weight.add_(hidden.mean(0))",
    },
    "a meter": {"top": METER, "init": "self.meter = Meter()", "after": "self.meter.update(loss)"},
    "a part that its owner's constructor sets up": {
        "init": "self.part = torch.nn.Module(); self.part.seen = []",
        "after": "self.part.seen.append(loss)",
    },
    "a global": {"top": "SEEN = []", "after": "SEEN.append(loss)"},
    "a namesake in another class": {"top": "class Other:\n    def drop(self): self.losses.clear()", "after": APPEND},
    "a branch off the list's stack": {"after": APPEND, "epoch": LATE + "print()"},
}
IN_DOUBT = {
    "a dict": ({"init": "self.by_step = {}", "after": "self.by_step[self.global_step] = loss"}, "a dict may be"),
    "a branch on the step": ({"after": f"if self.global_step < 9999: {APPEND}"}, "branches on"),
    "a flag that another line assigns": (
        {"after": f"if self.is_on: {APPEND}", "epoch": LATE + "self.is_on = False"},
        "branches on",
    ),
    "a flag that can be emptied": ({"init": "self.todo = [1]", "after": f"if self.todo: {APPEND}"}, "branches on"),
    "a flag of an object that each step makes": (
        {
            "top": "class Part:\n    def __init__(self, on): self.on = on",
            "init": "self.sample = Part(True)",
            "after": f"part = Part(self.global_step < 999)\nif part.on: {APPEND}",
        },
        "branches on",
    ),
    "a callee from an iterator": (
        {"init": "self.cuts = iter([torch.clone] * 999)", "after": "self.total = next(self.cuts)(self.total + loss)"},
        "may be replaced",
    ),
    "a reset in another class's constructor": (
        {
            "top": "class Epoch:\n    def __init__(self, model): self.model = model; self.model.losses = []",
            "after": APPEND,
            "epoch": LATE + "Epoch(self)",
        },
        "could release it",
    ),
    "an except": ({"after": f"try: {APPEND}\nexcept KeyError: pass"}, "branches on"),
    "a switch of the gradients": (
        {"after": f"with torch.set_grad_enabled(self.global_step < 9999): {ADD}"},
        "branches on",
    ),
    "a table in place of an if": (
        {"after": "self.total = [self.total, 0.0][self.global_step == 999] + loss"},
        "branches on",
    ),
    "a loop that runs dry": ({"after": f"for _ in range(min(1, 9999 - self.global_step)): {APPEND}"}, "loops over"),
    "a cut in a helper": (
        {
            "top": "def cut(x, step): return x if step < 9999 else x.detach()",
            "after": "self.total = cut(self.total, self.global_step) + loss",
        },
        "branches on",
    ),
    "a callee that is swapped": (
        {
            "init": "self.carry = lambda x: x",
            "after": "self.total = self.carry(self.total) + loss",
            "epoch": LATE + "self.carry = torch.detach",
        },
        "may be replaced",
    ),
    "a reset": ({"after": ADD, "epoch": LATE + "self.total = 0.0"}, "could release it"),
    "detach_": ({"after": ADD, "epoch": LATE + "[one.detach_() for one in self.buffers()]"}, "could release it"),
    "a clear between two fits": ({"after": APPEND, "end": "model.losses.clear()"}, "could release it"),
    "an assignment between two fits": ({"after": APPEND, "end": "model.losses = []"}, "could release it"),
    "a lambda in the constructor": (
        {"init": "self.later = lambda: self.losses.clear()", "after": APPEND},
        "could release it",
    ),
    "a list that is handed on": (
        {"top": "def report(rows): pass", "after": APPEND, "epoch": "report(self.losses)"},
        "could release it",
    ),
    "a list that comes from outside": (
        {"top": "SHARED = []", "init": "self.rows = SHARED", "after": "self.rows.append(loss)"},
        "may share it",
    ),
    "a trim on the storing line": ({"after": "self.losses[:] = self.losses[-9999:] + [loss]"}, "could release it"),
    "a list in a tuple": (
        {"init": "self.pair = [], []", "after": "self.pair[0].append(loss)", "epoch": LATE + "self.pair[0].clear()"},
        "Only suspected, as",
    ),
    "a key that is popped": (
        {
            "init": "self.log_of = {'loss': []}",
            "after": "self.log_of['loss'].append(loss)",
            "epoch": LATE + "self.log_of.popitem()",
        },
        "could release it",
    ),
    "an owner that is replaced": (
        {
            "top": METER,
            "init": "self.meter = Meter()",
            "after": "self.meter.update(loss)",
            "epoch": LATE + "self.meter = Meter()",
        },
        "could release it",
    ),
    "a constructor that is run again": (
        {
            "top": METER,
            "init": "self.meter = Meter()",
            "after": "self.meter.update(loss)",
            "epoch": LATE + "self.meter.__init__()",
        },
        "by its name",
    ),
    "setattr": ({"after": ADD, "epoch": LATE + "setattr(self, 'to' + 'tal', 0.0)"}, "by its name"),
    "a setter": (
        {
            "top": "def put(model, value): model.total = value",
            "after": "put(self, self.total + loss)",
            "epoch": LATE + "put(self, 0.0)",
        },
        "a fresh value",
    ),
    "a hook that is removed": (
        {
            "init": "self.handle = self.head.register_forward_hook(lambda *io: self.losses.append(io[2]))",
            "after": "pass",
            "epoch": LATE + "self.handle.remove()",
        },
        "remove the hook",
    ),
    "a metric's state": (
        {
            "top": METRIC,
            "init": "self.metric = Sum()",
            "after": "with torch.enable_grad(): type(self.metric).update(self.metric, loss)",
        },
        "Only suspected, as",
    ),
}


def verdict(after, top="", init="", epoch="pass", end=""):
    result = run_script(
        TEMPLATE.format(after=textwrap.indent(after, " " * 8), top=top, init=init, epoch=epoch, end=end)
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("name", PLAIN)
def test_a_plain_holder_is_confirmed_past_an_epochs_end(name):
    assert verdict(**PLAIN[name]) == "True"


@pytest.mark.parametrize("name", IN_DOUBT)
def test_any_doubt_goes_to_the_budget(name):
    job, reason = IN_DOUBT[name]
    note = verdict(**job)
    assert reason in note
    assert "max_growth" in note
