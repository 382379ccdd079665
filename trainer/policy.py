"""The training step, through Megatron's DDP, schedule and optimizer. Every rank is given the same calls."""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from rl.config import TrainerConfig
from rl.errors import RunError
from rl.exactness import check_exact
from rl.losses import Objective
from rl.memory import leave_spare_memory, peak_memory
from rl.model.projection import projections
from rl.model.weights import ModelSpec, Weights
from rl.samples import Example
from rl.sync.bundle import Bundle
from rl.workers import TrainerState, TrainStats
from trainer.model import build_model
from trainer.passes import Passes, Result, logprobs_of, terms_of
from trainer.ranks import MegatronRanks
from trainer.runtime import from_every_rank
from trainer.state import AdapterState


class MegatronTrainer:
    """Implements `rl.workers.Trainer`. The masters are the optimizer's own parameters: there is no second copy."""

    def __init__(
        self, spec: ModelSpec, config: TrainerConfig, objective: Objective, temperature: float, device: torch.device
    ) -> None:
        self.objective, self.max_grad_norm, self.device = objective, config.max_grad_norm, device
        weights = Weights(spec, device, MegatronRanks.current())
        model = build_model(weights, config)
        torch.cuda.empty_cache()  # what unpacking needed, which the sampler may want
        model.config.finalize_model_grads_func = finalize_model_grads
        self.projections = projections(model)
        self.state = AdapterState(self.projections, weights.checkpoint.names, spec.adapter.shapes())
        self.model = DistributedDataParallel(
            model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model
        )
        self.passes = Passes(self.model, config, objective, temperature, weights.own_geometry, device)
        settings = OptimizerConfig(
            lr=0.0,
            weight_decay=config.weight_decay,
            clip_grad=0.0,  # it would work the norm out a second time
            adam_beta1=config.adam_betas[0],
            adam_beta2=config.adam_betas[1],
        )
        self.optimizer = get_megatron_optimizer(settings, [self.model], use_gloo_process_groups=False)
        self.adams = [one.optimizer for one in self.optimizer.chained_optimizers if one.optimizer is not None]
        self.earlier: deque[list[Tensor]] = deque()  # the bf16 adapters of the last calls, the latest first

    def train(self, examples: Sequence[Example], lr: float, age: int = 0, keep: int = 0) -> TrainStats:
        """Samples that the first update does not backpropagate get a forward pass before it, for the check alone."""
        updates = [
            [index for index, example in enumerate(examples) if example.update == update and self._teaches(example)]
            for update in range(1 + max(example.update for example in examples))
        ]
        differences, results, grad_norms = self._check_earlier(examples, age) if age else None, list[Result](), []
        if keep:
            self._round_masters()
            self.earlier = deque([[buffer.clone() for buffer in self._buffers()], *self.earlier][:keep])
        for chosen in updates:
            batches = self.passes.micro_batches(examples, chosen)
            if self.objective.kl_coef:
                for projection in self.projections:
                    projection.b.zero_()
                batches = self.passes.with_base_logprobs(batches)
            self._round_masters()
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            results += self.passes.backpropagate(batches)
            if differences is None:
                others = self.passes.micro_batches(examples, sorted(set(range(len(examples))) - set(chosen)))
                differences = check_exact(examples, logprobs_of(results + self.passes.forward(others)))
            grad_norms += [self._update(lr)]
        assert differences is not None
        leave_spare_memory(self.device)
        *terms, num_clipped = terms_of(results)
        loss, pg_loss, kl, entropy = (term / len(updates) for term in terms)
        clipfrac = num_clipped / max(1, sum(len(example.sampled) for example in examples if example.weight))
        mean, largest = float(differences.mean()), float(differences.max())
        return TrainStats(loss, pg_loss, clipfrac, kl, entropy, fmean(grad_norms), mean, largest)

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """The logprobs of each example's sampled tokens under the present adapter."""
        self._round_masters()
        found = logprobs_of(self.passes.forward(self.passes.micro_batches(examples, range(len(examples)))))
        return [found[index] for index in range(len(examples))]

    def export_adapter(self, keys: Sequence[str]) -> Bundle | None:
        return self.state.export_adapter(keys)

    def export_state(self) -> TrainerState | None:
        return self.state.export(self.adams)

    def load_state(self, state: TrainerState) -> None:
        self.state.load(state, self.adams)
        self.earlier.clear()

    def peak_memory(self) -> int:
        return max(from_every_rank(peak_memory(self.device)))

    def _teaches(self, example: Example) -> bool:
        return bool(example.weight and (example.advantage or self.objective.kl_coef or self.objective.entropy_coef))

    def _buffers(self) -> list[Tensor]:
        return [buffer for projection in self.projections for buffer in (projection.a, projection.b)]

    def _round_masters(self) -> None:
        for projection in self.projections:
            projection.round_masters()

    def _check_earlier(self, examples: Sequence[Example], age: int) -> Tensor:
        torch._foreach_copy_(self._buffers(), self.earlier[age - 1])
        checked = self.passes.micro_batches(examples, [i for i, example in enumerate(examples) if example.is_checked])
        return check_exact(examples, logprobs_of(self.passes.forward(checked)))

    def _update(self, lr: float) -> float:
        """Returns the gradient's norm before clipping."""
        has_overflowed = self.optimizer.prepare_grads()
        grad_norm = math.nan if has_overflowed else float(self.optimizer.get_grad_norm())
        if not math.isfinite(grad_norm):
            raise RunError("The gradient is not finite, so the optimizer did not step. Try a lower --lr.")
        if 0 < self.max_grad_norm < grad_norm:
            self.model.scale_gradients(torch.tensor(self.max_grad_norm / grad_norm, device=self.device))
        for group in (group for adam in self.adams for group in adam.param_groups):
            group["lr"] = lr
        self.optimizer.step_with_ready_grads()
        self.state.num_updates += 1
        return grad_norm
