"""The policy as SGLang calls it."""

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
from lockstep.rollout.collectives import SglangRanks
from lockstep.rollout.speculation.step import Speculator


class ServedModel(torch.nn.Module):
    def __init__(self, spec: ModelSpec, device: torch.device, speculates: bool) -> None:
        super().__init__()
        self.ranks = SglangRanks.current()
        weights = Weights(spec, device, self.ranks)
        self.geometry = weights.local_geometry
        self.device = device
        self.decoder = Decoder(weights)
        self.mtp = MtpHead(weights) if speculates else None
        self.speculator: Speculator | None = None  # made once the caches exist
        if self.ranks.tp_size > 1:
            head = self.decoder.head
            count = -(-self.geometry.vocab_size // self.ranks.tp_size)
            own = head[self.ranks.tp_rank * count :][:count]
            self.decoder.head = torch.cat([own, head.new_zeros(count - len(own), head.shape[1])])
        self.adapter = ServedAdapter(projections(self), device)
        torch.cuda.empty_cache()  # what unpacking needed, which the trainer may want

    @torch.no_grad()
    def forward(self, input_ids: Tensor, positions: Tensor, batch: ForwardBatch, **_: Any) -> LogitsProcessorOutput:
        reader = get_attn_backend()
        sequences = reader.sequences(batch)
        hidden = self.decoder(input_ids, sequences, reader.pools)
        if self.speculator:
            self.speculator.remember(input_ids, hidden, sequences)
        if not batch.forward_mode.is_decode():
            hidden = hidden.index_select(0, sequences.starts[1:] - 1)
        return LogitsProcessorOutput(next_token_logits=self.logits(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ranks.gather(ops.logits(hidden, self.decoder.head), 1)[:, : self.geometry.vocab_size].contiguous()
