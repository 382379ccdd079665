"""The training step, through Megatron's DDP, schedule and optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rl.config import TrainerConfig
from rl.errors import RunError
from rl.exactness import check_exact
from rl.losses import LossInputs, Objective, policy_loss
from rl.memory import leave_spare_memory, peak_memory
from rl.model.projection import projections
from rl.model.weights import ModelSpec, Weights
from rl.samples import Example
from rl.sync.bundle import Bundle
from rl.workers import TrainerState, TrainStats
from trainer.activations import layers_to_recompute, room_for_activations
from trainer.batching import MicroBatch, pack
from trainer.model import build_model, score_responses
from trainer.runtime import initialize

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class _Result:
    """Of one micro-batch."""

    logprobs: Tensor
    terms: Tensor  # the fields of LossOutputs


class MegatronTrainer:
    """Implements `rl.workers.Trainer`. The masters are the optimizer's own parameters: there is no second copy."""

    def __init__(
        self, spec: ModelSpec, config: TrainerConfig, objective: Objective, temperature: float, device: torch.device
    ) -> None:
        initialize(device)
        self.config, self.objective, self.temperature, self.device = config, objective, temperature, device
        weights = Weights(spec, device)
        model, self.geometry = build_model(weights), weights.geometry
        torch.cuda.empty_cache()  # what unpacking needed, which the sampler may want
        model.config.finalize_model_grads_func = finalize_model_grads
        self.masters = {key: parameter for key, parameter in model.named_parameters() if parameter.requires_grad}
        self.model = DistributedDataParallel(
            model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model
        )
        settings = OptimizerConfig(
            lr=0.0,
            weight_decay=config.weight_decay,
            clip_grad=0.0,  # it would work the norm out a second time
            adam_beta1=config.adam_betas[0],
            adam_beta2=config.adam_betas[1],
        )
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        self.adam, self.num_updates = self.optimizer.optimizer, 0

    def train(self, examples: Sequence[Example], lr: float) -> TrainStats:
        """Samples that the first update does not backpropagate get a forward pass before it, for the check alone."""
        updates = [
            [index for index, example in enumerate(examples) if example.update == update and self._teaches(example)]
            for update in range(1 + max(example.update for example in examples))
        ]
        terms, grad_norms = torch.zeros(5), list[float]()
        for chosen in updates:
            batches = self._micro_batches(examples, chosen)
            base = self._base_logprobs(batches) if self.objective.kl_coef else [None] * len(batches)
            self._round_masters()
            results = self._backpropagate(batches, base)
            if not grad_norms:
                others = self._micro_batches(examples, sorted(set(range(len(examples))) - set(chosen)))
                logprobs = [*(result.logprobs for result in results), *self._forward_only(others)]
                differences = check_exact(examples, _by_example(batches + others, logprobs))
            grad_norms.append(self._update(lr))
            terms = sum((result.terms.cpu() for result in results), terms)
        leave_spare_memory(self.device)
        loss, pg_loss, kl, entropy = (terms[:4] / len(updates)).tolist()
        clipfrac = float(terms[4]) / max(1, sum(len(example.sampled) for example in examples if example.weight))
        mean, largest = float(differences.mean()), float(differences.max())
        return TrainStats(loss, pg_loss, clipfrac, kl, entropy, fmean(grad_norms), mean, largest)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """The logprobs of each example's sampled tokens under the present adapter."""
        self._round_masters()
        batches = self._micro_batches(examples, range(len(examples)))
        return _by_example(batches, [logprobs.cpu() for logprobs in self._forward_only(batches)])

    def export_adapter(self) -> Bundle:
        return Bundle.of(self.masters, torch.bfloat16, pinned=True)

    def export_state(self) -> TrainerState:
        masters = Bundle.of(self.masters, torch.float32)
        if not self.num_updates:
            return TrainerState(masters)
        first, second = (
            Bundle.of({key: self.adam.state[master][name] for key, master in self.masters.items()}, torch.float32)
            for name in MOMENTS
        )
        return TrainerState(masters, (first, second), self.num_updates)

    @torch.no_grad()
    def load_state(self, state: TrainerState) -> None:
        assert state.masters.shapes == {key: tuple(master.shape) for key, master in self.masters.items()}
        for key, value in state.masters.tensors(self.device).items():
            self.masters[key].copy_(value)
        self.adam.state.clear()
        for name, bundle in zip(MOMENTS, state.moments or (), strict=False):
            for key, value in bundle.tensors(self.device).items():
                # Each parameter needs its own step counter: Adam increments them all, in place.
                self.adam.state[self.masters[key]] |= {
                    name: value.clone(),
                    "step": torch.tensor(float(state.num_updates)),
                }
        for group in self.adam.param_groups:
            group["step"] = state.num_updates  # where the fused Adam that Megatron prefers, if installed, counts
        self.num_updates = state.num_updates

    def peak_memory(self) -> int:
        return peak_memory(self.device)

    def _micro_batches(self, examples: Sequence[Example], chosen: Sequence[int]) -> list[MicroBatch]:
        bins = pack([len(examples[index].inputs) for index in chosen], self.config.tokens_per_batch)
        return [MicroBatch.of(examples, [chosen[place] for place in places], self.device) for places in bins]

    def _teaches(self, example: Example) -> bool:
        return bool(example.weight and (example.advantage or self.objective.kl_coef or self.objective.entropy_coef))

    def _backpropagate(self, batches: list[MicroBatch], base: list[Any]) -> list[_Result]:
        """Megatron divides the gradient by the sum of the micro-batches' counts. The weights have done that already."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        if not batches:
            return []
        return get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=zip(batches, base, [1] + [0] * (len(batches) - 1), strict=True),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self.config.tokens_per_batch,
            micro_batch_size=1,
            forward_only=False,
        )

    @torch.no_grad()
    def _forward_only(self, batches: list[MicroBatch]) -> list[Tensor]:
        return [score_responses(self.model, batch, self.temperature)[0] for batch in batches]

    def _round_masters(self) -> None:
        for projection in projections(self.model):
            projection.load_adapter(projection.masters())

    def _base_logprobs(self, batches: list[MicroBatch]) -> list[Any]:
        for projection in projections(self.model):
            projection.b.zero_()
        return self._forward_only(batches)

    def _update(self, lr: float) -> float:
        """Returns the gradient's norm before clipping."""
        has_overflowed = self.optimizer.prepare_grads()
        grad_norm = math.nan if has_overflowed else float(self.optimizer.get_grad_norm())
        if not math.isfinite(grad_norm):
            raise RunError("The gradient is not finite, so the optimizer did not step. Try a lower --lr.")
        if 0 < self.config.max_grad_norm < grad_norm:
            self.model.scale_gradients(torch.tensor(self.config.max_grad_norm / grad_norm, device=self.device))
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.num_updates += 1
        return grad_norm

    def _forward(self, data: Iterator[Any], model: torch.nn.Module) -> tuple[Tensor, Callable[..., Any]]:
        batch, base, count = next(data)
        self.model.config.recompute_num_layers = self._layers_to_recompute(len(batch.tokens))
        scores = score_responses(model, batch, self.temperature, self.objective.entropy_coef > 0)
        return scores, partial(self._loss, batch, base, count)

    def _layers_to_recompute(self, num_tokens: int) -> int:
        if self.config.recompute is None:
            return layers_to_recompute(self.geometry, num_tokens, room_for_activations(self.device))
        return self.geometry.num_layers if self.config.recompute else 0

    def _loss(self, batch: MicroBatch, base: Tensor | None, count: int, scores: Tensor) -> tuple[Any, ...]:
        logprobs, *entropies = scores
        known = batch.sampled_logprobs, batch.advantages, batch.weights, batch.lengths
        out = policy_loss(LossInputs(logprobs, *known, base, *entropies), self.objective)
        terms = torch.stack([out.loss, out.pg_loss, out.kl_loss, out.entropy_loss, out.num_clipped]).detach()
        # Not `torch.tensor`, whose copy would wait for the card between the two passes.
        return out.loss, logprobs.new_full((), count, dtype=torch.int), _Result(logprobs.detach(), terms)


def _by_example(batches: list[MicroBatch], values: list[Tensor]) -> list[Tensor]:
    pieces: dict[int, Tensor] = {}
    for batch, flat in zip(batches, values, strict=True):
        pieces.update(zip(batch.indices, flat.split(batch.lengths), strict=True))
    return [pieces[index] for index in range(len(pieces))]
