"""Forward and backward passes over micro-batches, by Megatron's schedule for the layout."""

import math
import numbers
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from lockstep.rl.config import TrainerConfig
from lockstep.rl.datum import Datum, DatumTensors, Loss, is_tokenwise
from lockstep.rl.errors import UserError
from lockstep.rl.memory.plans import TrainerPlan
from lockstep.rl.memory.usage import is_out_of_memory
from lockstep.rl.protocols import PassOutput
from lockstep.trainer.batching import MicroBatch
from lockstep.trainer.distributed import from_every_rank
from lockstep.trainer.model import Observer, score_responses
from lockstep.trainer.packing import micro_batches
from lockstep.trainer.prefixes import Pack
from lockstep.trainer.sizing import Savings, TrainerSizing


@dataclass(frozen=True)
class Pass:
    """What is done with each micro-batch."""

    temperature: float
    loss: Loss | None = None  # without one, there is no backward pass
    with_entropies: bool = False
    observe: Observer | None = None
    model: Any = None  # in place of the policy's, for a pass without a loss


@dataclass(frozen=True)
class MicroBatchOutput:
    """Only the last pipeline stage has any."""

    batch: MicroBatch
    logprobs: Tensor
    losses: Tensor | None = None  # one for each call of the loss
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # one value for each call that reports the name
    failure: str | None = None  # the traceback of the loss function


