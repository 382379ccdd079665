"""Trains the MTP head's adapter to draft what the policy samples.

It learns from the policy's detached hidden states, with a backward pass, a clip and an optimizer of its own. Megatron's
MTP loss would ride on the policy's backward pass and gradient buffers, and miss the samples whose advantage is zero.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionLayer,
    MultiTokenPredictionLayerSubmodules,
)
from torch import Tensor

from lockstep.rl.config import TrainerConfig
from lockstep.rl.formats.weights import Weights
from lockstep.rl.model import layers
from lockstep.rl.model.names import MTP_KEY
from lockstep.rl.model.projection import projections
from lockstep.rl.samples import Example
from lockstep.trainer.batching import MicroBatch
from lockstep.trainer.hooks import without_inference_linears
from lockstep.trainer.model import EMBEDDING, Embedding, Norm, Observer, layer_spec, packed_seq_params, slot


class _Layer(MultiTokenPredictionLayer):
    def _concat_embeddings(self, hidden_states: Tensor, decoder_input: Tensor) -> Tensor:
        """Each rank has the whole projection and its own rows, so there is nothing to gather."""
        return layers.join_for_mtp(self, decoder_input.squeeze(1), hidden_states.squeeze(1)).unsqueeze(1)


def _build_layer(weights: Weights, config: Any) -> _Layer:
    slots = MultiTokenPredictionLayerSubmodules(
        enorm=slot(layers.Norm, weights, f"{MTP_KEY}.enorm"),
        hnorm=slot(layers.Norm, weights, f"{MTP_KEY}.hnorm"),
        layer_norm=slot(Norm, weights, f"{MTP_KEY}.final_layernorm"),
        eh_proj=torch.nn.Identity,
        mtp_model_layer=layer_spec(weights, f"{MTP_KEY}.mtp_model_layer", is_attention=True),
    )
    (config := copy(config)).mtp_num_layers = 1
    with without_inference_linears():
        layer = _Layer(config, slots, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    layer.eh_proj = weights.projection(f"{MTP_KEY}.eh_proj")
    return layer


class MtpLearner:
    """On the last pipeline stage. To draft further, the one layer is given its own output.

    At depth d it attends to the whole history at depth d, where the sampler has depth 1 before the drafts. That can
    cost accepted drafts, and never a token.
    """

    def __init__(self, weights: Weights, model: Any, config: TrainerConfig, depth: int, temperature: float) -> None:
        self.depth = depth
        self.temperature = temperature
        self.max_grad_norm = config.max_grad_norm
        self.layer = _build_layer(weights, model.config)
        self.head = model.output_layer
        if model.pre_process:
            self.embedding = model.embedding
        else:
            is_tied = weights.geometry.tied
            self.embedding = Embedding(self.head.weight if is_tied else weights.tensor(EMBEDDING, torch.bfloat16))
        self.projections = projections(self.layer)
        for projection in self.projections:
            projection.add_masters()
        self.masters = list(self.layer.parameters())
        self.sums = torch.zeros(sum(sizes := [master.numel() for master in self.masters]), device=weights.device)
        for master, gradient in zip(self.masters, self.sums.split(sizes), strict=True):
            master.grad = gradient.view_as(master)
        self.adam = torch.optim.AdamW(self.masters, 0.0, config.adam_betas, weight_decay=config.weight_decay)
        self.loss = self.sums.new_zeros(())
        self.num_targets = 1

    def begin(self, examples: Sequence[Example]) -> Observer:
        """The loss is a mean over these examples, each of which must then be shown to the observer once."""
        depths = (min(self.depth, len(e.prompt_tokens) - 1 + place) for e in examples for place in e.sampled)
        self.num_targets = max(1, sum(depths))
        self.sums.zero_()
        self.loss.zero_()
        for projection in self.projections:
            projection.round_masters()
        return self._learn

    @torch.enable_grad()
    def _learn(self, batch: MicroBatch, hidden: Tensor) -> None:
        """A token is a target at depth d if its sample has a row d before the one that the policy predicts it from.

        The last d rows of a sample read the next sample's tokens, but no target depends on them.
        """
        positions = batch.sequences.positions
        total = self.sums.new_zeros(())
        for ahead in range(1, self.depth + 1):
            following = batch.tokens.roll(-ahead)[None]
            hidden = self.layer.forward_single_position(
                hidden, following, positions[None], self.embedding, packed_seq_params=packed_seq_params(batch.sequences)
            )
            earlier = replace(batch, rows=(batch.rows - ahead).clamp(min=0))
            (logprobs,) = self.head(hidden, earlier, self.temperature, False)
            total = total - logprobs.where(positions[batch.rows] >= ahead, 0).sum() / self.num_targets
        total.backward()
        self.loss += total.detach()

    def reduce(self) -> tuple[float, float]:
        """The loss and the gradient's norm. Tensor-parallel ranks have the same loss and shares of the gradient."""
        if dist.get_world_size() > 1:
            dist.all_reduce(self.sums, group=parallel_state.get_tensor_and_data_parallel_group())
            dist.all_reduce(self.loss, group=parallel_state.get_data_parallel_group())
        return float(self.loss), float(self.sums.norm())

    def update(self, lr: float, grad_norm: float) -> None:
        if 0 < self.max_grad_norm < grad_norm:
            self.sums *= self.max_grad_norm / grad_norm
        self.adam.param_groups[0]["lr"] = lr
        self.adam.step()
