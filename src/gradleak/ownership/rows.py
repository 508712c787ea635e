"""Turns a ledger's accounts into rows of plain data, each called what it is."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import Parameter

from gradleak import torch_private
from gradleak.heap import objects
from gradleak.heap.gradients import grad_of
from gradleak.heap.sizes import CUDA_BLOCK, storages_of
from gradleak.ownership.headings import kind_of
from gradleak.ownership.ledger import Account, Ledger
from gradleak.ownership.starting_points import LAST_ERROR_PATHS, is_output
from gradleak.report import units
from gradleak.report.holders import Row

_SMALL_VIEW = 0.5


def rows_of(ledger: Ledger) -> list[Row]:
    """Largest first."""
    rows = []
    for account in ledger.accounts.values():
        has_graph = any(map(torch_private.has_graph, account.tensors))
        for device, size in account.by_device.items():
            rows.append(Row(account.path, size, device, has_graph, _kind(account, device), describe(account, device)))
    return sorted(rows, key=lambda row: -row.bytes)


def _kind(account: Account, device: str) -> str:
    if account.saved_bytes[device] > account.own_bytes[device]:
        return "graph"
    return "object" if is_output(account.path) else kind_of(account.obj)


def describe(account: Account, device: str) -> str:
    obj: Any = account.obj
    kind = kind_of(obj)
    name = objects.name_of(type(obj))
    if account.path in LAST_ERROR_PATHS:
        words = ["the last error's traceback", _contents(account)]
    elif is_output(account.path):
        words = ["IPython's output cache (%reset -f out empties it)", _contents(account)]
    elif kind == "tensor":
        words = [_tensor(obj)]
    elif kind == "optimizer":
        has_weights = any(issubclass(type(tensor), Parameter) for tensor in account.tensors)
        words = [f"optimizer {name}", "its state, and a model's weights" if has_weights else "its state"]
    elif kind == "model":
        words = [f"model {name}", "with gradients" if any(map(_has_gradient, account.tensors)) else ""]
    elif kind == "checkpoint":
        words = ["checkpoint or state dict"]
    else:
        words = ["" if obj is None else name, _contents(account)]
    if kind not in ("tensor", "model", "optimizer"):
        words.append(_pinned_by_views(account, device))
    if saved := account.saved_bytes[device]:
        words.append(f"its autograd graph holds {units.size(saved)}")
    elif account.nodes:
        words.append("with its autograd graph")
    return ", ".join(filter(None, words))


def _contents(account: Account) -> str:
    if len(account.models) > 1:
        return f"holds {len(account.models)} models ({account.model_class})"
    if account.model_class:
        return f"holds model {account.model_class}"
    return units.counted(len(account.tensors), "tensor") if account.tensors else ""


def _tensor(tensor: Tensor) -> str:
    dtype = str(torch_private.read(tensor, "dtype")).removeprefix("torch.")
    if torch_private.read(tensor, "is_nested"):
        return f"nested tensor {dtype}"
    text = f"tensor {list(torch_private.read(tensor, 'shape'))} {dtype}"
    pinned = sum(size for _, size, _ in storages_of(tensor))
    if _is_small_view(_bytes_shown(tensor), pinned):
        text += f", a view of {units.size(_bytes_shown(tensor))} that pins a storage of {units.size(pinned)}"
    return text


def _pinned_by_views(account: Account, device: str) -> str:
    shown = 0
    for tensor in account.tensors:
        shown += _bytes_shown(tensor)
    if _is_small_view(shown, account.own_bytes[device] - len(account.tensors) * CUDA_BLOCK):
        return f"views of {units.size(shown)} that pin larger storages"
    return ""


def _is_small_view(shown: int, pinned: int) -> bool:
    # A GPU rounds every storage up to a whole block.
    return pinned > 2 * CUDA_BLOCK and shown < _SMALL_VIEW * pinned


def _bytes_shown(tensor: Tensor) -> int:
    count = torch_private.read(tensor, "numel")()
    # Asking for the value of a symbolic size would fix it in the graph that is being compiled.
    return int(count * torch_private.read(tensor, "element_size")()) if type(count) is int else 0


def _has_gradient(tensor: Tensor) -> bool:
    return torch_private.is_leaf(tensor) and grad_of(tensor) is not None