class PassRunner:
    def __init__(
        self, model: Any, config: TrainerConfig, sizing: TrainerSizing, plan: TrainerPlan, device: torch.device
    ) -> None:
        self.model = model
        self.config = config
        self.sizing = sizing
        self.plan = plan
        self.device = device

    def run(self, data: Sequence[Datum], indices: Sequence[int], pass_: Pass) -> list[MicroBatchOutput]:
        """Run this data-parallel rank's part of the chosen data. Gradients add up, and are not reduced over ranks."""
        forward_only = pass_.loss is None
        batches = self._micro_batches(data, indices, pass_.loss)
        if not batches:
            return []
        savings = [Savings(0)] * len(batches)
        if not forward_only:
            savings = [self.sizing.savings(batch.num_tokens, self.plan.room) for batch in batches]
            if self.config.num_ranks > 1:  # a recomputed layer repeats its exchanges, so all ranks must agree
                savings = [max(from_every_rank(max(savings)))] * len(batches)
        with torch.set_grad_enabled(not forward_only):
            return get_forward_backward_func()(
                forward_step_func=partial(self._forward, pass_),
                data_iterator=zip(batches, savings, strict=True),
                model=[self.model if pass_.model is None else pass_.model],
                num_microbatches=len(batches),
                seq_length=self.plan.tokens_per_batch,
                micro_batch_size=1,
                forward_only=forward_only,
            )

    def packs(self, data: Sequence[Datum], indices: Sequence[int]) -> list[list[Pack]]:
        """Divide the chosen data into the micro-batches of each data-parallel rank."""
        return micro_batches(data, indices, self.plan, self.config.dp, self.sizing.shares_prefixes)

    def _micro_batches(self, data: Sequence[Datum], indices: Sequence[int], loss: Loss | None) -> list[MicroBatch]:
        own_packs = self.packs(data, indices)[parallel_state.get_data_parallel_rank()]
        return [MicroBatch.of(data, pack, self.device, self.config.tp, loss) for pack in own_packs]

    def _forward(self, pass_: Pass, batches: Iterator[Any], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        """Megatron's `forward_step_func`."""
        batch, savings = next(batches)
        model.config.recompute_num_layers = savings.num_recomputed
        on_host = torch.autograd.graph.save_on_cpu(pin_memory=self.device.type == "cuda")
        with on_host if savings.offloads else nullcontext():
            scores = score_responses(model, batch.with_images(), pass_.temperature, pass_.with_entropies, pass_.observe)
        return scores, partial(_loss_step, pass_, batch)


def gather_outputs(outputs: Sequence[MicroBatchOutput]) -> PassOutput:
    """Collect the logprobs of all ranks, and sum their losses and metrics. If the loss failed on any, all raise."""
    failures = [output.failure for output in outputs if output.failure]
    if parallel_state.get_tensor_model_parallel_rank() > 0:  # the first has the same
        outputs = []
    logprobs: dict[int, np.ndarray] = {}
    losses: list[float] = []
    metrics: list[tuple[str, list[float]]] = []
    for output in outputs:
        pieces = output.logprobs.cpu().split(output.batch.lengths)
        logprobs |= {index: piece.numpy() for index, piece in zip(output.batch.indices, pieces, strict=False)}
        losses += [] if output.losses is None else output.losses.tolist()
        metrics += [(name, values.tolist()) for name, values in output.metrics.items()]

    all_logprobs: dict[int, np.ndarray] = {}
    all_losses: list[float] = []
    all_metrics: dict[str, list[float]] = defaultdict(list)
    for rank_failures, rank_logprobs, rank_losses, rank_metrics in from_every_rank(
        (failures, logprobs, losses, metrics)
    ):
        if rank_failures:
            raise UserError(f"The loss function failed:\n{rank_failures[0]}")
        all_logprobs |= rank_logprobs
        all_losses += rank_losses
        for name, values in rank_metrics:
            all_metrics[name] += values
    return PassOutput(_sum(all_losses), {name: _sum(values) for name, values in all_metrics.items()}, all_logprobs)


def _loss_step(pass_: Pass, batch: MicroBatch, scores: Tensor) -> tuple[Tensor, Tensor, MicroBatchOutput]:
    """Return what Megatron wants of a loss function: the loss, a count of tokens that goes unused, and an output."""
    logprobs = scores[0]
    count = scores.new_ones((), dtype=torch.int)  # not `torch.tensor`, whose copy would wait for the GPU
    output = MicroBatchOutput(batch, logprobs.detach())
    losses = None
    if pass_.loss is not None and batch.indices:
        try:
            losses, metrics = _apply_loss(pass_.loss, batch, scores)
            output = replace(output, losses=losses.detach(), metrics=metrics)
        except Exception as error:  # the pass goes on, or the other ranks would wait for this one in an exchange
            if is_out_of_memory(error):
                raise
            output = replace(output, failure="".join(traceback.format_exception(error)))
    total = losses.sum() if losses is not None and losses.requires_grad else logprobs.sum() * 0
    return total, count, output


def _apply_loss(loss: Loss, batch: MicroBatch, scores: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """Call the loss, with copies, so that one that works in place cannot change what is checked."""
    lengths = [sum(batch.lengths)] if is_tokenwise(loss) else batch.lengths
    logprobs = scores[0].split(lengths)
    entropies = scores[1].split(lengths) if len(scores) > 1 else None
    losses = []
    metrics: dict[str, list[Tensor]] = defaultdict(list)
    for index, arrays in enumerate(batch.arrays):
        if entropies:
            arrays = arrays | {"entropies": entropies[index].clone()}
        result = loss(logprobs[index].clone(), DatumTensors(arrays))
        value, named = result if isinstance(result, tuple) else (result, {})
        value = _scalar("loss", value, scores)
        if not value.requires_grad and value != 0:
            raise TypeError("The loss has no gradient. Compute it from the logprobs, without `item` or `detach`.")
        losses.append(value)
        for name, number in named.items():
            metrics[name].append(_scalar(name, number, scores).detach())
    return torch.stack(losses), {name: torch.stack(values) for name, values in metrics.items()}


def _scalar(name: str, value: Any, like: Tensor) -> Tensor:
    if isinstance(value, numbers.Real):
        return like.new_full((), float(value))
    if not isinstance(value, Tensor) or value.ndim:
        found = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise TypeError(f"A loss function must return one number as its {name}, such as a sum, not {found:.100}.")
    return value.to(like)


def _sum(values: Sequence[float]) -> float:
    """Add up exactly, so that the order does not matter. `fsum` refuses infinities of both signs."""
    return math.fsum(values) if all(map(math.isfinite, values)) else sum(values)
