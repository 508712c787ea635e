"""The words for an out-of-memory error, made from its `Cause`: the cause, the place, the memory, the remedies."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from gradleak.report import units
from gradleak.report.cause import Cause
from gradleak.report.memory import PARTS
from gradleak.report.remedies import words_for

# The summary above these lines and the report's path below them make 25.
_MOST_LINES = 23
_WIDTH = 118
_SHAPES_SHOWN = 3
_STAGES = {"backward": "backward", "optimizer": "the optimizer's step", "loading": "the data loader"}

_Facts = Mapping[str, Any]
_Batch = Mapping[str, Sequence[int]]


def explanation(cause: Cause) -> tuple[str, ...]:
    facts = {**cause.facts, "device": cause.device}
    head = _wrapped(f"Cause: {_HEADLINES[cause.kind](facts)}", "", 3)
    if cause.kind == "leak" and facts["leak"]["finding"]:
        head += _diagnosis(facts["leak"]["finding"])
    details = [*_place(facts), *_parts(facts)]
    if facts["holders"]:
        listed = ", ".join(f"{path} {units.size(size)}" for path, size in facts["holders"])
        details += _wrapped(f"The largest holders: {listed}.", "", 2)
    advice = [line for remedy in facts["remedies"] for line in _wrapped(words_for(remedy, facts["trainer"]), "  - ", 2)]
    if advice:
        advice.insert(0, _need(facts))
    return (*head, *details[: _MOST_LINES - len(head) - len(advice)], *advice)


def _wrapped(text: str, indent: str, most: int) -> list[str]:
    hanging = " " * len(indent) or "  "
    return textwrap.wrap(
        text, _WIDTH, initial_indent=indent, subsequent_indent=hanging, max_lines=most, break_on_hyphens=False
    )


def _leak(facts: _Facts) -> str:
    leak = facts["leak"]
    since = f" since step {leak['since']}" if leak["since"] is not None else ""
    gain = f"{leak['measure'] or 'it'} gained {units.size(leak['bytes'])}{since}"
    return f"a leak. Memory had been growing: {gain}, at {units.size(leak['bytes_per_step'])} a step."


def _batch(facts: _Facts) -> str:
    batch = facts["batch"]
    usual = facts["usual_batch"]
    changed = [label for label in batch if usual.get(label, batch[label]) != batch[label]]
    now = _shapes(batch, changed or list(batch), facts["batch_name"])
    before = _shapes(usual, changed or list(usual), None)
    return f"this batch is larger than usual: {now}, where the usual is {before}."


def _graph(facts: _Facts) -> str:
    saved = units.size(facts["parts"]["activations"])
    usual = units.size(facts["usual_activations"])
    return f"one step was too large. It had saved {saved} for backward, where the usual is {usual}."


def _earlier_model(facts: _Facts) -> str:
    return f"what was loaded earlier is still alive: {', '.join(map(_leftover, facts['leftovers']))}."


def _leftover(leftover: _Facts) -> str:
    what = f"{leftover['kind']} {leftover['class_name']}".strip()
    where = f"the {what} in {leftover['path']}" if leftover["path"] else f"a {what} that no variable leads to"
    return f"{where} ({units.size(leftover['bytes'])})"


def _collection(facts: _Facts) -> str:
    row = facts["collection"]
    return f"{row['path']} holds {units.size(row['bytes'])}, which is most of what tensors take ({row['description']})."


def _unknown(facts: _Facts) -> str:
    failed = f"A call failed{_with_batch(facts)}"
    return f"not known. {failed}, and no monitor was running to see whether memory had been growing."


def _fragmentation(facts: _Facts) -> str:
    return f"fragmentation. torch had {units.size(facts['cached'])} cached and unused, in blocks too small to use."


def _other_process(facts: _Facts) -> str:
    if facts["total"] is None:
        return f"most likely another process has filled {facts['device']}, as this one has no tensor there."
    who = "another process" if facts["are_others_known"] else "another process, or a library in this one,"
    return f"{who} has {units.size(facts['others'])} of the {units.size(facts['total'])} on {facts['device']}."


def _outside_torch(facts: _Facts) -> str:
    text = f"a library in this process has {units.size(facts['outside_torch'] or 0)} outside torch's allocator"
    if facts["outside_torch_gain"] > 0:
        text += f", which is {units.size(facts['outside_torch_gain'])} more than at first"
    return f"{text}."


def _graphs_in_evaluation(facts: _Facts) -> str:
    saved = units.size(facts["parts"]["activations"])
    return f"{_evaluation_phase(facts)} never fitted, as it builds graphs. It had saved {saved} for a backward."


def _gathered_logits(facts: _Facts) -> str:
    return f"the Trainer gathers the logits of the whole evaluation set. It had {units.size(facts['gathered'])} so far."


def _weights(facts: _Facts) -> str:
    weights = units.size(facts["weights"])
    room = units.size(facts["within_reach"])
    return f"the model's weights do not fit. They take {weights}, and torch can have {room} of {facts['device']}."


def _evaluation(facts: _Facts) -> str:
    return f"a step of {_evaluation_phase(facts)} never fitted{_with_batch(facts)}."


def _optimizer_state(facts: _Facts) -> str:
    state = f"the state of {facts['optimizer']}"
    if facts["optimizer_state"]:
        state += f", {units.size(facts['optimizer_state'])},"
    if facts["stage"] == "optimizer":
        return f"the optimizer's first step never fitted. It makes {state} beside weights and gradients."
    return f"a step with the optimizer's state never fitted. The first ran before {state} was made."


def _first_step(facts: _Facts) -> str:
    if facts["is_before_any_step"]:
        return "a request before the first step was too large. No model had run yet."
    return f"the first step never fitted{_with_batch(facts)}. That one step was too large."


def _one_step(facts: _Facts) -> str:
    text = f"one step was too large{_with_batch(facts)}."
    if facts["leak"]:
        return f"{text} Memory had grown too little to explain it."
    if facts["steps"] > 2:
        return f"{text} Memory had been flat."
    return text


_HEADLINES = {
    "leak": _leak,
    "batch": _batch,
    "graph": _graph,
    "earlier_model": _earlier_model,
    "collection": _collection,
    "unknown": _unknown,
    "fragmentation": _fragmentation,
    "other_process": _other_process,
    "outside_torch": _outside_torch,
    "graphs_in_evaluation": _graphs_in_evaluation,
    "gathered_logits": _gathered_logits,
    "weights": _weights,
    "evaluation": _evaluation,
    "optimizer_state": _optimizer_state,
    "first_step": _first_step,
    "one_step": _one_step,
}


def _evaluation_phase(facts: _Facts) -> str:
    return "evaluation" if facts["phase"] == "training" else str(facts["phase"])


def _with_batch(facts: _Facts) -> str:
    batch = facts["batch"]
    if not batch:
        return ""
    usual = " as usual" if batch == facts["usual_batch"] else ""
    return f", with {_shapes(batch, list(batch), facts['batch_name'])}{usual}"


def _shapes(batch: _Batch, labels: list[str], name: str | None) -> str:
    shown = []
    for label in labels[:_SHAPES_SHOWN]:
        shown.append(str(batch[label]) if name is None else f"{name}{label} {batch[label]}")
    text = ", ".join(shown)
    if len(labels) > _SHAPES_SHOWN:
        text += f" and {len(labels) - _SHAPES_SHOWN} more"
    return text


def _diagnosis(finding: _Facts) -> list[str]:
    lines = _wrapped(f"{finding['summary'] or finding['culprit']} ({finding['kind']})", "  ", 2)
    return lines + _source_line(finding) + _wrapped(f"Fix: {finding['fix']}", "  ", 3)


def _source_line(facts: _Facts) -> list[str]:
    return [f"    {facts['location']}    {facts['source'] or ''}".rstrip()] if facts["location"] else []


def _place(facts: _Facts) -> list[str]:
    where = [_STAGES[facts["stage"]]] if facts["stage"] in _STAGES else []
    if facts["module"]:
        where.append(f"module {facts['module']} ({facts['module_class']})")
    elif facts["module_class"]:
        where.append(facts["module_class"])
    request = "A request" if facts["asked"] is None else f"A request for {units.size(facts['asked'])}"
    free = "" if facts["free"] is None else f", with {units.size(facts['free'])} free"
    if facts["allowed"]:
        free += f" under the memory fraction's {units.size(facts['allowed'])}"
    place = "".join(f" in {part}" for part in where)
    return _wrapped(f"{request} on {facts['memory']} failed{place}{free}.", "", 2) + _source_line(facts)


def _parts(facts: _Facts) -> list[str]:
    rows = [(facts["parts"][name], title) for name, title in PARTS.items() if facts["parts"].get(name)]
    if facts["are_others_known"] and facts["others"] >= 0.01 * (facts["total"] or 0):
        rows.append((facts["others"], "other processes"))
    lines = [f"  {units.size(size):>10}  {title}" for size, title in sorted(rows, reverse=True)]
    return ["Memory at that moment:", *lines] if lines else []


def _need(facts: _Facts) -> str:
    if facts["lacking"] is None:
        return "What would help:"
    if facts["is_extrapolated"]:
        lacking = units.size(facts["lacking"])
        return f"If the modules to come are like the few that ran, the step needs {lacking} more. What would help:"
    about = "at least" if facts["is_lower_bound"] else "about"
    return f"The whole step needs {about} {units.size(facts['lacking'])} more than there is. What would help:"
