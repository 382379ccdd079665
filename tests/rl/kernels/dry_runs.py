"""Runs the real layers at real sizes on a dry card, to learn which kernels a run launches and with what."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from lockstep.rl.config import MAX_DRAFTS
from lockstep.rl.formats import weights as weights_module
from lockstep.rl.formats.quantization import Packing, Quantized
from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.kernels import chunked_delta, ops
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.gpu import backward
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.tree_layout import lay_out
from lockstep.rl.kernels.weights import Fp8, Int4
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.collectives import Ranks
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.names import NameTable, leaf
from lockstep.rl.model.projection import projections
from lockstep.rollout.speculation.step import Requests, Speculator
from tests.dry_card import DRY, dry_card, dry_driver, dry_zeros

CONTEXT = 8192


def qwen(hidden, heads, kv_heads, value_heads, mlp, experts=0):
    """A Qwen3.5 geometry, cut down to one layer of each kind."""
    config = {
        "model_type": "qwen3_5_moe_text" if experts else "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "mtp_num_hidden_layers": 1,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": CONTEXT,
    }
    if experts:
        config["num_experts"] = experts
        config["num_experts_per_tok"] = 8
        config["moe_intermediate_size"] = mlp
        config["shared_expert_intermediate_size"] = mlp
    else:
        config["intermediate_size"] = mlp
    return parse_geometry(config)


def llama(hidden, heads, kv_heads, mlp, vocab, **changes):
    """A geometry of Llama, or of another family with attention in every layer, cut down to one layer."""
    config = {
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
        "num_hidden_layers": 1,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": CONTEXT,
    }
    return parse_geometry(config | changes)


qwen2 = partial(llama, model_type="qwen2", vocab=151936)
qwen3 = partial(llama, model_type="qwen3", vocab=151936, head_dim=128)
qwen3_moe = partial(qwen3, model_type="qwen3_moe", num_experts=128, num_experts_per_tok=8, norm_topk_prob=True)
YARN = {"rope_type": "yarn", "factor": 4.0}

GEOMETRIES = {
    "Qwen3.5-0.8B": qwen(hidden=1024, heads=8, kv_heads=2, value_heads=16, mlp=3584),
    "Qwen3.5-2B": qwen(hidden=2048, heads=8, kv_heads=2, value_heads=16, mlp=6144),
    "Qwen3.5-4B": qwen(hidden=2560, heads=16, kv_heads=4, value_heads=32, mlp=9216),
    "Qwen3.5-9B": qwen(hidden=4096, heads=16, kv_heads=4, value_heads=32, mlp=12288),
    "Qwen3.5-27B": qwen(hidden=5120, heads=24, kv_heads=4, value_heads=48, mlp=17408),
    "Qwen3.5-35B-A3B": qwen(hidden=2048, heads=16, kv_heads=2, value_heads=32, mlp=512, experts=256),
    "Qwen3.5-122B-A10B": qwen(hidden=3072, heads=32, kv_heads=2, value_heads=64, mlp=1024, experts=256),
    "SmolLM2-135M": llama(hidden=576, heads=9, kv_heads=3, mlp=1536, vocab=49152),
    "SmolLM2-360M": llama(hidden=960, heads=15, kv_heads=5, mlp=2560, vocab=49152),
    "SmolLM2-1.7B": llama(hidden=2048, heads=32, kv_heads=32, mlp=8192, vocab=49152),
    "Llama-3.1-8B": llama(hidden=4096, heads=32, kv_heads=8, mlp=14336, vocab=128256),
    "Qwen2.5-0.5B": qwen2(hidden=896, heads=14, kv_heads=2, mlp=4864),
    "Qwen2.5-7B": qwen2(hidden=3584, heads=28, kv_heads=4, mlp=18944, vocab=152064, rope_scaling=YARN),
    "Qwen3-8B": qwen3(hidden=4096, heads=32, kv_heads=8, mlp=12288),
    "Qwen3-14B": qwen3(hidden=5120, heads=40, kv_heads=8, mlp=17408, rope_scaling=YARN),
    "Qwen3-30B-A3B": qwen3_moe(hidden=2048, heads=32, kv_heads=4, mlp=6144, moe_intermediate_size=768),
}


@dataclass(frozen=True)
class Run:
    """The settings that decide which kernels a run compiles."""

    model: str
    rank: int  # of every projection's adapter, the experts' too; 0 for none
    group_size: int = 0  # of packed weights; 0 for bf16
    scale_dtype: torch.dtype = torch.float16
    tp: int = 1
    record: type = Int4  # or Fp8


class DryCheckpoint:
    """What `Weights` asks of a checkpoint, answered with tensors that have no values."""

    def __init__(self, run):
        self.run = run
        self.geometry = GEOMETRIES[run.model]
        self.names = NameTable(self.geometry)
        self.shapes = {}
        for entry in self.names.entries.values():
            self.shapes |= self.sources(entry)

    def is_quantized(self, module):
        return False

    def sources(self, entry):
        if not (entry.is_experts and self.run.group_size):
            return entry.tensors()
        return {f"{module}.weight": shape for expert in entry.single_experts() for module, shape in expert.items()}

    def packing(self, modules, num_inputs, width=None):
        stays_dense = any(leaf(module) in ("in_proj_a", "in_proj_b", "shared_expert_gate") for module in modules)
        if stays_dense or not self.run.group_size:
            return None
        return Packing.fitting(self.run.record, width or num_inputs, self.run.group_size, self.run.scale_dtype)

    def tensor(self, name, device):
        return torch.empty(self.shapes[name], dtype=torch.bfloat16, device=DRY)

    def quantized(self, modules, device):
        num_outputs, num_inputs = self.shapes[f"{modules[0]}.weight"]
        groups = (len(modules), num_outputs, num_inputs // self.run.group_size)
        return Quantized(
            codes=torch.empty(len(modules), num_outputs, num_inputs, dtype=torch.uint8, device=device),
            scales=torch.empty(groups, dtype=self.run.scale_dtype, device=device),
            zeros=None if self.run.record is Fp8 else torch.empty(groups, dtype=torch.uint8, device=device),
        )


class DryRanks(Ranks):
    """The first of several ranks, whose exchanges move nothing."""

    def route(self, x, choices, num_experts, run):
        return super().route(x, choices, num_experts // self.ep_size, run)


class DryModel:
    """One rank's share of a model, and the passes that the sampler and the trainer make over it."""

    def __init__(self, run):
        checkpoint = DryCheckpoint(run)
        adapter = AdapterSpec({})
        if run.rank:
            family = checkpoint.geometry.family
            targets = (
                ["all-linear"] + ["experts"] * family.has_experts + ["shared_expert_gate"] * family.has_shared_expert
            )
            adapter = AdapterSpec.for_targets(checkpoint.names, targets, run.rank, run.rank)
            adapter |= AdapterSpec.for_mtp(checkpoint.names, run.rank, run.rank)
        spec = ModelSpec(Path(), adapter, "packed", split=run.tp)
        with mock.patch.object(weights_module, "Checkpoint", return_value=checkpoint):
            weights = Weights(spec, DRY, DryRanks(tp_size=run.tp, ep_size=run.tp))

        self.geometry = weights.local_geometry
        self.decoder = Decoder(weights)
        self.mtp = MtpHead(weights) if self.geometry.num_mtp_layers else None
        self.pools = [empty_pools(self.geometry, layer) for layer in range(self.geometry.num_layers)]
        self.decoder.embedding.requires_grad_()
        for projection in projections(self.decoder):
            projection.add_masters()

    @torch.no_grad()
    def sample(self, num_requests, num_new_rows):
        """A prefill, or with one new row for each request a decode step, and the draw that follows."""
        sequences = Sequences.whole([num_new_rows] * num_requests, DRY)
        pages = sequences.pages.new_empty(num_requests, CONTEXT)
        sequences = replace(sequences, pages=pages, is_decode=num_new_rows == 1)
        if self.geometry.mrope_section and sequences.is_decode:
            sequences = replace(sequences, rotary_offsets=sequences.positions.new_empty(len(sequences.positions), 3))
        hidden = self.decoder(torch.empty_like(sequences.positions), sequences, self.pools)

        logits = ops.logits(hidden[:num_requests], self.decoder.head)
        temperatures = logits.new_empty(num_requests)
        positions = sequences.positions[:num_requests]
        tokens = for_device(DRY).draw(logits, temperatures, torch.empty_like(positions), positions)
        for_device(DRY).token_logprobs(logits, temperatures, tokens)

    @torch.no_grad()
    def speculate(self, num_requests, num_drafts):
        logits = partial(ops.logits, head=self.decoder.head)
        speculator = Speculator(self.decoder, self.mtp, logits, self.pools, self.pools[-1], num_drafts, dry_zeros)
        integers = torch.empty(num_requests, dtype=torch.int32, device=DRY)
        requests = Requests(
            tokens=integers.long(),
            lengths=integers.long(),
            pages=integers.new_empty(num_requests, CONTEXT),
            states=integers,
            temperatures=integers.float(),
            seeds=integers.long(),
            top_ks=integers,
            top_ps=integers.float(),
        )
        speculator.step(requests)

    def train(self, lengths, shared, with_images=False):
        sequences, _ = lay_out(lengths, shared, DRY)
        if with_images:
            sequences = replace(sequences, rotary_offsets=sequences.positions.new_empty(len(sequences.positions), 3))
        tokens = torch.empty_like(sequences.positions)
        hidden = self.decoder(tokens, sequences)
        ops.token_logprobs(hidden, self.decoder.head.detach(), tokens, 1.0).sum().backward()


