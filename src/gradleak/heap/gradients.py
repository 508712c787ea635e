"""A tensor's `.grad`, read while another thread may be clearing it.

`tensor.grad = None` lets go of the GIL after it has freed the gradient, and before the tensor has forgotten it. Reading
`.grad` then crashes the process. So the other threads are checked, and the gradient read, within one call into C,
during which the GIL cannot change hands.
"""

from __future__ import annotations

import dis
import operator
import sys
import time
from collections.abc import Sequence
from itertools import chain, compress, starmap

from torch import Tensor

from gradleak import torch_private
from gradleak.heap.collector import collector_paused

_ASSIGNMENTS = frozenset({dis.opmap["STORE_ATTR"], dis.opmap["DELETE_ATTR"]})
_bytecode_and_offset = operator.attrgetter("f_code.co_code", "f_lasti")
_MOST_TRIES = 10
_PAUSE = 0.0001


def grad_of(tensor: Tensor) -> Tensor | None:
    return grads_of([tensor])[0]


def grads_of(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    """All are None if some thread is in the middle of an assignment at every try, as in a long `zero_grad()`."""
    for _ in range(_MOST_TRIES):
        # A collection could run a finalizer between the check and the reading.
        with collector_paused():
            found = _read_unless_assigning(tensors)
        if len(found) == len(tensors):
            return found
        time.sleep(_PAUSE)
    return [None] * len(tensors)


def _read_unless_assigning(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    # These are all lazy, and run only in `list`.
    frames = chain.from_iterable(map(dict.values, starmap(sys._current_frames, [()])))
    opcodes = starmap(operator.getitem, map(_bytecode_and_offset, frames))
    # The set reads to the end. Frames that were left over would close a cycle through this function's variables.
    is_safe = map(_ASSIGNMENTS.isdisjoint, map(set, [opcodes]))
    return list(map(torch_private.unguarded_grad_of, chain.from_iterable(compress([tensors], is_safe))))
