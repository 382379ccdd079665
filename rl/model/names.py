"""The one table between Megatron's keys and serving names. Loading, sync, checkpoints and export all go through it.

Megatron fuses several projections into one weight. Adapters are not fused: each serving module has its own pair,

    decoder.layers.3.self_attention.linear_qkv.lora_A.k_proj  <->  model.layers.3.self_attn.k_proj.lora_A.weight

and the rows of its B are in the serving module's order. A layer's routed experts are two stacks, `gate_up_proj` and
`down_proj`, whose weights and pairs have the expert as their first axis.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from lockstep.rl.errors import SyncError
from lockstep.rl.kernels.records import Heads
from lockstep.rl.model.geometry import Geometry

type Shape = tuple[int, ...]
FACTORS = ("lora_A", "lora_B")
MTP_KEY = "mtp.layers.0"  # SGLang drafts with the first MTP layer alone, and no Qwen3.5 has another


@dataclass(frozen=True)
class Entry:
    """One Megatron tensor, or one Megatron projection, and the serving tensors or modules that it is made of."""

    key: str
    parts: Mapping[str, Shape]
    is_projection: bool = False
    heads: Heads | None = None  # set where Megatron interleaves the parts by key-value group
    sections: Mapping[str, Shape] = field(
        default_factory=dict
    )  # of the parts that hold queries, keys and values in turn
    ends_block: bool = False  # it sums over the heads or channels that tensor parallelism shares out

    @property
    def is_experts(self) -> bool:
        return self.is_projection and len(next(iter(self.parts.values()))) == 3

    def tensors(self) -> dict[str, Shape]:
        """The base weights' serving names. A stack of experts is a bare parameter, not a module with a `weight`."""
        suffix = ".weight" if self.is_projection and not self.is_experts else ""
        return {name + suffix: shape for name, shape in self.parts.items()}

    def single_experts(self) -> list[dict[str, Shape]]:
        """For a stack, the modules that each expert has in checkpoints that store them one by one."""
        ((name, (count, outputs, inputs)),) = self.parts.items()
        parent, _, stack = name.rpartition(".")
        modules = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        return [{f"{parent}.{e}.{m}": (outputs // len(modules), inputs) for m in modules} for e in range(count)]

    def order(self) -> Tensor:
        """Megatron's row i is row `order[i]` of the parts laid end to end."""
        return torch.cat(list(self.rows().values())).argsort()

    def rows(self) -> dict[str, Tensor]:
        """For each part, the Megatron row of each of its rows."""
        rows = torch.arange(sum(shape[0] for shape in self.parts.values()), device="cpu")
        return {part: view.flatten() for part, view in self.views(rows).items()}

    def views(self, fused: Tensor) -> dict[str, Tensor]:
        """Each part's rows of a tensor in Megatron's order, uncopied. Interleaved rows take up several axes."""
        if (h := self.heads) is None:
            return dict(zip(self.parts, fused.split([shape[0] for shape in self.parts.values()]), strict=True))
        # A serving q_proj holds each head's query and then its gate. A Megatron group holds all its queries first.
        q, k, v = fused.unflatten(0, (h.num_groups, -1, h.dim)).split([sum(h.sections[:2]), 1, 1], 1)
        return dict(zip(self.parts, (q.unflatten(1, (-1, h.per_group)).transpose(1, 2), k, v), strict=True))

    def fuse(self, parts: list[Tensor]) -> Tensor:
        joined = torch.cat(parts) if len(parts) > 1 else parts[0]
        return joined if self.heads is None else joined[self.order().to(joined.device)]


def factor_name(module: str, factor: str) -> str:
    return f"{module}.{factor}.weight"


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def is_mtp(name: str) -> bool:
    """For serving names and Megatron's keys alike."""
    return name.startswith("mtp.")


def canonical(key: str) -> str:
    """Megatron's wrappers add prefixes, and it has two names for MTP's layer."""
    return re.sub(r"^(module\.|language_model\.)+", "", key).replace(".transformer_layer.", ".mtp_model_layer.")


class NameTable:
    def __init__(self, geometry: Geometry) -> None:
        self.trunk = {entry.key: entry for entry in _trunk(geometry)}
        self.mtp = {entry.key: entry for entry in _mtp(geometry)}
        self.entries = self.trunk | self.mtp
        self._serving = {
            f"{entry.key}.{factor}.{leaf(module)}": factor_name(module, factor)
            for entry in self.entries.values()
            if entry.is_projection
            for module in entry.parts
            for factor in FACTORS
        }
        self._megatron = {name: key for key, name in self._serving.items()}

    def projections(self, of_mtp: bool = False) -> dict[str, Shape]:
        """The serving modules that can have an adapter, as [outputs, inputs] or [experts, outputs, inputs]."""
        if of_mtp:
            entries = [e for key, e in self.mtp.items() if key.startswith(f"{MTP_KEY}.") and not e.is_experts]
        else:
            entries = list(self.trunk.values())
        return {name: shape for e in entries if e.is_projection for name, shape in e.parts.items()}

    def to_serving(self, key: str) -> str:
        """An adapter tensor's serving name."""
        bare = canonical(key)
        if bare not in self._serving:
            raise SyncError(f"The Megatron key {key!r} has no serving name in this model.")
        return self._serving[bare]

    def to_megatron(self, name: str) -> str:
        if name not in self._megatron:
            raise SyncError(f"The serving name {name!r} has no Megatron key in this model.")
        return self._megatron[name]


def _trunk(g: Geometry) -> Iterator[Entry]:
    prefix = g.family.prefix
    table = (g.vocab_size, g.hidden_size)
    yield Entry("embedding.word_embeddings.weight", {prefix + "embed_tokens.weight": table})
    for i in range(g.num_layers):
        yield from _layer(g, f"decoder.layers.{i}.", f"{prefix}layers.{i}.", g.is_attention(i))
    yield Entry("decoder.final_layernorm.weight", {prefix + "norm.weight": (g.hidden_size,)})
    if not g.tied:
        yield Entry("output_layer.weight", {"lm_head.weight": table})


def _mtp(g: Geometry) -> Iterator[Entry]:
    if g.num_mtp_layers:
        norms = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "final_layernorm": "norm"}
        for key, name in norms.items():
            yield Entry(f"{MTP_KEY}.{key}.weight", {f"mtp.{name}.weight": (g.hidden_size,)})
        yield Entry(f"{MTP_KEY}.eh_proj", {"mtp.fc": (g.hidden_size, 2 * g.hidden_size)}, is_projection=True)
    for i in range(g.num_mtp_layers):
        yield from _layer(g, f"mtp.layers.{i}.mtp_model_layer.", f"mtp.layers.{i}.", is_attention=True)


def _layer(g: Geometry, megatron: str, serving: str, is_attention: bool) -> Iterator[Entry]:
    hidden = g.hidden_size

    def tensor(key: str, name: str, *shape: int) -> Entry:
        return Entry(megatron + key, {serving + name: shape})

    def projection(key: str, inputs: int, outputs: dict[str, int], heads: Heads | None = None) -> Entry:
        return Entry(megatron + key, {serving + name: (n, inputs) for name, n in outputs.items()}, True, heads)

    def last(key: str, inputs: int, name: str) -> Entry:
        return replace(projection(key, inputs, {name: hidden}), ends_block=True)

    def in_sections(entry: Entry, sizes: Shape) -> Entry:
        return replace(entry, sections={next(iter(entry.parts)): sizes})

    yield tensor("input_layernorm.weight", "input_layernorm.weight", hidden)
    if is_attention:
        q, gate, k, v = (g.heads.num_groups * n * g.heads.dim for n in g.heads.sections)
        outputs = {"self_attn.q_proj": q + gate, "self_attn.k_proj": k, "self_attn.v_proj": v}
        yield projection("self_attention.linear_qkv", hidden, outputs, g.heads)
        if g.family.hybrid:
            yield tensor("self_attention.q_layernorm.weight", "self_attn.q_norm.weight", g.heads.dim)
            yield tensor("self_attention.k_layernorm.weight", "self_attn.k_norm.weight", g.heads.dim)
        yield last("self_attention.linear_proj", q, "self_attn.o_proj")
    else:
        d = g.delta
        assert d is not None
        widths = {"qkv": d.conv_channels, "z": d.value_width, "b": d.num_value_heads, "a": d.num_value_heads}
        fused = projection("self_attention.in_proj", hidden, {f"linear_attn.in_proj_{x}": n for x, n in widths.items()})
        taps = tensor("self_attention.conv1d.weight", "linear_attn.conv1d.weight", d.conv_channels, 1, d.conv_width)
        for entry in (fused, taps):
            yield in_sections(entry, (d.num_key_heads * d.key_dim,) * 2 + (d.value_width,))
        yield tensor("self_attention.A_log", "linear_attn.A_log", d.num_value_heads)
        yield tensor("self_attention.dt_bias", "linear_attn.dt_bias", d.num_value_heads)
        yield tensor("self_attention.out_norm.weight", "linear_attn.norm.weight", d.value_dim)
        yield last("self_attention.out_proj", d.value_width, "linear_attn.out_proj")
    yield tensor("pre_mlp_layernorm.weight", "post_attention_layernorm.weight", hidden)
    key, name = ("mlp.shared_experts.", "mlp.shared_expert.") if g.experts else ("mlp.", "mlp.")
    yield projection(key + "linear_fc1", hidden, {name + "gate_proj": g.mlp_size, name + "up_proj": g.mlp_size})
    yield last(key + "linear_fc2", g.mlp_size, name + "down_proj")
    if e := g.experts:
        yield projection(key + "gate", hidden, {"mlp.shared_expert_gate": 1})
        yield tensor("mlp.router.weight", "mlp.gate.weight", e.count, hidden)
        stacks = {"linear_fc1": ("gate_up_proj", 2 * e.size, hidden), "linear_fc2": ("down_proj", hidden, e.size)}
        for key, (name, *shape) in stacks.items():
            yield Entry(f"{megatron}mlp.experts.{key}", {f"{serving}mlp.experts.{name}": (e.count, *shape)}, True)
