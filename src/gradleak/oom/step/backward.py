"""Follows a backward on paper before it runs: the gradients that are alive at each node."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from gradleak import torch_private
from gradleak.autograd.walk import Walk
from gradleak.oom.step.storages import own_bytes
from gradleak.torch_private import Node

# These give their gradient another shape, and no new storage.
_VIEW = re.compile(r"(T|Transpose|Permute|View|UnsafeView|Reshape|ReshapeAlias|Squeeze|Unsqueeze)Backward")
# What these make of weights alone has no batch axis either.
_OF_WEIGHTS = re.compile(rf"{_VIEW.pattern}|(ToCopy|Clone|Cat|Split\w*|Slice|Select|WeightNorm\w*)Backward")
_RECOMPUTES = re.compile(r"(Checkpoint|Compiled)Function")
_CONVOLUTION = re.compile("Convolution")
_PAIRWISE = re.compile(r"(Mm|Cdist|EuclideanDist)Backward")


class Point(NamedTuple):
    """The gradients while one node runs, in bytes."""

    number: int
    finished: int
    """Those that have reached their weights."""
    of_weights: int
    """Those that are still on their way there."""
    of_activations: int
    square: int
    """The part of `of_activations` that is shaped as attention weights are."""


class Backward(NamedTuple):
    points: list[Point]
    """A view has none, as it adds nothing."""
    gradients: int
    """The bytes that it leaves on the weights."""
    recomputes: bool
    """Whether a node makes activations again, so that the graph does not show all that backward needs."""
    pairs: set[int]
    """The sizes of square products of activations. One of the batch's size compares each example with all others."""


class _Gradient(NamedTuple):
    """The fields of a Point that one gradient adds to."""

    of_weights: int
    of_activations: int
    square: int


class _Alive:
    """The sum of the gradients that are on their way."""

    def __init__(self) -> None:
        self.of_weights = self.of_activations = self.square = 0

    def add(self, gradients: Iterable[_Gradient], sign: int = 1) -> None:
        for of_weights, of_activations, square in gradients:
            self.of_weights += sign * of_weights
            self.of_activations += sign * of_activations
            self.square += sign * square


def follow_backward(walked: Walk, squares: set[tuple[int, int]]) -> Backward | None:
    """None if this torch does not tell the shapes of gradients.

    Args:
        walked: Its nodes are newest first, which is the order in which they run.
        squares: The keys of attention weights, as `square_key` gives them.
    """
    if not walked.nodes or torch_private.gradient_shape(walked.nodes[0], 0) is None:
        return None
    views = _kinds_named(_VIEW, walked)
    convolutions = _kinds_named(_CONVOLUTION, walked)
    products = _kinds_named(_PAIRWISE, walked)
    weights = {id(leaf) for _, leaf in walked.leaves if issubclass(type(leaf.variable), torch.nn.Parameter)}
    of_weights = _nodes_of_weights(walked, weights)
    waiting: defaultdict[int, dict[int, _Gradient]] = defaultdict(dict)
    alive = _Alive()
    finished: set[int] = set()
    finished_bytes = 0
    points = []
    pairs: set[int] = set()
    for node, number in zip(walked.nodes, walked.numbers):
        received = list(waiting.pop(id(node), {}).values())
        passes_on = bool(received) and type(node) in views
        made = []
        freed = [] if passes_on else received.copy()
        finished_before = finished_bytes
        for child, slot in node.next_functions:
            if child is None:
                continue
            identity = id(child)
            gradient = received[0] if passes_on else _gradient_for(child, slot, identity in of_weights, squares)
            made.append(gradient)
            if identity in weights:
                freed.append(gradient)
                finished_bytes += 0 if identity in finished else gradient.of_weights
                finished.add(identity)
            elif waiting[identity].setdefault(slot, gradient) is not gradient:
                freed.append(gradient)  # It is added to the one that came before.
        if not passes_on:
            alive.add(made)
            copies = _convolution_copies(node, received) if type(node) in convolutions else 0
            points.append(Point(number, finished_before, alive.of_weights, alive.of_activations + copies, alive.square))
        alive.add(freed, -1)
        if type(node) in products:
            pairs.update(_side_of_square_product(node, of_weights))
    return Backward(points, finished_bytes, bool(_kinds_named(_RECOMPUTES, walked)), pairs)


def square_key(shape: tuple[int, ...]) -> tuple[int, int] | None:
    """The same for attention weights whether or not their heads have an axis of their own."""
    return (math.prod(shape), shape[-1]) if len(shape) >= 3 and shape[-1] == shape[-2] else None


def _kinds_named(pattern: re.Pattern[str], walked: Walk) -> set[type]:
    return {kind for kind in walked.kinds if pattern.match(kind.__name__)}


def _nodes_of_weights(walked: Walk, weights: set[int]) -> set[int]:
    """With the weights themselves. A shape cannot tell them, as a batch is often as large as a layer is wide."""
    kinds = _kinds_named(_OF_WEIGHTS, walked)
    found = set(weights)
    for node in reversed(walked.nodes):
        if type(node) in kinds and found.issuperset([id(child) for child, _ in node.next_functions]):
            found.add(id(node))
    return found


def _gradient_for(node: Node, slot: int, is_of_weight: bool, squares: set[tuple[int, int]]) -> _Gradient:
    shape, item_bytes = torch_private.gradient_shape(node, slot) or ((), 0)
    size = math.prod(shape) * item_bytes
    if is_of_weight:
        return _Gradient(size, 0, 0)
    return _Gradient(0, size, size if squares and square_key(shape) in squares else 0)


def _side_of_square_product(node: Node, of_weights: set[int]) -> set[int]:
    """Empty unless both factors are activations."""
    factors = [child for child, _ in node.next_functions if child is not None and id(child) not in of_weights]
    shape, _ = torch_private.gradient_shape(node, 0) or ((), 0)
    return set(shape) if len(factors) == 2 and len(set(shape)) == 1 else set()


def _convolution_copies(node: Node, received: Iterable[_Gradient]) -> int:
    """On the host, oneDNN copies the input and the output's gradient into a layout of its own."""
    inputs = next((data for data, _ in torch_private.saved_by(node) if type(data) is torch.Tensor), None)
    if inputs is None or not (inputs.is_cpu and inputs.is_contiguous() and torch.backends.mkldnn.is_available()):
        return 0
    return own_bytes(inputs) + sum(gradient.of_weights + gradient.of_activations for gradient in received)
