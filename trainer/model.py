"""Megatron's GPTModel with every slot filled from `rl.model.layers`, so that Megatron itself does no arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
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
from megatron.core.utils import unwrap_model
from torch import Tensor

from lockstep.rl.config import TrainerConfig
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model import layers
from lockstep.rl.model.embedding import ImageRows, embed
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.names import EMBEDDING_KEY, FINAL_NORM_KEY, HEAD_KEY
from lockstep.trainer.batching import MicroBatch
from lockstep.trainer.collectives import MegatronRanks

type Observer = Callable[[MicroBatch, Tensor], None]  # is shown each micro-batch with its last hidden states

# The subclasses below adapt our blocks to Megatron, whose activations are [rows, 1, hidden] and whose blocks return a
# bias beside their output.


@dataclass
class _PackedSeqParams(PackedSeqParams):
    """Carries our description of the batch through Megatron's layers."""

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


class _Layer(TransformerLayer):
    def forward(self, *args: Any, **options: Any) -> Any:
        """Run the layer, and keep nothing if it fails.

        Megatron holds a block's input in an attribute until the block ends. After memory has run out, that input would
        keep the activations of all earlier layers alive during the next attempt.
        """
        try:
            return super().forward(*args, **options)
        except BaseException:
            self.attn_norm_manager = None
            self.mlp_norm_manager = None
            raise


class Embedding(torch.nn.Module):
    """The token embedding. Every rank holds all of it, and looks up only the rows of the batch that it keeps."""

    scatter_to_sequence_parallel = True

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.ranks = MegatronRanks.current()

    def forward(self, input_ids: Tensor, images: ImageRows | None = None, **_: Any) -> Tensor:
        tokens = self.ranks.local_rows(input_ids[0])
        if images:
            images = ImageRows(images.embeddings, self.ranks.local_rows(images.index))
        embedded = embed(self.weight, tokens, images).unsqueeze(1)
        # Recompute passes gradients only to layers whose input asks for one. Without this all would silently be zero.
        return embedded.requires_grad_(torch.is_grad_enabled())


class _Head(torch.nn.Module):
    """The output layer. Every rank holds all of it, and scores its shard of the sampled tokens."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.ranks = MegatronRanks.current()

    def forward(self, hidden: Tensor, batch: MicroBatch, temperature: float, with_entropy: bool) -> Tensor:
        """Compute what `score_responses` returns. No logits are computed for prompts and observations."""
        rows = self._local_tokens(batch.rows)
        targets = self._local_tokens(batch.targets)
        hidden = self.ranks.gather_rows(hidden.squeeze(1)).index_select(0, rows)
        scores = ops.token_logprobs(hidden, self.weight, targets, temperature)[None]
        if with_entropy:
            entropies = ops.entropies(hidden, self.weight, temperature)
            scores = torch.cat([scores, entropies[None]])
        if self.ranks.tp_size == 1:
            return scores
        num_tokens = len(batch.rows)
        return gather_from_tensor_model_parallel_region(scores)[:, :num_tokens]

    def _local_tokens(self, values: Tensor) -> Tensor:
        """This rank's shard of a tensor with one value per sampled token, padded so that all shards are equal."""
        if self.ranks.tp_size == 1:
            return values
        padding = -len(values) % self.ranks.tp_size
        return self.ranks.local_rows(F.pad(values, (0, padding)))


def _bias_dropout_add(training: bool, fused: bool) -> Callable[..., Tensor]:
    """Fill Megatron's slot for the residual connection. There is no bias and no dropout."""

    def add(output_and_bias: tuple[Tensor, None], residual: Tensor, dropout: float) -> Tensor:
        output, _ = output_and_bias
        return layers.add_residual(output, residual)

    return add


def slot(block: Callable[[Weights, str], torch.nn.Module], weights: Weights, key: str) -> Callable[..., Any]:
    """Make a builder for one of Megatron's slots, which ignores Megatron's arguments and loads our block."""
    return lambda *_, **__: block(weights, key)


