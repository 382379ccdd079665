"""Converts base weights between serving names and the keys of a stock Megatron `GPTModel.state_dict()`."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lockstep.rl.errors import SyncError
from lockstep.rl.model.names import Entry, NameTable, canonical


def megatron_keys(entry: Entry) -> list[str]:
    """The entry's keys in a stock state dict: one key, or for a stack one per expert."""
    if entry.is_experts:
        parent, _, name = entry.key.rpartition(".")
        num_experts = len(entry.single_experts())
        return [f"{parent}.local_experts.{expert}.{name}.weight" for expert in range(num_experts)]
    if entry.key.endswith("shared_experts.gate"):
        return [f"{entry.key}_weight"]
    return [f"{entry.key}.weight" if entry.is_projection else entry.key]


def to_megatron(names: NameTable, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert tensors by serving name into a Megatron state dict.

    Experts may be stacked or single. Part of an entry without the rest, or an unknown name, is an error.
    """
    remaining = dict(tensors)
    converted: dict[str, Tensor] = {}
    for entry in names.entries.values():
        fused = _pop_fused(remaining, entry)
        if fused:
            converted.update(zip(megatron_keys(entry), fused, strict=True))
    if remaining:
        raise SyncError(f"The serving name {next(iter(remaining))!r} has no Megatron key in this model.")
    return converted


def to_serving(names: NameTable, state_dict: Mapping[str, Tensor], single_experts: bool = False) -> dict[str, Tensor]:
    """Convert a Megatron state dict into tensors by serving name. Experts are stacked unless `single_experts`."""
    remaining = {canonical(key): tensor for key, tensor in state_dict.items() if not key.endswith("_extra_state")}
    converted: dict[str, Tensor] = {}
    for entry in names.entries.values():
        fused = _pop_all(remaining, megatron_keys(entry))
        if not fused:
            continue
        if not entry.is_experts:
            for name, rows in zip(entry.tensors(), entry.rows().values(), strict=True):
                converted[name] = fused[0][rows]
        elif single_experts:
            for modules, expert in zip(entry.single_experts(), fused, strict=True):
                for module, weight in zip(modules, expert.chunk(len(modules)), strict=True):
                    converted[f"{module}.weight"] = weight
        else:
            name, _ = entry.only_part()
            converted[name] = torch.stack(fused)
    if remaining:
        raise SyncError(f"The Megatron key {next(iter(remaining))!r} has no serving name in this model.")
    return converted


def _pop_fused(tensors: dict[str, Tensor], entry: Entry) -> list[Tensor]:
    """Remove an entry's serving tensors, and return one tensor for each of its Megatron keys, or none."""
    parts = _pop_all(tensors, list(entry.tensors()))
    if not entry.is_experts:
        return [entry.fuse(parts)] if parts else []
    if parts:
        return list(parts[0].unbind())
    experts = entry.single_experts()
    parts = _pop_all(tensors, [f"{module}.weight" for modules in experts for module in modules])
    return list(torch.cat(parts).chunk(len(experts))) if parts else []


def _pop_all(tensors: dict[str, Tensor], wanted: list[str]) -> list[Tensor]:
    """Remove and return the wanted tensors. Either all of them must be there, or none."""
    missing = [name for name in wanted if name not in tensors]
    if 0 < len(missing) < len(wanted):
        raise SyncError(f"{missing[0]} is missing, and the tensors that it belongs with are there.")
    return [] if missing else [tensors.pop(name) for name in wanted]
