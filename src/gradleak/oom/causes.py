"""Picks the cause of an out-of-memory error: of all that took memory, the one that took most that it need not have."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from gradleak.oom.failed_step import FailedStep
from gradleak.oom.growth import Leak
from gradleak.oom.holders import Held
from gradleak.oom.need import Need
from gradleak.oom.pool import Pool
from gradleak.oom.run import Run
from gradleak.oom.settings import Settings
from gradleak.oom.step.batches import Batch, elements
from gradleak.oom.step.meter import StepMeter

_UNUSUAL_BATCH = 1.15
_UNUSUAL_GRAPH = 1.5
# Less of a GPU than this is not worth blaming on its cache, or on other processes.
_SHARE_OF_GPU = 0.1


class Kind(Enum):
    LEAK = auto()
    BATCH = auto()
    GRAPH = auto()
    """The step saved far more than usual, though its batch is not known to be larger."""
    EARLIER_MODEL = auto()
    """Or its optimizer, or a checkpoint."""
    COLLECTION = auto()
    """One container had most of the memory, and no monitor saw whether it grew."""
    FRAGMENTATION = auto()
    OTHER_PROCESS = auto()
    OUTSIDE_TORCH = auto()
    GRAPHS_IN_EVALUATION = auto()
    GATHERED_LOGITS = auto()
    WEIGHTS = auto()
    EVALUATION = auto()
    OPTIMIZER_STATE = auto()
    FIRST_STEP = auto()
    ONE_STEP = auto()
    UNKNOWN = auto()
    """No monitor saw the steps."""


@dataclass(frozen=True)
class Evidence:
    run: Run
    meter: StepMeter
    pool: Pool
    failure: FailedStep
    need: Need
    leak: Leak | None
    is_evaluating: bool
    held: Held
    settings: Settings

    @property
    def usual_batch(self) -> Batch:
        fitted = sorted(self.failure.fitted, key=elements)
        return fitted[len(fitted) // 2] if fitted else {}

    @property
    def usual_activations(self) -> int:
        return self.meter.profile.bytes if self.meter.profile else 0

    @property
    def is_before_any_step(self) -> bool:
        """Whether the request came with no batch and no model at work, as when a data set is loaded."""
        failure = self.failure
        if not failure.parts:
            return False  # The step could not be measured.
        has_begun = failure.running or failure.batch or failure.so_far.input_bytes or failure.parts.get("activations")
        return not (self.run.steps or has_begun) and failure.stage == "step"

    @property
    def gathered(self) -> int:
        """At most so many bytes are the logits that a Trainer's evaluation has gathered."""
        if not (self.is_evaluating and self.settings.gathered_examples):
            return 0
        before = self.meter.memory.parts.get("other_tensors", 0) if self.meter.memory else 0
        return max(0, self.failure.parts.get("other_tensors", 0) - self.failure.in_flight - before)

    @property
    def outside_gain(self) -> int:
        """Since the step that was measured."""
        before = self.meter.memory.parts.get("outside_torch") if self.meter.memory else None
        return 0 if before is None or self.pool.outside is None else self.pool.outside - before


def kind_of(evidence: Evidence) -> Kind:
    blame = {
        Kind.LEAK: _leak(evidence),
        Kind.BATCH: _batch(evidence),
        Kind.EARLIER_MODEL: _earlier_model(evidence),
        Kind.COLLECTION: _collection(evidence),
        Kind.OTHER_PROCESS: _other_process(evidence),
        Kind.FRAGMENTATION: _fragmentation(evidence),
        Kind.OUTSIDE_TORCH: _outside_torch(evidence),
        Kind.GRAPHS_IN_EVALUATION: _graphs_in_evaluation(evidence),
        Kind.GATHERED_LOGITS: _gathered_logits(evidence),
    }
    # An evaluation's batch is often larger on purpose, as it should need no graph.
    if blame[Kind.GRAPHS_IN_EVALUATION]:
        blame[Kind.BATCH] = 0
    # Logits would have outgrown any cache too.
    if blame[Kind.GATHERED_LOGITS]:
        blame[Kind.FRAGMENTATION] = 0
    # A leak would have used up any memory that the others left it, and it fragments the cache as it goes.
    if blame[Kind.LEAK] and evidence.leak and evidence.leak.bytes >= _SHARE_OF_GPU * evidence.pool.within_reach:
        del blame[Kind.FRAGMENTATION], blame[Kind.OUTSIDE_TORCH], blame[Kind.OTHER_PROCESS]
    # Other processes may have been there all along, and then it is the batch that changed.
    if blame[Kind.BATCH] and not evidence.need.fits:
        blame.pop(Kind.OTHER_PROCESS, None)
    worst = max(blame, key=blame.__getitem__)
    return worst if blame[worst] else _never_fitted(evidence)


def _leak(evidence: Evidence) -> float:
    """A small leak is not the cause if the request would have failed without it."""
    leak = evidence.leak
    pool = evidence.pool
    return leak.bytes if leak and leak.bytes + pool.cached >= pool.shortfall else 0


