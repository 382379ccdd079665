"""The training step, through Megatron's DDP, schedule and optimizer."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from rl.config import LossConfig, TrainerConfig
from rl.errors import RunError
from rl.exactness import check_exact
from rl.losses import LossInputs, grpo_loss
from rl.memory import leave_spare_memory, peak_memory
from rl.model.projection import projections
from rl.model.weights import ModelSpec, Weights
from rl.samples import Example
from rl.sync.bundle import Bundle
from rl.workers import TrainerState, TrainStats
from trainer.activations import layers_to_recompute, room_for_activations
from trainer.batching import MicroBatch, pack
from trainer.model import build_model, response_logprobs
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
        self, spec: ModelSpec, config: TrainerConfig, loss: LossConfig, temperature: float, device: torch.device
    ) -> None:
        initialize(device)
        self.config, self.loss, self.temperature, self.device = config, loss, temperature, device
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
            clip_grad=config.max_grad_norm,
            adam_beta1=config.adam_betas[0],
            adam_beta2=config.adam_betas[1],
        )
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        self.adam, self.num_updates = self.optimizer.optimizer, 0

    def train(self, examples: Sequence[Example], lr: float) -> TrainStats:
        # Without a KL term a sample with no advantage has no gradient. It skips the backward pass, not the check.
        teaches = [example.advantage != 0 or self.loss.kl_coef > 0 for example in examples]
        batches = self._micro_batches(examples, [index for index, does in enumerate(teaches) if does])
        idle = self._micro_batches(examples, [index for index, does in enumerate(teaches) if not does])
        base = self._base_logprobs(batches) if self.loss.kl_coef else [None] * len(batches)
        self._round_masters()
        results = self._backpropagate(batches, base, len(examples))
        trained = [*(result.logprobs for result in results), *self._forward_only(idle)]
        differences = check_exact(examples, _by_example(batches + idle, trained))
        grad_norm = float(self.optimizer.get_grad_norm() if self._has_gradients() else math.nan)
        if not math.isfinite(grad_norm):
            raise RunError("The gradient is not finite, so the optimizer did not step. Try a lower --lr.")
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.num_updates += 1
        leave_spare_memory(self.device)
        totals = sum((result.terms.cpu() for result in results), torch.zeros(4))
        loss, pg_loss, clipfrac, kl = (totals / len(examples)).tolist()
        return TrainStats(loss, pg_loss, clipfrac, kl, grad_norm, float(differences.mean()), float(differences.max()))

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """Each example's response logprobs under the present adapter."""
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

    def _backpropagate(self, batches: list[MicroBatch], base: list[Any], num_examples: int) -> list[_Result]:
        """Megatron divides the gradient by the sum of the micro-batches' counts, so the first counts all."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        if not batches:
            return []
        return get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=zip(batches, base, [num_examples] + [0] * (len(batches) - 1), strict=True),
            model=[self.model],
            num_microbatches=len(batches),
            seq_length=self.config.tokens_per_batch,
            micro_batch_size=1,
            forward_only=False,
        )

    @torch.no_grad()
    def _forward_only(self, batches: list[MicroBatch]) -> list[Tensor]:
        return [response_logprobs(self.model, batch, self.temperature) for batch in batches]

    def _round_masters(self) -> None:
        for projection in projections(self.model):
            projection.load_adapter(projection.masters())

    def _base_logprobs(self, batches: list[MicroBatch]) -> list[Any]:
        for projection in projections(self.model):
            projection.b.zero_()
        return self._forward_only(batches)

    def _has_gradients(self) -> bool:
        """Hands DDP's gradients to the optimizer, which reports whether it found an overflow."""
        return not self.optimizer.prepare_grads()

    def _forward(self, data: Iterator[Any], model: torch.nn.Module) -> tuple[Tensor, Callable[..., Any]]:
        batch, base, count = next(data)
        self.model.config.recompute_num_layers = self._layers_to_recompute(len(batch.tokens))
        return response_logprobs(model, batch, self.temperature), partial(self._loss, batch, base, count)

    def _layers_to_recompute(self, num_tokens: int) -> int:
        if self.config.recompute is None:
            return layers_to_recompute(self.geometry, num_tokens, room_for_activations(self.device))
        return self.geometry.num_layers if self.config.recompute else 0

    def _loss(self, batch: MicroBatch, base: Tensor | None, count: int, logprobs: Tensor) -> tuple[Any, ...]:
        out = grpo_loss(LossInputs(logprobs, batch.sampled_logprobs, base, batch.advantages, batch.weights), self.loss)
        terms = torch.stack([out.loss, out.pg_loss, out.pg_clipfrac, out.kl_loss]).detach()
        # Not `torch.tensor`, whose copy would wait for the card between the two passes.
        return out.loss, logprobs.new_full((), count, dtype=torch.int), _Result(logprobs.detach(), terms)


def _by_example(batches: list[MicroBatch], values: list[Tensor]) -> list[Tensor]:
    pieces: dict[int, Tensor] = {}
    for batch, flat in zip(batches, values, strict=True):
        pieces.update(zip(batch.indices, flat.split(batch.response_lengths), strict=True))
    return [pieces[index] for index in range(len(pieces))]
