"""The words for each remedy, in the settings of the trainer that ran."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gradleak.report import units

_ACTIONS = {
    "no_grad": "Evaluate under torch.no_grad() or torch.inference_mode()",
    "expandable_segments": "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, so that cached blocks can be joined",
    "detach": "Detach what goes into {path} (.detach() or .item()), or delete it. gradleak.Watcher finds the line",
    "keep_less": "Keep less in {path}, or delete it. gradleak.Watcher finds the line that fills it",
    "other_gpu": "Use a GPU that is free, or end the other process (nvidia-smi lists it)",
    "delete": "If you are done with {paths}, delete {them} and call gc.collect(). why_alive() shows any other holder",
    "delete_checkpoint": 'Delete {paths} once it is loaded, or read it with map_location="cpu" and mmap=True',
    "collect": "Call gc.collect() first, to free the earlier model",
    "cut_batch": "Cut the batch to {percent}% of its size",
    "smaller_batch": "Use a batch size of {size}{or_less} in place of {was}, and accumulate gradients to match",
    "smaller_inference_batch": "Use a batch size of {size}{or_less} in place of {was}",
    "shorter_batch": "Cut or skip batches longer than {length} on axis {axis}",
    "lighter_optimizer": "Replace {optimizer} by an optimizer with little state, such as Adafactor or plain SGD",
    "8_bit_state": "Keep the state of {optimizer} in 8 bits, as bitsandbytes does",
    "fused_optimizer": "Pass fused=True to {optimizer}, which then makes no temporary copy of the weights",
    "freeze": "Freeze half of the weights, or shard the model over two devices",
    "checkpoint": "Checkpoint each {block} of {module} (torch.utils.checkpoint)",
    "checkpoint_sequential": "Run {module} through checkpoint_sequential, in {segments} segments",
    "gradient_checkpointing": "Checkpoint each {block} of {module} (gradient_checkpointing=True)",
    "mixed_precision": "Train in mixed precision",
    "half_weights": "Load the weights in half precision, as with model.to(torch.bfloat16)",
    "shard_weights": "Shard the model over several devices, quantize it, or use a smaller one",
    "gather_on_host": "Set eval_accumulation_steps=1, so that the logits are gathered on the host",
    "gather_less": "Give the Trainer a preprocess_logits_for_metrics that keeps only what the metric needs",
}

_SETTINGS: dict[str | None, dict[str, str]] = {
    None: {"mixed_precision": "torch.autocast"},
    "lightning": {
        "smaller_batch": "the DataLoader's batch_size={size}, and accumulate_grad_batches={accumulation}",
        "smaller_inference_batch": "the DataLoader's batch_size={size}",
        "mixed_precision": 'precision="bf16-mixed"',
    },
    "transformers": {
        "smaller_batch": "per_device_train_batch_size={size}, gradient_accumulation_steps={accumulation}",
        "smaller_inference_batch": "per_device_eval_batch_size={size}",
        "lighter_optimizer": 'optim="adafactor"',
        "8_bit_state": 'optim="adamw_bnb_8bit"',
        "fused_optimizer": 'optim="adamw_torch_fused"',
        "mixed_precision": "bf16=True",
    },
}


def words_for(remedy: Mapping[str, Any], trainer: str | None) -> str:
    action = action_of(remedy, trainer)
    if not remedy["saves"]:
        return f"{action}."
    amount = "frees up to" if remedy["id"] in ("expandable_segments", "delete") else "saves about"
    return f"{action}: {amount} {units.size(remedy['saves'])}."


def action_of(remedy: Mapping[str, Any], trainer: str | None) -> str:
    paths = remedy.get("paths", ())
    values = {
        **remedy,
        "paths": " and ".join(paths),
        "them": "it" if len(paths) == 1 else "them",
        "module": remedy.get("module") or "the model",
        "or_less": " or less" if remedy.get("is_upper_bound") else "",
    }
    action = _ACTIONS[remedy["id"]]
    if setting := _SETTINGS[trainer].get(remedy["id"]):
        action += f" ({setting})"
    return action.format_map(values)