def _batch(evidence: Evidence) -> float:
    failure = evidence.failure
    need = evidence.need
    size = elements(failure.batch)
    usual = elements(evidence.usual_batch)
    is_unusual = usual and size > _UNUSUAL_BATCH * usual and size > max(map(elements, failure.fitted))
    if not is_unusual or failure.stage == "optimizer" or evidence.run.phase != evidence.meter.phase:
        return 0
    return max(1, need.scaling * (1 - usual / size))


def _earlier_model(evidence: Evidence) -> float:
    """It is not the cause if the step would have failed without it."""
    need = evidence.need
    pool = evidence.pool
    size = sum(leftover.bytes for leftover in evidence.held.leftovers if not leftover.may_be_needed)
    # Outside a step, as in loading, only the request shows what was needed.
    is_in_step = evidence.failure.stage in ("forward", "backward", "optimizer")
    lacking = need.total - need.room if is_in_step and need.room is not None else 0
    return size if size + pool.cached >= pool.shortfall and size >= lacking else 0


def _collection(evidence: Evidence) -> float:
    row = evidence.held.collection
    if evidence.run.was_watched or row is None:
        return 0
    in_all = evidence.pool.allocated or sum(row.bytes for row in evidence.held.rows)
    return row.bytes if 2 * row.bytes > in_all and row.bytes >= evidence.pool.shortfall else 0


def _other_process(evidence: Evidence) -> float:
    pool = evidence.pool
    need = evidence.need
    if pool.is_gpu and pool.total is None and not (pool.allocated or pool.asked or evidence.run.steps):
        return 1  # There was no room even for a context.
    if pool.total is None or pool.allowed or pool.others < max(pool.shortfall, _SHARE_OF_GPU * pool.total):
        return 0
    # A step that has run before needs no estimate to show that it can fit.
    would_fit = evidence.run.steps > 1 or need.total <= (need.room or 0) + pool.others
    return pool.others if would_fit or 2 * pool.others > pool.total else 0


def _fragmentation(evidence: Evidence) -> float:
    pool = evidence.pool
    need = evidence.need
    if pool.total is None or pool.asked is None or pool.cached < max(pool.shortfall, _SHARE_OF_GPU * pool.within_reach):
        return 0
    # Working tensors are the roughest part of the estimate, and the request stands for them here.
    return pool.cached if need.total - need.working <= (need.room or 0) else 0


def _outside_torch(evidence: Evidence) -> float:
    pool = evidence.pool
    gain = evidence.outside_gain
    # JAX and TensorFlow take most of a GPU as they start.
    if not evidence.run.steps and (pool.outside or 0) > 2 * pool.within_reach:
        return pool.outside or 0
    return gain if gain >= max(1, pool.shortfall - pool.cached, _SHARE_OF_GPU * pool.within_reach) else 0


def _graphs_in_evaluation(evidence: Evidence) -> float:
    saved = evidence.failure.parts.get("activations", 0)
    return saved if evidence.is_evaluating and saved >= (evidence.pool.asked or 1) else 0


def _gathered_logits(evidence: Evidence) -> float:
    """They can fill the memory in a few batches. Where growth has had time to show, it is a leak with a diagnosis."""
    pool = evidence.pool
    gathered = evidence.gathered
    if evidence.leak and evidence.leak.finding:
        return 0
    is_large = gathered >= _SHARE_OF_GPU * sum(evidence.failure.parts.values())
    # Joining a batch to them asks for a copy of them all.
    is_copy = not evidence.failure.running and (pool.asked or 0) <= 2 * gathered
    return gathered if is_large and (is_copy or gathered + pool.cached >= pool.shortfall) else 0


def _are_weights_too_large(evidence: Evidence) -> bool:
    """Whether a model was being moved to a device that could not take it even if it had nothing else."""
    failure = evidence.failure
    reach = evidence.pool.within_reach
    is_loading = not (evidence.run.steps or failure.running) and 2 * failure.parts.get("parameters", 0) > reach
    return evidence.pool.is_gpu and is_loading and failure.weights > reach > 0


def _never_fitted(evidence: Evidence) -> Kind:
    run = evidence.run
    meter = evidence.meter
    failure = evidence.failure
    if _are_weights_too_large(evidence):
        return Kind.WEIGHTS
    if not run.was_watched:
        # A request that would not fit even with all tensors gone needs no history to explain it.
        return Kind.ONE_STEP if evidence.pool.shortfall > sum(failure.parts.values()) else Kind.UNKNOWN
    if evidence.is_evaluating:
        return Kind.EVALUATION if run.phase != meter.phase or not run.steps else Kind.ONE_STEP
    if failure.stage == "optimizer" and not (meter.memory and meter.memory.parts.get("optimizer")):
        return Kind.OPTIMIZER_STATE
    # The first step's forward and backward ran before the optimizer had its state.
    if 0 < run.steps <= meter.state_grew_by and failure.parts.get("optimizer", 0) >= evidence.pool.shortfall:
        return Kind.OPTIMIZER_STATE
    if not run.steps:
        return Kind.FIRST_STEP
    is_larger = failure.parts.get("activations", 0) > _UNUSUAL_GRAPH * evidence.usual_activations > 0
    return Kind.GRAPH if is_larger else Kind.ONE_STEP
