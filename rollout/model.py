"""The policy as SGLang calls it. Between blocks every rank has all rows, whereas the trainer's ranks shard them."""

import math
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.kernels import ops
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rl.model.projection import projections
from lockstep.rollout.adapter import ServedAdapter
from lockstep.rollout.caches import CacheMemory
from lockstep.rollout.collectives import SglangRanks
from lockstep.rollout.speculation.step import Speculator


class ServedModel(torch.nn.Module):
    def __init__(self, spec: ModelSpec, device: torch.device, speculates: bool, caches: CacheMemory) -> None:
        super().__init__()
        self.caches = caches
        self.ranks = SglangRanks.current()
        weights = Weights(spec, device, self.ranks)
        self.geometry = weights.local_geometry
        self.device = device
        self.decoder = Decoder(weights)
        self.mtp = MtpHead(weights) if speculates else None
        self.speculator: Speculator | None = None  # made once the caches exist
        if self.ranks.tp_size > 1:
            self.decoder.head = _vocabulary_shard(self.decoder.head, self.ranks)
        self.adapter = ServedAdapter(projections(self), device)
        self.shared_bytes = weights.shared_bytes

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, batch: ForwardBatch, **_: Any) -> LogitsProcessorOutput:
        """Compute the logits of each request's next token."""
        batch_reader = get_attn_backend()
        sequences = batch_reader.sequences(batch)
        images = batch_reader.images
        if images is not None:
            input_ids = input_ids.where(images.index < 0, 0)  # an image's ids are above the vocabulary
        hidden = self.decoder(input_ids, sequences, batch_reader.pools, images)
        if self.speculator:
            self.speculator.fill_cache(input_ids, hidden, sequences, images)
        if not batch.forward_mode.is_decode():
            last_rows = sequences.starts[1:] - 1
            hidden = hidden.index_select(0, last_rows)
        return LogitsProcessorOutput(next_token_logits=self.logits(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute fp32 logits over the whole vocabulary."""
        local_logits = ops.logits(hidden, self.decoder.head)
        padded_logits = self.ranks.gather(local_logits, axis=1)
        return padded_logits[:, : self.geometry.vocab_size].contiguous()


def _vocabulary_shard(head: Tensor, ranks: SglangRanks) -> Tensor:
    """Take this rank's rows of the head, padded with zeros so that all ranks have as many."""
    vocab_size, hidden_size = head.shape
    num_rows = math.ceil(vocab_size / ranks.tp_size)
    first_row = ranks.tp_rank * num_rows
    rows = head[first_row : first_row + num_rows]
    return rows if len(rows) == num_rows else torch.cat([rows, head.new_zeros(num_rows - len(rows), hidden_size)])
