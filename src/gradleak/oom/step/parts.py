"""Divides the memory of a step that has just ended into its parts."""

from __future__ import annotations

from gradleak.oom.step.inventory import Inventory
from gradleak.oom.step.profile import Profile, activations_among, profile_of
from gradleak.oom.step.recording import Recording
from gradleak.oom.step.storages import Tally
from gradleak.report.memory import PARTS, StepMemory


def measure_parts(
    inventory: Inventory, recording: Recording | None, awaits_backward: bool, device: str, allocated: int
) -> tuple[StepMemory, Profile]:
    """
    Args:
        recording: None if the step could not be traced.
        allocated: What the device's allocator has given out, or 0 on the host.
    """
    seen = recording or Recording()
    parts, tally = inventory.parts(device)
    saved = activations_among(seen.saved_at_peak(), device, tally.seen)
    profile = profile_of(saved, seen, inventory)
    # What outlives the step and was saved too, as the batch is, must not count twice.
    lasting = [storage for storage in saved if not storage.is_freed()]
    slices = {storage.identity: storage.bytes for storage in lasting if storage.slice_bytes is not None}
    tally.seen.update(storage.identity for storage in lasting if storage.identity not in slices)
    found = inventory.add_others(tally, device)
    found -= sum(size for identity, size in slices.items() if identity in tally.seen)
    # An allocator also knows the tensors that no search finds.
    parts["other_tensors"] += max(found, allocated - sum(parts.values()) - sum(storage.bytes for storage in lasting))
    dropped = {
        id(parameter)
        for parameter in inventory.parameters
        if id(parameter) not in inventory.gradients and Tally(device).add([parameter])
    }
    parts["gradients"] += sum(seen.gradients.get(identity, 0) for identity in dropped)
    if recording is None and not parts["gradients"]:
        del parts["gradients"]
    if recording is None or not recording.is_whole or awaits_backward:
        return StepMemory(device, parts), profile
    return StepMemory(device, in_order({**parts, "activations": profile.bytes}), profile.by_module()), profile


def in_order(parts: dict[str, int]) -> dict[str, int]:
    return {name: parts[name] for name in PARTS if name in parts}
