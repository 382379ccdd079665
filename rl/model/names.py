"""The one table between Megatron's keys and serving names. Loading, sync, checkpoints and export all go through it.

Megatron fuses several projections into one weight. Adapters are not fused: each serving module has its own factors,

    decoder.layers.3.self_attention.linear_qkv.lora_A.k_proj  <->  model.layers.3.self_attn.k_proj.lora_A.weight

and the rows of its B are in the serving module's order. A layer's routed experts are two stacks, `gate_up_proj` and
`down_proj`, whose weights and factors have the expert as their first axis.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.rl.errors import SyncError
from lockstep.rl.kernels.records import Heads
from lockstep.rl.model.geometry import Experts, Geometry

type Shape = tuple[int, ...]
FACTORS = ("lora_A", "lora_B")
EMBEDDING_KEY = "embedding.word_embeddings.weight"
FINAL_NORM_KEY = "decoder.final_layernorm"
HEAD_KEY = "output_layer.weight"
MTP_KEY = "mtp.layers.0"  # SGLang drafts with the first MTP layer alone, and no Qwen3.5 has another


@dataclass(frozen=True)
class Entry:
    """One Megatron tensor, or one Megatron projection, and the serving tensors or modules that it is made of."""

    key: str
    parts: Mapping[str, Shape]
    is_projection: bool = False
    heads: Heads | None = None  # set where Megatron interleaves the parts by key-value group
    # For a part that holds queries, keys and values in turn: the number of rows of each.
    sections: Mapping[str, Shape] = field(default_factory=dict)
    is_row_parallel: bool = False  # it sums over the heads or channels that tensor parallelism shards

    @property
    def is_experts(self) -> bool:
        return self.is_projection and is_expert_stack(self._first_shape)

    @property
    def num_inputs(self) -> int:
        """The input width of a projection, which all its parts have in common."""
        return self._first_shape[-1]

    @property
    def _first_shape(self) -> Shape:
        return next(iter(self.parts.values()))

    def only_part(self) -> tuple[str, Shape]:
        """The serving name and the shape of an entry that fuses nothing."""
        (part,) = self.parts.items()
        return part

    def tensors(self) -> dict[str, Shape]:
        """The base weights' serving names. A stack of experts is a bare parameter, not a module with a `weight`."""
        suffix = ".weight" if self.is_projection and not self.is_experts else ""
        return {name + suffix: shape for name, shape in self.parts.items()}

    def single_experts(self) -> list[dict[str, Shape]]:
        """List the modules of each expert of a stack, as named in checkpoints that store experts one by one."""
        name, (num_experts, num_outputs, num_inputs) = self.only_part()
        parent, _, stack = name.rpartition(".")
        modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        shape = (num_outputs // len(modules), num_inputs)
        return [{f"{parent}.{expert}.{module}": shape for module in modules} for expert in range(num_experts)]

    def rows(self) -> dict[str, Tensor]:
        """For each part, the index in Megatron's tensor of each of its rows."""
        num_rows = sum(shape[0] for shape in self.parts.values())
        indices = torch.arange(num_rows, device="cpu")
        return {part: view.flatten() for part, view in self.views(indices).items()}

    def views(self, fused: Tensor) -> dict[str, Tensor]:
        """View each part's rows of a tensor in Megatron's order. Interleaved rows take up several axes."""
        heads = self.heads
        if heads is None:
            row_counts = [shape[0] for shape in self.parts.values()]
            return dict(zip(self.parts, fused.split(row_counts), strict=True))
        num_queries, num_gates, num_keys, num_values = heads.sections
        groups = fused.unflatten(0, (heads.num_groups, -1, heads.dim))
        queries_and_gates, keys, values = groups.split([num_queries + num_gates, num_keys, num_values], 1)
        # A serving q_proj holds each head's query and then its gate. A Megatron group holds all its queries first.
        by_head = queries_and_gates.unflatten(1, (-1, num_queries)).transpose(1, 2)
        return dict(zip(self.parts, (by_head, keys, values), strict=True))

    def fuse(self, parts: list[Tensor]) -> Tensor:
        """Join the parts' tensors into one, with its rows in Megatron's order."""
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self.heads is None:
            return joined
        megatron_rows = torch.cat(list(self.rows().values()))
        return joined[megatron_rows.argsort().to(joined.device)]


def factor_name(module: str, factor: str) -> str:
    return f"{module}.{factor}.weight"


def leaf(module: str) -> str:
    """The last part of a dotted name."""
    return module.rpartition(".")[2]


def is_expert_stack(shape: Shape) -> bool:
    """Whether a projection's weight is [experts, outputs, inputs] and not [outputs, inputs]."""
    return len(shape) == 3


def is_mtp(name: str) -> bool:
    """Whether a serving name or a Megatron key belongs to the MTP head."""
    return name.startswith("mtp.")


def canonical(key: str) -> str:
    """Spell a Megatron key as the table does. Megatron's wrappers add prefixes, and MTP's layer has two names."""
    unwrapped = re.sub(r"^(module\.|language_model\.)+", "", key)
    return unwrapped.replace(".transformer_layer.", ".mtp_model_layer.")


class NameTable:
    """A model's entries by Megatron key: `trunk` is the language model, `mtp` its MTP head, and `entries` both."""

    def __init__(self, geometry: Geometry) -> None:
        self.trunk = {entry.key: entry for entry in _trunk_entries(geometry)}
        self.mtp = {entry.key: entry for entry in _mtp_entries(geometry)}
        self.entries = self.trunk | self.mtp
        self._serving_names = {
            f"{entry.key}.{factor}.{leaf(module)}": factor_name(module, factor)
            for entry in self.entries.values()
            if entry.is_projection
            for module in entry.parts
            for factor in FACTORS
        }
        self._megatron_keys = {name: key for key, name in self._serving_names.items()}

    def projections(self, of_mtp: bool = False) -> dict[str, Shape]:
        """The serving modules that can have an adapter, as [outputs, inputs] or [experts, outputs, inputs]."""
        if of_mtp:
            first_layer = [entry for entry in self.mtp.values() if entry.key.startswith(f"{MTP_KEY}.")]
            entries = [entry for entry in first_layer if not entry.is_experts]
        else:
            entries = list(self.trunk.values())
        return {name: shape for entry in entries if entry.is_projection for name, shape in entry.parts.items()}

    def to_serving(self, key: str) -> str:
        """Translate a LoRA factor's Megatron key to its serving name."""
        name = self._serving_names.get(canonical(key))
        if name is None:
            raise SyncError(f"The Megatron key {key!r} has no serving name in this model.")
        return name

    def to_megatron(self, name: str) -> str:
        """Translate a LoRA factor's serving name to its Megatron key."""
        if name not in self._megatron_keys:
            raise SyncError(f"The serving name {name!r} has no Megatron key in this model.")
        return self._megatron_keys[name]


def _trunk_entries(geometry: Geometry) -> Iterator[Entry]:
    prefix = geometry.family.prefix
    embedding_shape = (geometry.vocab_size, geometry.hidden_size)
    yield Entry(EMBEDDING_KEY, {f"{prefix}embed_tokens.weight": embedding_shape})
    for index in range(geometry.num_layers):
        for entry in _layer_entries(geometry, geometry.is_attention(index)):
            yield _prefixed(entry, f"decoder.layers.{index}.", f"{prefix}layers.{index}.")
    yield Entry(f"{FINAL_NORM_KEY}.weight", {f"{prefix}norm.weight": (geometry.hidden_size,)})
    if not geometry.tied:
        yield Entry(HEAD_KEY, {"lm_head.weight": embedding_shape})


def _mtp_entries(geometry: Geometry) -> Iterator[Entry]:
    if not geometry.num_mtp_layers:
        return
    hidden = geometry.hidden_size
    yield Entry(f"{MTP_KEY}.enorm.weight", {"mtp.pre_fc_norm_embedding.weight": (hidden,)})
    yield Entry(f"{MTP_KEY}.hnorm.weight", {"mtp.pre_fc_norm_hidden.weight": (hidden,)})
    yield Entry(f"{MTP_KEY}.final_layernorm.weight", {"mtp.norm.weight": (hidden,)})
    yield Entry(f"{MTP_KEY}.eh_proj", {"mtp.fc": (hidden, 2 * hidden)}, is_projection=True)
    for index in range(geometry.num_mtp_layers):
        for entry in _layer_entries(geometry, is_attention=True):
            yield _prefixed(entry, f"mtp.layers.{index}.mtp_model_layer.", f"mtp.layers.{index}.")


def _prefixed(entry: Entry, megatron_prefix: str, serving_prefix: str) -> Entry:
    return replace(
        entry,
        key=megatron_prefix + entry.key,
        parts={serving_prefix + name: shape for name, shape in entry.parts.items()},
        sections={serving_prefix + name: sizes for name, sizes in entry.sections.items()},
    )


def _layer_entries(geometry: Geometry, is_attention: bool) -> Iterator[Entry]:
    """List one layer's entries, with keys and names that are relative to the layer."""
    hidden = geometry.hidden_size
    yield Entry("input_layernorm.weight", {"input_layernorm.weight": (hidden,)})
    if is_attention:
        yield from _attention_entries(geometry)
    else:
        yield from _delta_entries(geometry)
    yield Entry("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (hidden,)})
    if geometry.experts is None:
        yield from _mlp_entries(geometry, "mlp", "mlp")
        return
    if geometry.family.has_shared_expert:
        yield from _mlp_entries(geometry, "mlp.shared_experts", "mlp.shared_expert")
        yield Entry("mlp.shared_experts.gate", {"mlp.shared_expert_gate": (1, hidden)}, is_projection=True)
    yield from _expert_entries(geometry.experts, hidden)


def _attention_entries(geometry: Geometry) -> Iterator[Entry]:
    hidden = geometry.hidden_size
    heads = geometry.heads
    query_width = heads.num_query_heads * heads.dim
    gate_width = query_width if heads.gated else 0
    key_width = heads.num_groups * heads.dim
    qkv = {
        "self_attn.q_proj": (query_width + gate_width, hidden),
        "self_attn.k_proj": (key_width, hidden),
        "self_attn.v_proj": (key_width, hidden),
    }
    yield Entry("self_attention.linear_qkv", qkv, is_projection=True, heads=heads)
    if geometry.family.has_qkv_bias:
        for module, (num_outputs, _) in qkv.items():
            yield Entry(f"self_attention.linear_qkv.bias.{leaf(module)}", {f"{module}.bias": (num_outputs,)})
    if geometry.family.has_qk_norm:
        yield Entry("self_attention.q_layernorm.weight", {"self_attn.q_norm.weight": (heads.dim,)})
        yield Entry("self_attention.k_layernorm.weight", {"self_attn.k_norm.weight": (heads.dim,)})
    yield _row_parallel("self_attention.linear_proj", {"self_attn.o_proj": (hidden, query_width)})


def _delta_entries(geometry: Geometry) -> Iterator[Entry]:
    hidden = geometry.hidden_size
    delta = geometry.delta
    assert delta is not None
    qkv_sizes = (delta.key_width, delta.key_width, delta.value_width)
    in_proj = {
        "linear_attn.in_proj_qkv": (delta.conv_channels, hidden),
        "linear_attn.in_proj_z": (delta.value_width, hidden),
        "linear_attn.in_proj_b": (delta.num_value_heads, hidden),
        "linear_attn.in_proj_a": (delta.num_value_heads, hidden),
    }
    yield Entry("self_attention.in_proj", in_proj, is_projection=True, sections={"linear_attn.in_proj_qkv": qkv_sizes})
    yield Entry(
        "self_attention.conv1d.weight",
        {"linear_attn.conv1d.weight": (delta.conv_channels, 1, delta.conv_width)},
        sections={"linear_attn.conv1d.weight": qkv_sizes},
    )
    yield Entry("self_attention.A_log", {"linear_attn.A_log": (delta.num_value_heads,)})
    yield Entry("self_attention.dt_bias", {"linear_attn.dt_bias": (delta.num_value_heads,)})
    yield Entry("self_attention.out_norm.weight", {"linear_attn.norm.weight": (delta.value_dim,)})
    yield _row_parallel("self_attention.out_proj", {"linear_attn.out_proj": (hidden, delta.value_width)})


def _mlp_entries(geometry: Geometry, key: str, name: str) -> Iterator[Entry]:
    hidden = geometry.hidden_size
    size = geometry.mlp_size
    gate_up: dict[str, Shape] = {f"{name}.gate_proj": (size, hidden), f"{name}.up_proj": (size, hidden)}
    yield Entry(f"{key}.linear_fc1", gate_up, is_projection=True)
    yield _row_parallel(f"{key}.linear_fc2", {f"{name}.down_proj": (hidden, size)})


def _expert_entries(experts: Experts, hidden: int) -> Iterator[Entry]:
    gate_up_shape = (experts.count, 2 * experts.size, hidden)
    down_shape = (experts.count, hidden, experts.size)
    yield Entry("mlp.router.weight", {"mlp.gate.weight": (experts.count, hidden)})
    yield Entry("mlp.experts.linear_fc1", {"mlp.experts.gate_up_proj": gate_up_shape}, is_projection=True)
    yield Entry("mlp.experts.linear_fc2", {"mlp.experts.down_proj": down_shape}, is_projection=True)


def _row_parallel(key: str, parts: Mapping[str, Shape]) -> Entry:
    return Entry(key, parts, is_projection=True, is_row_parallel=True)