def layer_spec(weights: Weights, key: str, is_attention: bool) -> ModuleSpec:
    """Describe a Megatron layer that is made of our blocks."""
    mixer = _Attention if is_attention else _GatedDeltaNet

    class Mixer(mixer):  # type: ignore[valid-type, misc]
        """Megatron instantiates this slot only if it is a class."""

        def __init__(self, **_: Any) -> None:
            super().__init__(weights, f"{key}.self_attention")

    submodules = TransformerLayerSubmodules(
        input_layernorm=slot(Norm, weights, f"{key}.input_layernorm"),
        self_attention=ModuleSpec(Mixer, params={"attn_mask_type": AttnMaskType.causal}),
        self_attn_bda=_bias_dropout_add,
        pre_mlp_layernorm=slot(Norm, weights, f"{key}.pre_mlp_layernorm"),
        mlp=slot(_MixtureOfExperts if weights.geometry.experts else _Mlp, weights, f"{key}.mlp"),
        mlp_bda=_bias_dropout_add,
    )
    return ModuleSpec(_Layer, submodules=submodules)


def build_model(weights: Weights, layout: TrainerConfig) -> GPTModel:
    """Build this pipeline stage of the model, which has no parameters until the adapter's masters are added.

    The MTP layer is built apart, or Megatron would add its loss.
    """
    geometry = weights.geometry
    stage = parallel_state.get_pipeline_model_parallel_rank()
    layers_per_stage = geometry.num_layers // layout.pp
    first_layer = stage * layers_per_stage
    layer_specs = [
        layer_spec(weights, f"decoder.layers.{index}", geometry.is_attention(index))
        for index in range(first_layer, first_layer + layers_per_stage)
    ]
    model = GPTModel(
        config=_megatron_config(geometry, layout, weights.device),
        transformer_layer_spec=TransformerBlockSubmodules(layer_specs, layer_norm=slot(Norm, weights, FINAL_NORM_KEY)),
        vocab_size=layout.tp,  # the smallest that Megatron can shard: its embedding and head are replaced below
        max_sequence_length=geometry.max_positions,
        pre_process=stage == 0,
        post_process=stage == layout.pp - 1,
        position_embedding_type="none",
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    if model.pre_process:
        model.embedding = Embedding(weights.tensor(EMBEDDING_KEY))
    if model.post_process:
        model.output_layer = _Head(weights.tensor(EMBEDDING_KEY if geometry.tied else HEAD_KEY))
    assert not list(model.parameters())
    return model


def _megatron_config(geometry: Geometry, layout: TrainerConfig, device: torch.device) -> TransformerConfig:
    return TransformerConfig(
        num_layers=geometry.num_layers,
        hidden_size=geometry.hidden_size,
        ffn_hidden_size=geometry.mlp_size or None,
        num_attention_heads=geometry.heads.num_query_heads,
        num_query_groups=geometry.heads.num_groups,
        kv_channels=geometry.heads.dim,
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
        use_cpu_initialization=device.type == "cpu",
        calculate_per_token_loss=True,
        recompute_granularity="full",
        recompute_method="block",  # the first `recompute_num_layers`, which is set for each micro-batch
        recompute_num_layers=geometry.num_layers // layout.pp,
    )


def packed_seq_params(sequences: Sequences) -> PackedSeqParams:
    """Describe a packed batch to Megatron."""
    return _PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=sequences.starts,
        cu_seqlens_kv=sequences.starts,
        max_seqlen_q=sequences.max_rows,
        max_seqlen_kv=sequences.max_rows,
        sequences=sequences,
    )


def score_responses(
    model: Any, batch: MicroBatch, temperature: float, with_entropy: bool = False, observe: Observer | None = None
) -> Tensor:
    """Run the model, and return a row of the sampled tokens' fp32 logprobs and, if asked for, a row of entropies.

    A pipeline stage before the last returns its hidden states instead.
    """

    def run_head(hidden_states: Tensor, output_layer: _Head, **_: Any) -> Tensor:
        if observe:
            observe(batch, hidden_states.detach())
        return output_layer(hidden_states, batch, temperature, with_entropy)

    embedded = None  # Megatron then embeds the tokens itself
    if batch.images and unwrap_model(model).pre_process:
        embedded = unwrap_model(model).embedding(batch.tokens[None], batch.images)
    return model(
        batch.tokens[None],
        position_ids=batch.sequences.positions[None],
        decoder_input=embedded,
        attention_mask=None,
        packed_seq_params=packed_seq_params(batch.sequences),
        output_processor=run_head,
    )
