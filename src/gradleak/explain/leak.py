"""One cause of growth, as data. It holds names and numbers, and no sentence and no object of the user's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from gradleak.trace.lines import Line, Origin
from gradleak.trace.record import Stored


class Cause(Enum):
    HOLDER = auto()
    """A Python object that has a path."""
    FUNCTION_CYCLE = auto()
    GRADIENT_HOOK = auto()
    CREATE_GRAPH = auto()
    PACK_HOOK = auto()
    WRITE_OVER_VIEW = auto()
    AUTOCAST_CACHE = auto()
    SETUP_CONTEXT = auto()
    PYTHON_CYCLE = auto()
    HELD_BY_C = auto()
    NATIVE_LINE = auto()
    PROFILER = auto()
    COPIED_PAGES = auto()
    NO_HOLDER = auto()


CYCLES_THROUGH_CPP = (Cause.GRADIENT_HOOK, Cause.CREATE_GRAPH, Cause.PACK_HOOK, Cause.WRITE_OVER_VIEW)


class Owner(Enum):
    """What kind of thing a holder is, or is a part of."""

    PREDICTIONS = auto()
    """Those that Lightning's `predict` returns."""
    LOGITS = auto()
    """Those that the `transformers` Trainer gathers."""
    KEY_VALUE_CACHE = auto()
    """That of a `transformers` model that is generating."""
    DEFAULT_ARGUMENT = auto()
    PRUNING = auto()
    HOOKS = auto()
    METRIC = auto()
    METRIC_COLLECTION = auto()
    LOGGED_VALUES = auto()
    LRU_CACHE = auto()
    ITERTOOLS_CYCLE = auto()
    PYPLOT = auto()
    EXECUTOR = auto()
    QUEUE = auto()
    FINALIZERS = auto()
    LOG_HANDLERS = auto()
    THREADS = auto()
    EXCEPTIONS = auto()
    STREAM = auto()
    GRADIENT = auto()
    BUFFER = auto()
    PARAMETER = auto()
    OPTIMIZER = auto()
    TENSOR = auto()
    SEQUENCE = auto()
    MAPPING = auto()
    OTHER = auto()


class Closure(Enum):
    """What closes a cycle."""

    ATTRIBUTE = auto()
    SAVED_VIEW = auto()
    CAPTURED_VARIABLE = auto()
    TRACEBACK = auto()


class Limit(NamedTuple):
    """The budget that a leak has spent."""

    grown: float = 0.0
    max_growth: float | None = None
    resource: str | None = None
    """Where that is not memory."""


@dataclass(frozen=True)
class HolderFacts:
    owner: Owner = Owner.OTHER
    variable: str | None = None
    """The name by which code mentions it."""
    has_graph: bool = False
    is_chain: bool = False
    """One tensor whose history grows, and not a growing number of tensors."""
    awaits_backward: bool = False
    """Its graphs are whole, and the loop's steps are only module calls. So it may all be one forward pass."""
    backward_ran: bool = True
    """False if no backward at all was seen while it grew."""
    was_checked: bool = False
    """Whether a traced backward showed if a loss is computed from what it keeps."""
    gets_backward: bool = False
    read_by_same_step: bool = False
    read_by_later_loss: bool = False
    retains_graph: bool = False
    passing_line: Line | None = None
    """The user's call that brings the graph, where a helper only stores what it is given."""
    stored: Stored = Stored.OTHER
    graph_variables: Mapping[Line, frozenset[str]] = field(default_factory=dict)
    graph_fields: tuple[str, ...] = ()
    """Where the graphs are inside each item."""
    item_type: str | None = None
    model_call: Line | None = None
    model: str | None = None
    """The class of the old models that it keeps."""
    model_identities: frozenset[int] = frozenset()
    """Of those among them that have a path of their own."""
    in_library: bool = False
    release_call: str | None = None
    """A public method of its owner's that empties it."""
    releasing_line: Line | None = None
    opened: str | None = None
    bound: int | None = None
    """The most items that its type allows."""
    items: int = 0
    cache_hits: int = 0
    cache_calls: int = 0
    has_tensor_keys: bool = False
    used_bytes: float = 0.0
    pinned_bytes: float = 0.0
    """For one tensor or array of it: the bytes of its elements, and of the storage behind them."""
    is_array_view: bool = False
    from_worker: bool = False
    """Its tensors are in a loader worker's shared memory."""
    ends_with_loop: bool = False
    """Its path starts at a variable of a running function or thread, or at what only the interpreter holds."""
    is_unnamed: bool = False
    """No variable leads to its root."""
    is_result: bool = False
    """The loop that fills it has it in a variable, and so will most likely hand it back."""
    captured_by: str | None = None
    """The function whose closure has it."""
    root_type: str | None = None
    """The class at a root that has only a number, such as `trainer.callbacks[1]`."""
    keeps_alive: str | None = None
    """A class of the user's that is inside each item of a library's holder."""
    other_paths: tuple[str, ...] = ()
    """Further holders with the same cause."""


