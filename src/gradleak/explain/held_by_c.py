"""Describes tensors whose backward search has ended at an object that only C code holds."""

from __future__ import annotations

from collections import Counter

from gradleak import torch_private
from gradleak.explain.cpp_holders import Evidence
from gradleak.explain.leak import Cause, Leak, MeasureFacts, at_lines
from gradleak.heap import objects
from gradleak.heap.referrers import Referrers
from gradleak.heap.sizes import bytes_of
from gradleak.trace import by_name
from gradleak.trace.lines import Origin


def held_by_c(sort: str, found: Referrers, evidence: Evidence) -> Leak:
    *holders, tensor = max(found.held_by_c, key=len)
    callback = objects.plain_function(holders[0]) if holders else None
    facts = MeasureFacts(
        holders=tuple(objects.name_of(type(holder)) for holder in reversed(holders)),
        callback=callback.__name__ if callback else None,
        has_cpp_owner=torch_private.has_native_owner(tensor),
    )
    origin = _line_that_registers(facts.callback, evidence) or _line_that_makes_most(evidence)
    return Leak(
        Cause.HELD_BY_C,
        kind="retained_graph" if sort in ("graph", "view", "hooked") else "tensor_growth",
        culprit="tensors held by C++" if facts.has_cpp_owner and not holders else "tensors held by a library",
        aliases=("tensors held by C++", "tensors held by a library", "GPU tensors held outside Python"),
        measures=facts,
        **at_lines(origin),
    )


def _line_that_registers(callback: str | None, evidence: Evidence) -> Origin | None:
    if callback is None:
        return None
    trace = evidence.trace
    codes = {*evidence.snapshot.code.values(), *(trace.lines_run if trace else ())}
    mentions = [mention for mention in by_name.mentions(codes, callback) if callback not in mention.assigned]
    mentions.sort(key=lambda mention: mention.line)
    seen = [mention for mention in mentions if trace and trace.has_run(mention)]
    if trace and seen:
        return trace.origin_of(seen[0], is_certain=len(seen) == 1)
    return by_name.chosen(mentions)


def _line_that_makes_most(evidence: Evidence) -> Origin | None:
    """The traced line whose tensors live on unreached, with the most bytes."""
    sizes: Counter[Origin] = Counter()
    for tensor, origin in evidence.trace.survivors() if evidence.trace else []:
        if id(tensor) not in evidence.snapshot.sizer.seen:
            sizes[origin] += bytes_of(tensor)
    return max(sizes, key=sizes.__getitem__, default=None)