def launches_of(runs, card, with_fla):
    """Yield every launch of these runs, in batches from one row to more than any table of tiles tells apart."""
    with _fla_for(card, with_fla):
        for run in runs:
            with dry_card(card=card) as launches:
                model = DryModel(run)
                for num_requests in (1, 8, 16, 32, 64, 128, 256, 512):
                    model.sample(num_requests, num_new_rows=1)
                for num_requests in (1, 2, 4, 8, 64):
                    model.sample(num_requests, num_new_rows=1024)
                if model.mtp:
                    model.speculate(num_requests=1, num_drafts=1)
                    model.speculate(num_requests=64, num_drafts=MAX_DRAFTS)
                model.train([3000, 1096], shared=[0, 0])
                model.train([3000, 1096, 600], shared=[0, 1000, 500])
                if model.geometry.mrope_section:
                    model.train([3000, 1096], shared=[0, 0], with_images=True)
            yield from launches


def empty_pools(geometry, layer):
    """The sampler's cache for one layer."""
    if geometry.is_attention(layer):
        keys = torch.empty(900, geometry.heads.num_groups, geometry.heads.dim, dtype=torch.bfloat16, device=DRY)
        return keys, torch.empty_like(keys)
    delta = geometry.delta
    history = torch.empty(9, delta.conv_channels, delta.conv_width - 1, dtype=torch.bfloat16, device=DRY)
    states = torch.empty(9, delta.num_value_heads, delta.value_dim, delta.key_dim, device=DRY)
    return history, states


