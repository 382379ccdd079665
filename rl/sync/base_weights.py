"""Base weights between serving names and the keys of a stock Megatron `GPTModel.state_dict()`, by the name table."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lockstep.rl.errors import SyncError
from lockstep.rl.model.names import Entry, NameTable, canonical


def megatron_keys(entry: Entry) -> list[str]:
    """One key, or for a stack one per expert."""
    if entry.is_experts:
        parent, _, name = entry.key.rpartition(".")
        return [f"{parent}.local_experts.{e}.{name}.weight" for e in range(len(entry.single_experts()))]
    if entry.key.endswith("shared_experts.gate"):
        return [entry.key + "_weight"]
    return [entry.key + ".weight" * entry.is_projection]


def to_megatron(names: NameTable, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Experts may be stacked or single. Part of an entry without the rest, or an unknown name, is an error."""
    left = dict(tensors)
    converted = dict[str, Tensor]()
    for entry in names.entries.values():
        if parts := _take(left, list(entry.tensors())):
            fused = list(parts[0]) if entry.is_experts else [entry.fuse(parts)]
        elif entry.is_experts and (parts := _take(left, [f"{m}.weight" for e in entry.single_experts() for m in e])):
            fused = list(torch.cat(parts).chunk(len(entry.single_experts())))
        else:
            continue
        converted.update(zip(megatron_keys(entry), fused, strict=True))
    if left:
        raise SyncError(f"The serving name {next(iter(left))!r} has no Megatron key in this model.")
    return converted


def to_serving(names: NameTable, state_dict: Mapping[str, Tensor], single_experts: bool = False) -> dict[str, Tensor]:
    left = {canonical(key): tensor for key, tensor in state_dict.items() if not key.endswith("_extra_state")}
    converted: dict[str, Tensor] = {}
    for entry in names.entries.values():
        if not (found := _take(left, megatron_keys(entry))):
            continue
        if not entry.is_experts:
            converted.update(zip(entry.tensors(), (found[0][rows] for rows in entry.rows().values()), strict=True))
        elif single_experts:
            for modules, expert in zip(entry.single_experts(), found, strict=True):
                converted.update(zip((f"{m}.weight" for m in modules), expert.chunk(len(modules)), strict=True))
        else:
            converted.update(dict.fromkeys(entry.tensors(), torch.stack(found)))
    if left:
        raise SyncError(f"The Megatron key {next(iter(left))!r} has no serving name in this model.")
    return converted


def _take(tensors: dict[str, Tensor], wanted: list[str]) -> list[Tensor]:
    """All of them or none."""
    missing = [name for name in wanted if name not in tensors]
    if 0 < len(missing) < len(wanted):
        raise SyncError(f"{missing[0]} is missing, and the tensors that it belongs with are there.")
    return [] if missing else [tensors.pop(name) for name in wanted]
