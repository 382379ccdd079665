"""Megatron's GPTModel with every slot filled from `rl.model.layers`, so that Megatron itself does no arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import gather_from_tensor_model_parallel_region
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from torch import Tensor

from lockstep.rl.config import TrainerConfig
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model import layers
from lockstep.rl.model.projection import projections
from lockstep.trainer.batching import MicroBatch
from lockstep.trainer.collectives import MegatronRanks

EMBEDDING = "embedding.word_embeddings.weight"
type Observer = Callable[[MicroBatch, Tensor], None]  # of the last hidden states

# Megatron's activations are [rows, 1, hidden], and its blocks return a bias beside their output.


@dataclass
class _Packed(PackedSeqParams):
    sequences: Sequences | None = None


class Norm(layers.Norm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.squeeze(1)).unsqueeze(1)


class _FeedForward:
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Any:
        return super().forward(x.squeeze(1)).unsqueeze(1), None  # type: ignore[misc]


class _Mlp(_FeedForward, layers.Mlp): ...


class _MixtureOfExperts(_FeedForward, layers.MixtureOfExperts): ...


class _Mixer:
    def forward(self, x: Tensor, *_: Any, **options: Any) -> Any:
        sequences = options["packed_seq_params"].sequences
        return super().forward(x.squeeze(1), sequences).unsqueeze(1), None  # type: ignore[misc]


class _Attention(_Mixer, layers.Attention): ...


class _GatedDeltaNet(_Mixer, layers.GatedDeltaNet): ...


class Embedding(torch.nn.Module):
    """Whole on every rank, as the head is: each looks up, and scores, its own rows."""

    scatter_to_sequence_parallel = True

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.ranks = MegatronRanks.current()

    def forward(self, input_ids: Tensor, **_: Any) -> Tensor:
        # Recompute passes gradients only to layers whose input asks for one. Without this all would silently be zero.
        return self.weight[self.ranks.own_rows(input_ids[0])].unsqueeze(1).requires_grad_(torch.is_grad_enabled())


class _Head(torch.nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.ranks = MegatronRanks.current()

    def forward(self, hidden: Tensor, batch: MicroBatch, temperature: float, with_entropy: bool) -> Tensor:
        """Prompts and observations never reach it."""
        rows = batch.rows
        targets = batch.targets
        ranks = self.ranks
        if ranks.tp_size > 1:
            rows, targets = (ranks.own_rows(F.pad(t, (0, -len(t) % ranks.tp_size))) for t in (rows, targets))
        hidden = ranks.all_rows(hidden.squeeze(1)).index_select(0, rows)
        scores = ops.token_logprobs(hidden, self.weight, targets, temperature)[None]
        if with_entropy:
            scores = torch.cat([scores, ops.entropies(hidden, self.weight, temperature)[None]])
        return gather_from_tensor_model_parallel_region(scores)[:, : len(batch.rows)] if ranks.tp_size > 1 else scores


def _residual(training: bool, fused: bool) -> Callable[..., Tensor]:
    return lambda output, residual, dropout: layers.add_residual(output[0], residual)


def slot(block: Callable[[Weights, str], torch.nn.Module], weights: Weights, key: str) -> Callable[..., Any]:
    return lambda *_, **__: block(weights, key)


def layer_spec(weights: Weights, key: str, is_attention: bool) -> ModuleSpec:
    mixer = _Attention if is_attention else _GatedDeltaNet

    class Mixer(mixer):  # type: ignore[valid-type, misc]
        """Megatron instantiates this slot only if it is a class."""

        def __init__(self, **_: Any) -> None:
            super().__init__(weights, f"{key}.self_attention")

    submodules = TransformerLayerSubmodules(
        input_layernorm=slot(Norm, weights, f"{key}.input_layernorm"),
        self_attention=ModuleSpec(Mixer, params={"attn_mask_type": AttnMaskType.causal}),
        self_attn_bda=_residual,
        pre_mlp_layernorm=slot(Norm, weights, f"{key}.pre_mlp_layernorm"),
        mlp=slot(_MixtureOfExperts if weights.geometry.experts else _Mlp, weights, f"{key}.mlp"),
        mlp_bda=_residual,
    )
    return ModuleSpec(TransformerLayer, submodules=submodules)


def build_model(weights: Weights, layout: TrainerConfig) -> GPTModel:
    """Frozen but for the adapter's masters. The MTP layer is built apart, or Megatron would add its loss."""
    g = weights.geometry
    stage = parallel_state.get_pipeline_model_parallel_rank()
    count = g.num_layers // layout.pp
    config = TransformerConfig(
        num_layers=g.num_layers,
        hidden_size=g.hidden_size,
        ffn_hidden_size=g.mlp_size,
        num_attention_heads=g.heads.num_groups * g.heads.per_group,
        num_query_groups=g.heads.num_groups,
        kv_channels=g.heads.dim,
        tensor_model_parallel_size=layout.tp,
        sequence_parallel=layout.tp > 1,
        pipeline_model_parallel_size=layout.pp,
        pipeline_dtype=torch.bfloat16,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # unused, but the default refuses variable lengths
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        transformer_impl="local",
        bf16=True,
        params_dtype=torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=weights.device.type == "cpu",
        calculate_per_token_loss=True,
        recompute_granularity="full",
        recompute_method="block",  # the first `recompute_num_layers`, which is set for each micro-batch
        recompute_num_layers=count,
    )
    block = TransformerBlockSubmodules(
        [
            layer_spec(weights, f"decoder.layers.{i}", g.is_attention(i))
            for i in range(stage * count, (stage + 1) * count)
        ],
        slot(Norm, weights, "decoder.final_layernorm"),
    )
    model = GPTModel(
        *(config, block, layout.tp, g.max_positions),  # a token vocabulary: the embedding and the head are replaced
        pre_process=stage == 0,
        post_process=stage == layout.pp - 1,
        position_embedding_type="none",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    table = cache(lambda key: weights.tensor(key, torch.bfloat16))
    if model.pre_process:
        model.embedding = Embedding(table(EMBEDDING))
    if model.post_process:
        model.output_layer = _Head(table(EMBEDDING if g.tied else "output_layer.weight"))
    assert not list(model.parameters())
    for projection in projections(model):
        projection.add_masters()
    return model


def packed_seq_params(s: Sequences) -> PackedSeqParams:
    return _Packed("thd", s.starts, s.starts, max_seqlen_q=s.max_rows, max_seqlen_kv=s.max_rows, sequences=s)


def score_responses(
    model: Any, batch: MicroBatch, temperature: float, with_entropy: bool = False, observe: Observer | None = None
) -> Tensor:
    """A row with each sampled token's fp32 logprob and, if asked for, one with the entropy there.

    A pipeline stage before the last returns its hidden states instead.
    """

    def head(hidden_states: Tensor, output_layer: _Head, **_: Any) -> Tensor:
        if observe:
            observe(batch, hidden_states.detach())
        return output_layer(hidden_states, batch, temperature, with_entropy)

    s = batch.sequences
    return model(
        batch.tokens[None], s.positions[None], None, packed_seq_params=packed_seq_params(s), output_processor=head
    )
