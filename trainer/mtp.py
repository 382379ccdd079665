"""Trains the MTP head's adapter to draft what the policy samples.

It learns from the policy's detached hidden states, with a backward pass, a clip and an optimizer of its own. Megatron's
MTP loss would ride on the policy's backward pass and gradient buffers, and miss the samples whose advantage is zero.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionLayer,
    MultiTokenPredictionLayerSubmodules,
)
from torch import Tensor

from lockstep.rl.config import MtpConfig, TrainerConfig
from lockstep.rl.datum import Datum
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model import layers
from lockstep.rl.model.names import EMBEDDING_KEY, MTP_KEY
from lockstep.rl.model.projection import projections
from lockstep.trainer.batching import MicroBatch
from lockstep.trainer.hooks import without_inference_linears
from lockstep.trainer.model import Embedding, Norm, Observer, layer_spec, packed_seq_params, slot


class _Layer(MultiTokenPredictionLayer):
    def _concat_embeddings(self, hidden_states: Tensor, decoder_input: Tensor) -> Tensor:
        """Join the two inputs. Each rank has the whole projection and its own rows, so it gathers nothing."""
        return layers.join_for_mtp(self, decoder_input.squeeze(1), hidden_states.squeeze(1)).unsqueeze(1)


def _build_layer(weights: Weights, config: Any) -> _Layer:
    slots = MultiTokenPredictionLayerSubmodules(
        enorm=slot(layers.Norm, weights, f"{MTP_KEY}.enorm"),
        hnorm=slot(layers.Norm, weights, f"{MTP_KEY}.hnorm"),
        layer_norm=slot(Norm, weights, f"{MTP_KEY}.final_layernorm"),
        eh_proj=torch.nn.Identity,
        mtp_model_layer=layer_spec(weights, f"{MTP_KEY}.mtp_model_layer", is_attention=True),
    )
    config = copy(config)
    config.mtp_num_layers = 1
    with without_inference_linears():
        layer = _Layer(config, slots, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    layer.eh_proj = weights.projection(f"{MTP_KEY}.eh_proj")
    return layer


class MtpLearner:
    """The MTP head on the last pipeline stage. To draft further, its one layer is given its own output.

    At depth d it attends to the whole history at depth d, where the sampler has depth 1 before the drafts. That can
    cost accepted drafts, and never a token.
    """

    def __init__(self, weights: Weights, model: Any, config: TrainerConfig, mtp: MtpConfig) -> None:
        self.depth = mtp.depth or 1
        self.lr = mtp.lr
        self.max_grad_norm = config.max_grad_norm
        self.layer = _build_layer(weights, model.config)
        self.head = model.output_layer
        self.embedding = Embedding(weights.tensor(EMBEDDING_KEY))
        self.projections = projections(self.layer)
        for projection in self.projections:
            projection.add_masters()

        self.masters = list(self.layer.parameters())
        sizes = [master.numel() for master in self.masters]
        self.gradients = torch.zeros(sum(sizes), device=weights.device)  # one buffer, for one all-reduce
        for master, gradient in zip(self.masters, self.gradients.split(sizes), strict=True):
            master.grad = gradient.view_as(master)
        self.adam = torch.optim.AdamW(self.masters, 0.0, config.adam_betas, weight_decay=config.weight_decay)
        self.loss = self.gradients.new_zeros(())
        self.num_passes = self.gradients.new_zeros(())  # since the gradients were zeroed

    def zero_gradients(self) -> None:
        self.gradients.zero_()
        self.loss.zero_()
        self.num_passes.zero_()

    def begin(self, data: Sequence[Datum], temperature: float) -> Observer:
        """Return an observer that adds the gradient of a mean over these data. It must be shown each of them once."""
        num_targets = 0
        for datum in data:
            predicting_rows = len(datum.prompt_tokens) - 1 + np.flatnonzero(datum.mask)
            num_targets += int(predicting_rows.clip(max=self.depth).sum())
        self.num_passes += 1
        for projection in self.projections:
            projection.round_masters()
        return partial(self._learn, temperature, max(1, num_targets))

    def reduce(self) -> tuple[float, float]:
        """Sum over the ranks, and return the loss and the gradient's norm.

        Tensor-parallel ranks have the same loss, and shards of the gradient.
        """
        if dist.get_world_size() > 1:
            dist.all_reduce(self.gradients, group=parallel_state.get_tensor_and_data_parallel_group())
            dist.all_reduce(self.loss, group=parallel_state.get_data_parallel_group())
        return float(self.loss) / float(self.num_passes), float(self.gradients.norm())

    def step(self, policy_lr: float, grad_norm: float) -> None:
        if 0 < self.max_grad_norm < grad_norm:
            self.gradients *= self.max_grad_norm / grad_norm
        self.adam.param_groups[0]["lr"] = policy_lr if self.lr is None else self.lr
        self.adam.step()

    @torch.enable_grad()
    def _learn(self, temperature: float, num_targets: int, batch: MicroBatch, hidden: Tensor) -> None:
        """Backpropagate the head's loss on one micro-batch.

        A token is a target at depth d if its sample has a row d before the one that the policy predicts it from.
        The last d rows of a sample read any tokens, but no target depends on them.
        """
        positions = batch.sequences.positions
        loss = self.gradients.new_zeros(())
        for depth in range(1, self.depth + 1):
            hidden = self._draft(batch, hidden, _rows_at(batch.sequences, depth))
            shifted = replace(batch, rows=_rows_at(batch.sequences, -depth)[batch.rows])
            (logprobs,) = self.head(hidden, shifted, temperature, False)
            is_target = positions[batch.rows] >= depth
            loss = loss - logprobs.where(is_target, 0).sum() / num_targets
        loss.backward()
        self.loss += loss.detach()

    def _draft(self, batch: MicroBatch, hidden: Tensor, next_rows: Tensor) -> Tensor:
        """Run the layer on each row's hidden state and on the token, or the part of an image, in its `next_rows`."""
        sequences = batch.sequences
        if sequences.rotary_offsets is not None:
            sequences = replace(sequences, rotary_offsets=sequences.rotary_offsets[next_rows])
        images = batch.images.select(next_rows) if batch.images else None
        return self.layer.forward_single_position(
            hidden,
            batch.tokens[next_rows][None],
            sequences.positions[None],
            partial(self.embedding, images=images),
            packed_seq_params=packed_seq_params(sequences),
        )


def _rows_at(sequences: Sequences, offset: int) -> Tensor:
    """For each row, the one that is `offset` positions further along its sample, or any if there is none."""
    positions = (sequences.positions + offset).clamp(0, sequences.pages.shape[1] - 1)
    return sequences.pages[sequences.owners, positions].clamp(max=len(positions) - 1).long()
