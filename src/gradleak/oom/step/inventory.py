"""The models, optimizers and other tensors that a run keeps from step to step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from torch import Tensor
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.objects import Shapes
from gradleak.heap.reach import tensors_in
from gradleak.heap.roots import Roots
from gradleak.heap.snapshot import Snapshot
from gradleak.oom.step.storages import Tally, gradients_of


def named_modules(model: Module) -> Iterator[tuple[str, Module]]:
    """As `model.named_modules()`, which a subclass may override."""
    stack = [("", model)]
    seen = set()
    while stack:
        path, module = stack.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            children = reversed(list(torch_private.module_registries(module)[0].items()))
            stack += [(f"{path}.{name}" if path else name, child) for name, child in children if child is not None]


def parameters_of(modules: Iterable[Module]) -> list[Tensor]:
    """Without those of their children."""
    return [
        parameter
        for module in modules
        for parameter in torch_private.module_registries(module)[1].values()
        if parameter is not None
    ]


def all_parameters_of(models: Iterable[Module]) -> list[Tensor]:
    return parameters_of(module for model in models for _, module in named_modules(model))


def bare_parameters_of(models: Iterable[Module]) -> list[Tensor]:
    """Those that hold nothing but their data and their gradient."""
    plain = (parameter for parameter in all_parameters_of(models) if type(parameter) is Parameter)
    return [parameter for parameter in plain if not (vars(parameter) or torch_private.hooks_of(parameter))]


def state_of(optimizer: Optimizer) -> list[Tensor]:
    found = []
    for entry in list(vars(optimizer).get("state", {}).values()):
        values = entry.values() if issubclass(type(entry), dict) else (entry,)
        for value in values:
            found += (
                [value] if issubclass(type(value), Tensor) else [tensor for tensor, _ in tensors_in(value, Shapes())]
            )
    return found


def optimized_by(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in vars(optimizer).get("param_groups", ()) for parameter in group["params"]]


class Inventory:
    """Holds the user's objects, so it must not outlive the call that took it.

    Args:
        called: The modules that were seen to run. Any other model, such as an average of the weights, counts among
            the other tensors, unless it is a root of the run.
        stepped: The optimizers that were seen to step.
    """

    def __init__(self, snapshot: Snapshot, called: Sequence[Module], stepped: Iterable[Optimizer]) -> None:
        roots = snapshot.roots
        self.paths: dict[int, str] = {}
        """By the module's identity."""
        self.modules: dict[str, Module] = {}
        self.tensors = [tensor for place in snapshot.places.values() for tensor in place.tensors]
        """All that the snapshot looked at. Of a long container, that is only the newest."""
        self._host_bytes = int(sum(place.size.cpu_bytes for place in snapshot.places.values()))
        self._has_estimates = sum(place.size.tensors for place in snapshot.places.values()) > len(self.tensors)
        self._parts: dict[str, tuple[dict[str, int], Tally]] = {}
        self._models: dict[int, tuple[str, list[tuple[str, Module]]]] = {}
        self._optimizers: list[Optimizer] = []
        self._find_models_and_optimizers(snapshot, called)
        members = self._name_modules(roots, called)
        self.parameters = parameters_of(members)
        self.buffers = [buffer for module in members for buffer in torch_private.module_registries(module)[2].values()]
        known = set(map(id, self.parameters))
        own = set(map(id, roots.own.values()))
        ours = [
            optimizer
            for optimizer in self._optimizers
            if id(optimizer) in own or not known.isdisjoint(map(id, optimized_by(optimizer)))
        ]
        self.optimizers = list({id(optimizer): optimizer for optimizer in (*stepped, *ours)}.values())
        self.parameters += [
            parameter
            for group in map(optimized_by, self.optimizers)
            for parameter in group
            if id(parameter) not in known
        ]
        self.gradients = gradients_of(self.parameters)
        """By the parameter's identity."""

    def parts(self, device: str) -> tuple[dict[str, int], Tally]:
        """The parts that are no activations, whoever saves them, and a new tally that has counted them.

        `other_tensors` has only the buffers so far.
        """
        if device not in self._parts:
            tally = Tally(device)
            parts = {
                "parameters": tally.add(self.parameters),
                "gradients": tally.add(self.gradients.values()),
                "optimizer": sum(tally.add(state_of(optimizer)) for optimizer in self.optimizers),
                "other_tensors": tally.add(self.buffers),
            }
            self._parts[device] = parts, tally
        parts, tally = self._parts[device]
        return dict(parts), tally.copy()

    def add_others(self, tally: Tally, device: str) -> int:
        """The bytes of all tensors that `tally` has not counted yet."""
        found = tally.add(self.tensors)
        if device == "cpu" and self._has_estimates:
            found += max(0, self._host_bytes - Tally("cpu").add(self.tensors))
        return found

    def _find_models_and_optimizers(self, snapshot: Snapshot, called: Sequence[Module]) -> None:
        named: list[tuple[str, Any]] = []
        for place in snapshot.places.values():
            if issubclass(type(place.obj), Module):
                named.append((place.name or place.path, place.obj))
            elif issubclass(type(place.obj), Optimizer) and "state" in vars(place.obj):
                self._optimizers.append(cast(Optimizer, place.obj))
        members: set[int] = set()
        for name, model in (*named, *(("", module) for module in called)):
            if id(model) not in members:
                tree = list(named_modules(model))
                self._models[id(model)] = name, tree
                members.update(id(module) for _, module in tree)

    def _name_modules(self, roots: Roots, called: Sequence[Module]) -> list[Module]:
        """Fill in `paths`, and return the modules of the run's models."""
        ran = set(map(id, called))
        own = set(map(id, roots.own.values()))
        models = [
            (name, tree)
            for identity, (name, tree) in self._models.items()
            if identity in own or not ran or any(id(module) in ran for _, module in tree)
        ]
        # A root may be one layer of a model, as `self` is among the variables of a failed call.
        whole = (tree for _, tree in models if len(torch_private.module_registries(tree[0][1])[0]) > 1)
        own -= {id(module) for tree in whole for _, module in tree[1:]}
        # The framework's root names all that it has, even inside a wrapper such as DistributedDataParallel.
        models.sort(key=lambda model: (id(model[1][0][1]) not in own, -len(model[1])))
        members: dict[int, Module] = {}
        named = []
        for name, tree in models:
            fresh = [(path, module) for path, module in tree if id(module) not in members]
            members.update((id(module), module) for _, module in fresh)
            is_wrapper = 0 < len(fresh) < len(tree) and not parameters_of(module for _, module in fresh)
            if fresh and not is_wrapper:
                named.append((name or objects.name_of(type(tree[0][1])), fresh))
        # A sole model's paths need no prefix, whatever loss modules there are beside it.
        weighty = [tree for _, tree in named if len(named) == 1 or parameters_of(module for _, module in tree)]
        leading = [tree for tree in weighty if id(tree[0][1]) in own] or weighty
        main = leading[0] if len(leading) == 1 else None
        for name, tree in named:
            for path, module in tree:
                if tree is not main:
                    path = f"{name}.{path}" if path else name
                self.paths[id(module)] = path
                self.modules[path] = module
        return list(members.values())
