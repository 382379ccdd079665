"""The training step, through Megatron's DDP, schedule and optimizer. Every rank is given the same calls."""

import math
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from lockstep.rl.algorithms.losses import Objective
from lockstep.rl.config import TrainerConfig
from lockstep.rl.errors import RunError
from lockstep.rl.exactness import check_exact
from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.memory import leave_spare_memory, peak_memory
from lockstep.rl.model.projection import projections
from lockstep.rl.protocols import TrainerState, TrainStats
from lockstep.rl.samples import Example, Tokens
from lockstep.trainer.batching import FILLER
from lockstep.trainer.collectives import MegatronRanks
from lockstep.trainer.distributed import from_every_rank
from lockstep.trainer.forward_backward import Passes, Result, logprobs_of, terms_of
from lockstep.trainer.model import Observer, build_model
from lockstep.trainer.mtp import MtpLearner
from lockstep.trainer.state import AdapterState


class MegatronTrainer:
    """Implements `rl.protocols.Trainer`. The masters are the optimizer's own parameters: there is no second copy."""

    def __init__(
        self, spec: ModelSpec, config: TrainerConfig, objective: Objective, temperature: float, device: torch.device
    ) -> None:
        self.objective = objective
        self.max_grad_norm = config.max_grad_norm
        self.device = device
        weights = Weights(spec, device, MegatronRanks.current())
        model = build_model(weights, config)
        self.trains_mtp = bool(spec.adapter.mtp.modules)
        self.mtp = None
        if self.trains_mtp and model.post_process:
            self.mtp = MtpLearner(weights, model, config, objective.mtp_depth, temperature)
        torch.cuda.empty_cache()  # what unpacking needed, which the sampler may want
        model.config.finalize_model_grads_func = finalize_model_grads
        self.projections = projections(model)
        adapted = self.projections + (self.mtp.projections if self.mtp else [])
        self.state = AdapterState(adapted, weights.checkpoint.names, spec.adapter.shapes())
        self.model = DistributedDataParallel(
            model.config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), model
        )
        mtp_depth = self.mtp.depth if self.mtp else 0
        self.passes = Passes(self.model, config, objective, temperature, weights.local_geometry, device, mtp_depth)
        settings = OptimizerConfig(
            lr=0.0,
            weight_decay=config.weight_decay,
            clip_grad=0.0,  # it would work the norm out a second time
            adam_beta1=config.adam_betas[0],
            adam_beta2=config.adam_betas[1],
        )
        self.optimizer = get_megatron_optimizer(settings, [self.model], use_gloo_process_groups=False)
        self.adams = [one.optimizer for one in self.optimizer.chained_optimizers if one.optimizer is not None]
        self.optimizers = self.adams + ([self.mtp.adam] if self.mtp else [])
        self.names = weights.checkpoint.names
        self.earlier: deque[list[Tensor]] = deque()  # the bf16 adapters of the last calls, the latest first
        self.reference: list[Tensor] | None = None  # the KL term's adapter, if it is not the bare model
        self.is_stepping = False  # it stays so if an optimizer fails between two tensors
        if config.num_ranks > 1:
            self._rehearse()

    def train(self, examples: Sequence[Example], lr: float, age: int = 0, keep: int = 0) -> TrainStats:
        num_updates = 1 + max(example.update for example in examples)
        with self.state.undone_on_error(self.optimizers) if num_updates > 1 else nullcontext():
            stats = self._train(examples, num_updates, lr, age, keep)
        leave_spare_memory(self.device)
        return stats

    def logprobs(self, examples: Sequence[Example]) -> list[Tensor]:
        """The logprobs of each example's sampled tokens under the present adapter."""
        return self._logprobs(examples, self.passes)

    def score_text(self, tokens: Tokens) -> list[float]:
        text = Example(tokens[:1], tokens[1:], logprobs=(0.0,) * len(tokens[1:]), advantage=0.0)
        (logprobs,) = self._logprobs([text], replace(self.passes, temperature=1.0))
        return logprobs.tolist()

    def export_adapter(self, keys: Sequence[str]) -> FlatTensors | None:
        return self.state.export_adapter(keys)

    def export_state(self) -> TrainerState | None:
        if self.is_stepping:
            raise RunError("The optimizer failed in the middle of a step, so its state cannot be saved.")
        return self.state.export(self.optimizers)

    def load_state(self, state: TrainerState) -> None:
        self.state.load(state, self.optimizers)
        self.earlier = deque(map(self._as_buffers, state.earlier))
        self.is_stepping = False

    def load_reference(self, adapter: FlatTensors) -> None:
        self.reference = self._as_buffers(adapter)

    def peak_memory(self) -> int:
        return max(from_every_rank(peak_memory(self.device)))

    def _train(self, examples: Sequence[Example], num_updates: int, lr: float, age: int, keep: int) -> TrainStats:
        """Samples that the first update does not backpropagate get a forward pass before it, for the check and MTP."""
        differences = self._check_earlier(examples, age) if age else None
        if keep:
            self._round_masters()
            self.earlier = deque([self._copy_of_buffers(), *self.earlier][:keep])
        observe = self.mtp.begin(examples) if self.mtp else None
        results: list[Result] = []
        grad_norms: list[float] = []
        mtp_loss = None
        mtp_grad_norm = 0.0
        for update in range(num_updates):
            chosen = [i for i, example in enumerate(examples) if example.update == update and self._teaches(example)]
            results += self._backpropagate(examples, chosen, observe if update == 0 else None)
            if update == 0 and (differences is None or self.trains_mtp):
                others = self.passes.micro_batches(examples, sorted(set(range(len(examples))) - set(chosen)))
                scored = results + self.passes.forward(others, observe)
                if differences is None:
                    differences = check_exact(examples, logprobs_of(scored))
                if self.trains_mtp:
                    mtp_loss, mtp_grad_norm = self._reduce_mtp()
            grad_norms.append(self._update(lr))
        if self.trains_mtp:
            self._update_mtp(lr, mtp_grad_norm)
        assert differences is not None
        loss, pg_loss, kl, entropy, num_clipped = terms_of(results)
        num_weighted = sum(len(example.sampled) for example in examples if example.weight)
        return TrainStats(
            loss=loss / num_updates,
            pg_loss=pg_loss / num_updates,
            pg_clipfrac=num_clipped / max(1, num_weighted),
            kl_loss=kl / num_updates,
            entropy_loss=entropy / num_updates,
            grad_norm=fmean(grad_norms),
            logprob_abs_diff=float(differences.mean()),
            logprob_max_diff=float(differences.max()),
            num_checked_tokens=len(differences),
            mtp_loss=mtp_loss,
        )

    def _logprobs(self, examples: Sequence[Example], passes: Passes) -> list[Tensor]:
        self._round_masters()
        found = logprobs_of(passes.forward(passes.micro_batches(examples, range(len(examples)))))
        return [found[index] for index in range(len(examples))]

    def _backpropagate(
        self, examples: Sequence[Example], chosen: Sequence[int], observe: Observer | None
    ) -> list[Result]:
        batches = self.passes.micro_batches(examples, chosen)
        if self.objective.kl_coef:
            self._use_reference()
            batches = self.passes.with_base_logprobs(batches)
        self._round_masters()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        return self.passes.backpropagate(batches, observe)

    def _rehearse(self) -> None:
        """Make every exchange of a step once. NCCL takes its buffers at first use, which the memory plan must see."""
        examples = [FILLER] * self.passes.config.dp
        observe = self.mtp.begin(examples) if self.mtp else None
        self._backpropagate(examples, range(len(examples)), observe)
        self.optimizer.prepare_grads()
        self.optimizer.get_grad_norm()
        if self.mtp:
            self.mtp.reduce()

    def _teaches(self, example: Example) -> bool:
        return bool(example.weight and (example.advantage or self.objective.kl_coef or self.objective.entropy_coef))

    def _buffers(self) -> list[Tensor]:
        return [buffer for projection in self.projections for buffer in (projection.a, projection.b)]

    def _copy_of_buffers(self) -> list[Tensor]:
        return [buffer.clone() for buffer in self._buffers()]

    def _as_buffers(self, adapter: FlatTensors) -> list[Tensor]:
        """This rank's share of a whole adapter. Every pass fills the projections' own buffers anew."""
        tensors = adapter.renamed(self.names.to_serving).tensors(self.device)
        for projection in self.projections:
            projection.load_adapter(tensors)
        return self._copy_of_buffers()

    def _use_reference(self) -> None:
        if self.reference is not None:
            torch._foreach_copy_(self._buffers(), self.reference)
            return
        for projection in self.projections:
            projection.b.zero_()

    def _round_masters(self) -> None:
        for projection in self.projections:
            projection.round_masters()

    def _check_earlier(self, examples: Sequence[Example], age: int) -> Tensor:
        torch._foreach_copy_(self._buffers(), self.earlier[age - 1])
        checked = self.passes.micro_batches(examples, [i for i, example in enumerate(examples) if example.is_checked])
        return check_exact(examples, logprobs_of(self.passes.forward(checked)))

    def _reduce_mtp(self) -> tuple[float, float]:
        """The loss and the gradient's norm. Only the last stage has the head, but all must stop if that is unusable."""
        loss, grad_norm = from_every_rank(self.mtp.reduce() if self.mtp else (0.0, 0.0))[-1]
        if not math.isfinite(grad_norm):
            raise RunError(
                "The MTP head's gradient is not finite, so the optimizer did not step. Try a lower --mtp.lr."
            )
        return loss, grad_norm

    def _update_mtp(self, lr: float, grad_norm: float) -> None:
        self.is_stepping = True
        if self.mtp:
            self.mtp.update(lr if self.objective.mtp_lr is None else self.objective.mtp_lr, grad_norm)
        self.state.num_mtp_updates += 1
        self.is_stepping = False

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
        self.is_stepping = True
        self.optimizer.step_with_ready_grads()
        self.state.num_updates += 1
        self.is_stepping = False
        return grad_norm