@dataclass(frozen=True)
class CycleFacts:
    closure: Closure = Closure.ATTRIBUTE
    variable: str | None = None
    """The attribute or captured variable that closes it."""
    function: str | None = None
    """The function that has captured `variable`."""
    is_direct: bool = True
    """Whether the attribute is the output itself."""
    needs_backward: bool = False
    """Backward would break it, and did not run."""
    kept_at: Line | None = None
    """Where a library keeps the user's function."""
    collectable_share: float | None = None
    """Of such cycles, those that a collection frees. None if that is not known."""
    is_collector_on: bool = True
    height: float = 0.0
    """What piles up between two collections: by estimate, and as it was seen."""
    height_seen: float = 0.0
    free_bytes: float | None = None
    unrepairable: str | None = None
    """Why a repair was refused."""


@dataclass(frozen=True)
class MeasureFacts:
    """For growth that no holder accounts for."""

    measure: str = "host_heap"
    also_rising: tuple[str, ...] = ()
    flat: tuple[str, ...] = ()
    is_heap_flat: bool = False
    """Whether the C heap was read often enough to say so."""
    has_stale_nodes: bool = False
    batches_vary: bool = False
    was_searched: bool = True
    was_search_complete: bool = True
    has_growing_tensors: bool = False
    """Whether tensors pile up too, whose holder was not found."""
    may_be_garbage: bool = False
    """Whether Python's objects grow too, many of them are garbage, and no full collection has come since."""
    holders: tuple[str, ...] = ()
    """The types around one unreachable tensor, nearest first."""
    callback: str | None = None
    has_cpp_owner: bool = False
    has_weights: bool = False
    """Whether parameters are among the tensors that pile up."""


@dataclass(frozen=True)
class Leak:
    cause: Cause
    kind: str
    culprit: str
    aliases: tuple[str, ...] = ()
    """Other names under which `ignore` covers it."""
    name: str = ""
    """Of the Function, hook or class that it is about."""
    chain: tuple[str, ...] = ()
    origins: tuple[Origin, ...] = ()
    """Every line that adds to it. The main one is first."""
    library: str | None = None
    """The name and version of the library that the main line is in."""
    holder: HolderFacts = HolderFacts()
    cycle: CycleFacts = CycleFacts()
    measures: MeasureFacts = MeasureFacts()

    device: str = "cpu"
    bytes_per_step: float = 0.0
    nodes_per_step: float = 0.0
    tensors_per_step: float = 0.0
    threads_per_step: float = 0.0
    other_rates: Mapping[str, float] = field(default_factory=dict)
    """What a step uses up besides the memory of `device`, or of that too where the heap fragments."""
    is_lower_bound: bool = False
    bulk: str | None = None
    """The `ctx` attribute that holds most of its bytes."""
    final_bytes: float | None = None
    """Where it will stop, if it has a bound that fits."""

    phase: str = "training"
    is_without_backward: bool = False
    """A check found it only in the calls that it ran no backward for."""
    in_workers: bool = False
    step: int = 0
    """When it reached its present state."""
    began_at: int | None = None
    suspected_at: int | None = None
    measured_at: int | None = None
    bytes_so_far: float = 0.0
    is_proven: bool = False
    spent: Limit | None = None
    is_repaired: bool = False
    is_urgent: bool = False
    """Worth telling while the run goes on."""
    has_stopped: bool = False
    """It has not grown since `measured_at`."""
    is_released: bool = False

    @property
    def origin(self) -> Origin | None:
        return self.origins[0] if self.origins else None

    @property
    def is_confirmed(self) -> bool:
        return self.is_proven or self.spent is not None

    @property
    def has_unused_graphs(self) -> bool:
        return self.holder.has_graph and not self.holder.backward_ran

    @property
    def rates(self) -> dict[str, float]:
        """What a step uses up of each device and other resource. Empty if it will not go on to use up any."""
        is_sawtooth = self.cycle.free_bytes is not None and self.cycle.height < self.cycle.free_bytes
        if self.is_repaired or self.is_released or self.has_stopped or is_sawtooth or self.final_bytes is not None:
            return {}
        rates = {self.device: self.bytes_per_step, **self.other_rates}
        return {resource: rate for resource, rate in rates.items() if rate > 0}


def at_lines(*origins: Origin | None) -> dict[str, Any]:
    """The fields of a Leak that say where it is."""
    found = tuple(origin for origin in origins if origin is not None)
    return {"origins": found, "library": found[0].line.distribution() if found else None}