@contextmanager
def _fla_for(card, is_accurate):
    """Decide FLA's check against fp64, and have FLA imported afresh, because it reads the card's properties then."""
    earlier = _forget_fla()
    try:
        with (
            dry_driver(card),
            mock.patch.object(torch.cuda, "get_device_capability", return_value=(card.major, card.minor)),
            mock.patch.object(torch.cuda, "get_device_name", return_value=f"NVIDIA {card.name}"),
            mock.patch.object(torch.cuda, "device_count", return_value=1),
            mock.patch.object(backward, "fla_is_accurate", return_value=is_accurate),
            mock.patch.object(chunked_delta, "_chunked_delta_rule", _shape_of_delta_rule),
        ):
            yield
    finally:
        _forget_fla()
        sys.modules.update(earlier)


def _forget_fla():
    backward.pin_fla.cache_clear()
    backward._cache_fla_configs.cache_clear()
    names = [name for name in sys.modules if name.partition(".")[0] == "fla"]
    return {name: sys.modules.pop(name) for name in names}


def _shape_of_delta_rule(queries, keys, values, log_decay, beta, sequences, initial_states, returns_states):
    """Stands in for the torch form, which launches no Triton kernel and reads the lengths from the card."""
    out = values + queries.sum() + keys.sum() + log_decay.sum() + beta.sum()
    if initial_states is not None:
        out = out + initial_states.sum()
    return out, out.sum().expand(len(sequences.states)) if returns_states else None
