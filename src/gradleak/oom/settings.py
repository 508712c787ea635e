"""What a run is set up to do, as far as that decides whether it will fit and what would help."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradleak.heap import objects
from gradleak.heap.objects import Shapes

_CUTS = ("max_length", "max_seq_length", "max_seq_len")
_LIMITS = ("model_max_length", "max_position_embeddings", "n_positions", "block_size")
# A tokenizer with no limit has 1e30.
_LONGEST = 10**8


class Length(NamedTuple):
    value: int
    source: str
    """The setting or the data that it comes from, such as `data_collator.max_length`."""
    is_limit: bool = False
    """Whether it is only the most that a model can take, which the data may never come near."""


@dataclass(frozen=True)
class Settings:
    trainer: str | None = None
    """Whose settings a remedy names: "lightning" or "transformers"."""
    batch_size: int | None = None
    """Of training, on each device."""
    accumulation: int = 1
    can_checkpoint: bool = False
    """Whether `gradient_checkpointing=True` would work, and is not set."""
    lengths: tuple[Length, ...] = ()
    """Each is a bound on the length of a batch."""
    longest_example: Length | None = None
    gathered_examples: int = 0
    """How many examples' outputs an evaluation will gather."""
    gathered_length: int | None = None
    """The longest of those examples."""
    gathers_on_host: bool = False
    joins_batches: bool = True
    """Whether each gathered batch is joined to a copy of all that came before it."""


def lengths_in(owners: Mapping[str, object]) -> tuple[Length, ...]:
    """The lengths that these objects or dicts are set up with. It runs none of their code."""
    return tuple(length for path, owner in owners.items() for length in _lengths_of(path, owner))


def part_of(owner: Any, name: str) -> object:
    """An item of a dict, or an object's own attribute."""
    return dict.get(_parts_of(owner), name)


def _parts_of(owner: Any) -> Any:
    return owner if issubclass(type(owner), dict) else objects.attributes(owner, Shapes().of(owner))


def _lengths_of(path: str, owner: object) -> Iterator[Length]:
    parts = _parts_of(owner)
    for name in (*_CUTS, *_LIMITS):
        value = dict.get(parts, name)
        if type(value) is int and 0 < value < _LONGEST:
            yield Length(value, f"{path}.{name}" if path else name, name in _LIMITS)
