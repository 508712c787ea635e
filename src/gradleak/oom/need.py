"""Estimates what the failed step would have needed, had it run to its end."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from gradleak.oom.failed_step import FailedStep
from gradleak.oom.first_step import completed, ran_little
from gradleak.oom.pool import Pool
from gradleak.oom.step.batches import Batch, elements
from gradleak.oom.step.profile import Activation, Profile

# Beside what is saved, an operation's backward has the gradients of its output and its input, and forward had one more.
_WORKING_COPIES = 3


@dataclass(frozen=True)
class Need:
    """In bytes, and beside the weights and whatever else is always there."""

    profile: Profile
    working: int
    """Tensors that live for one operation."""
    fixed: int
    """Gradients and optimizer state, which no smaller batch changes."""
    room: int | None
    """What the step can have."""
    is_lower_bound: bool = False
    """Whether so little of the step had run that its largest tensors may be unknown."""
    is_extrapolated: bool = False
    """Whether most of it is taken from the few modules that ran. Then it can be far too high as well."""

    @property
    def weight_copies(self) -> int:
        return sum(activation.bytes for activation in self.profile.activations if activation.is_weight)

    @property
    def scaling(self) -> int:
        """The part that is in proportion to the batch size."""
        return self.profile.bytes - self.weight_copies + self.working

    @property
    def total(self) -> int:
        return self.fixed + self.profile.bytes + self.working

    @property
    def fits(self) -> bool:
        return self.room is not None and self.total <= self.room


def estimate(failure: FailedStep, pool: Pool, measured: Profile | None, is_evaluating: bool) -> Need:
    parts = failure.parts
    asked = pool.asked or 0
    is_lower_bound = is_extrapolated = False
    if is_evaluating:
        profile = failure.so_far
        is_lower_bound = True
    elif failure.whole is not None:
        profile = failure.whole
    elif measured is not None:
        profile = resized(measured, failure, failure.batch)
        if profile.bytes < failure.so_far.bytes:
            profile = _scaled(profile, failure.so_far.bytes / max(profile.bytes, 1))
    elif failure.stage == "forward" and failure.trainable:
        profile = completed(failure, asked)
        is_extrapolated = ran_little(failure) or 4 * failure.so_far.bytes < profile.bytes
        is_lower_bound = is_extrapolated
    else:
        profile = failure.so_far
        is_lower_bound = failure.stage != "optimizer"
    largest = largest_in(profile)
    state = failure.full_state
    if failure.stage == "optimizer":
        # An optimizer works on one tensor at a time on the host, and on all at once on a GPU.
        temporary = failure.trainable if pool.is_gpu and state > failure.trainable else 0
        state += max(asked, temporary)
        working = 0
    else:
        # In backward, a request of a weight's size is for its gradient, which is counted already.
        is_gradient = failure.stage == "backward" and largest < asked <= failure.trainable
        working = max(_WORKING_COPIES * max(largest, 0 if is_gradient else asked), failure.in_flight)
    lasting = parts.get("gradients", 0) + parts.get("optimizer", 0)
    held = lasting + parts.get("activations", 0) + failure.in_flight
    room = None if pool.usable is None else pool.usable + held
    fixed = lasting if is_evaluating else failure.trainable + state
    return Need(profile, working, fixed, room, is_lower_bound, is_extrapolated)


def largest_in(profile: Profile) -> int:
    return max((activation.bytes for activation in profile.activations if not activation.is_weight), default=0)


def scaling_of(profile: Profile) -> int:
    """As `Need.scaling`, for a step that has not run."""
    return sum(
        activation.bytes for activation in profile.activations if not activation.is_weight
    ) + _WORKING_COPIES * largest_in(profile)


def longer_axis(usual: Batch, batch: Batch) -> tuple[int, int, int] | None:
    """The axis with its usual and its new length, if the largest tensor differs in just one besides its first."""
    label = max(batch, key=lambda label: math.prod(batch[label]), default=None)
    if label is None or len(usual.get(label, ())) != len(batch[label]):
        return None
    changed = [
        (axis, *pair) for axis, pair in enumerate(zip(usual[label], batch[label])) if axis and len(set(pair)) > 1
    ]
    return changed[0] if len(changed) == 1 and changed[0][1] else None


def resized(measured: Profile, failure: FailedStep, batch: Batch) -> Profile:
    """The measured step's activations for another batch. Attention weights grow with the square of the length."""
    usual = failure.measured_batch
    seen = failure.so_far
    if not elements(usual) or usual.keys() != batch.keys():
        return measured
    ratio = elements(batch) / elements(usual)
    _, before, now = longer_axis(usual, batch) or (0, 0, 0)
    # A width may happen to equal the usual length. What this step has saved so far tells the two apart.
    failed = (longer_axis(usual, failure.batch) or (0, 0, 0))[2]
    linear = {
        activation.shape[:-2]
        for activation in seen.activations
        if activation.shape[-2:] in ((failed, before), (before, failed))
    }
    linear -= {activation.shape[:-2] for activation in seen.activations if activation.shape[-2:] == (failed, failed)}

    def factor(activation: Activation) -> float:
        if activation.is_weight:
            return 1
        is_square = bool(before) and activation.shape[-2:] == (before, before) and activation.shape[:-2] not in linear
        return ratio * now / before if is_square else ratio

    activations = [
        activation._replace(bytes=int(activation.bytes * factor(activation))) for activation in measured.activations
    ]
    return replace(_scaled(measured, ratio), activations=activations)


def _scaled(profile: Profile, ratio: float) -> Profile:
    return replace(
        profile,
        activations=[
            activation if activation.is_weight else activation._replace(bytes=int(activation.bytes * ratio))
            for activation in profile.activations
        ],
        input_bytes={path: int(size * ratio) for path, size in profile.input_bytes.items()},
    )
