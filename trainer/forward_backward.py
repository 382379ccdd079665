"""Forward and backward passes over micro-batches, by Megatron's schedule for the layout."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from lockstep.rl.algorithms.losses import LossInputs, Objective, policy_loss
from lockstep.rl.config import TrainerConfig
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.samples import Example
from lockstep.trainer.batching import MicroBatch, share_out
from lockstep.trainer.distributed import from_every_rank
from lockstep.trainer.model import Observer, score_responses
from lockstep.trainer.recompute import MemoryBudget, layers_to_recompute, mtp_bytes

NUM_TERMS = 5


@dataclass(frozen=True)
class Result:
    """Of one micro-batch. Only the last pipeline stage has any."""

    batch: MicroBatch
    logprobs: Tensor
    terms: Tensor | None  # the fields of LossOutputs


@dataclass
class Passes:
    model: Any
    config: TrainerConfig
    objective: Objective
    temperature: float
    geometry: Geometry  # of this rank's share of a layer
    device: torch.device
    mtp_depth: int  # 0 unless this stage trains the MTP head

    def __post_init__(self) -> None:
        self.room = MemoryBudget(self.device)

    def micro_batches(self, examples: Sequence[Example], chosen: Sequence[int]) -> list[MicroBatch]:
        """This data-parallel rank's."""
        lengths = [len(examples[index].inputs) for index in chosen]
        config = self.config
        bins = share_out(lengths, config.tokens_per_batch, config.dp)[parallel_state.get_data_parallel_rank()]
        return [MicroBatch.of(examples, [chosen[place] for place in own], self.device, config.tp) for own in bins]

    @torch.no_grad()
    def forward(self, batches: list[MicroBatch], observe: Observer | None = None) -> list[Result]:
        return self._run(batches, observe, forward_only=True)

    def with_base_logprobs(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """The projections must hold the reference policy's adapter."""
        return [replace(result.batch, base_logprobs=result.logprobs) for result in self.forward(batches)] or batches

    def backpropagate(self, batches: list[MicroBatch], observe: Observer | None = None) -> list[Result]:
        return self._run(batches, observe, forward_only=False)

    def layers_to_recompute(self, sizes: Sequence[int]) -> list[int]:
        """Of this stage's, for each micro-batch. It holds as many at a time as there are stages from it on."""
        g = replace(self.geometry, num_layers=self.geometry.num_layers // self.config.pp)
        if self.config.recompute is not None:
            return [g.num_layers if self.config.recompute else 0] * len(sizes)
        in_flight = self.config.pp - parallel_state.get_pipeline_model_parallel_rank()
        room = self.room.measure()
        return [layers_to_recompute(g, n, room - mtp_bytes(g, n, self.mtp_depth), in_flight) for n in sizes]

    def _run(self, batches: list[MicroBatch], observe: Observer | None, forward_only: bool) -> list[Result]:
        if not batches:
            return []
        recomputed = [0] * len(batches) if forward_only else self.layers_to_recompute([len(b.tokens) for b in batches])
        if self.config.num_ranks > 1 and not forward_only:  # a recomputed layer repeats its exchanges
            recomputed = [max(from_every_rank(max(recomputed)))] * len(batches)
        # Megatron divides the gradient by the sum of all counts. The weights have done that already.
        counts = [int(parallel_state.get_data_parallel_rank() == 0)] + [0] * (len(batches) - 1)
        return get_forward_backward_func()(
            forward_step_func=partial(self._forward, observe),
            data_iterator=zip(batches, counts, recomputed, strict=True),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self.config.tokens_per_batch,
            micro_batch_size=1,
            forward_only=forward_only,
        )

    def _forward(self, observe: Observer | None, data: Iterator[Any], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        batch, count, self.model.config.recompute_num_layers = next(data)
        with_entropy = torch.is_grad_enabled() and self.objective.entropy_coef > 0
        scores = score_responses(model, batch, self.temperature, with_entropy, observe)
        return scores, partial(self._loss, batch, count)

    def _loss(self, batch: MicroBatch, count: int, scores: Tensor) -> tuple[Tensor, Tensor, Result]:
        logprobs, *entropies = scores
        # Not `torch.tensor`, whose copy would wait for the card between the two passes.
        counted = logprobs.new_full((), count, dtype=torch.int)
        if not torch.is_grad_enabled():
            return logprobs.new_zeros(()), counted, Result(batch, logprobs, None)
        known = batch.sampled_logprobs, batch.advantages, batch.weights, batch.lengths, batch.base_logprobs
        out = policy_loss(LossInputs(logprobs, *known, *entropies), self.objective)
        terms = torch.stack([out.loss, out.pg_loss, out.kl_loss, out.entropy_loss, out.num_clipped]).detach()
        return out.loss, counted, Result(batch, logprobs.detach(), terms)


def logprobs_of(results: list[Result]) -> dict[int, Tensor]:
    """Of the examples on all ranks, by index."""
    own = {
        index: piece.numpy()
        for result in _once(results)
        for index, piece in zip(result.batch.indices, result.logprobs.cpu().split(result.batch.lengths), strict=False)
    }
    return {index: torch.from_numpy(piece) for found in from_every_rank(own) for index, piece in found.items()}


def terms_of(results: list[Result]) -> list[float]:
    """Summed over all ranks."""
    own = sum((result.terms.cpu() for result in _once(results) if result.terms is not None), torch.zeros(NUM_TERMS))
    return [sum(values) for values in zip(*from_every_rank(own.tolist()), strict=True)]


def _once(results: list[Result]) -> list[Result]:
    """Tensor-parallel ranks have the same."""
    return results if parallel_state.get_tensor_model_parallel_rank() == 0 else []
