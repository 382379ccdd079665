"""The memory plan, which `check` prints and the engines follow. It divides a device by their own rules of sizing.

A device holds the base weights once, each side's fixed needs, and a room. The sampler's caches and the trainer's
activations lie in the room side by side if both fit whole or must work at once, and otherwise take it in turns.
"""

import math
from dataclasses import dataclass, replace

from lockstep.launch.memory.estimate import Estimate
from lockstep.launch.memory.footprint import Footprint, tower_bytes
from lockstep.launch.placement import Placement
from lockstep.rl.config import Config, PolicyConfig
from lockstep.rl.formats.weight_layout import Storage, keeps_packed
from lockstep.rl.memory.plans import (
    ROOMY_TOKENS_PER_BATCH,
    USUAL_TOKENS_PER_BATCH,
    DeviceInfo,
    SamplerPlan,
    TrainerPlan,
)
from lockstep.rl.memory.units import GIB
from lockstep.rl.task.model import PolicyModel
from lockstep.rollout.sizing import SamplerSizing
from lockstep.trainer.sizing import Savings, TrainerSizing

SAMPLER_SPARE_BYTES = GIB  # beside the trainer, if there is that much: only a restart makes a sampler's plan smaller


@dataclass(frozen=True)
class Workload:
    """What the plan needs to know of the work. The defaults are for a `Policy`, which may be asked anything."""

    context: int  # the longest prompt and response together
    step_tokens: float = math.inf  # the most that the trainer gets in one call
    group_size: int = 4
    is_multi_turn: bool = True
    overlaps: bool = False  # sampling runs ahead of training, beside it
    usual_length: int | None = None  # of a request, if that is far below the context
    num_episodes: int = 0  # an agent's that are under way together on one replica
    longest_example: int = 0  # in SFT. It sets the context, unless a prompt and its response may be longer
    with_images: bool = False  # the data has some, so the plan makes room for the vision tower

    @classmethod
    def of(cls, config: Config, context: int, with_images: bool = False) -> "Workload":
        group_sizes = [size for size in (config.samples_per_prompt, config.eval_samples_per_prompt) if size > 1]
        num_samples = config.prompts_per_step * config.samples_per_prompt
        num_on_a_replica = math.ceil(config.prompts_per_step / config.rollout.replicas) * config.samples_per_prompt
        return cls(
            context=context,
            step_tokens=math.inf if config.agent else num_samples * context,  # an agent's sample may branch
            group_size=min(group_sizes, default=1),
            is_multi_turn=config.environment is not None or config.agent is not None,
            overlaps=config.max_staleness > 0,
            num_episodes=min(num_on_a_replica, config.agent_workers or num_samples) if config.agent else 0,
            with_images=with_images,
        )

    def has_tower(self, config: PolicyConfig) -> bool:
        """Whether the vision tower starts with the engines."""
        return self.with_images or config.images


@dataclass(frozen=True)
class MemoryPlan:
    storage: Storage
    sampler: SamplerPlan | None
    trainer: TrainerPlan
    estimate: Estimate


class Planner:
    """Plans for devices of which the run may take `budget` bytes each."""

    def __init__(
        self,
        config: PolicyConfig,
        model: PolicyModel,
        workload: Workload,
        placement: Placement,
        budget: int,
        device: DeviceInfo,
        footprints: dict[Storage, Footprint] | None = None,
    ) -> None:
        """`footprints` are those of the same model and layout so far. One takes a second for a large MoE."""
        self.config = config
        self.model = model
        self.workload = workload
        self.placement = placement
        self.budget = budget
        self.tokens_per_batch = config.trainer.tokens_per_batch or USUAL_TOKENS_PER_BATCH
        # An engine given `auto` expands narrow projections if its device allows that, so whenever the budget does.
        is_small = config.weights == "auto" and keeps_packed(model.checkpoint, "auto", budget)
        self.storage: Storage = "packed" if is_small else config.weights
        self._footprints = footprints or {}
        if self.storage not in self._footprints:
            self._footprints[self.storage] = Footprint.of(config, model, placement, self.storage, budget)
        self.footprint = self._footprints[self.storage]
        self.with_trainer = bool(placement.trainer)
        self.is_shared = placement.is_shared and self.with_trainer and bool(placement.replicas)
        self.sampler = None
        if placement.replicas:
            self.sampler = SamplerSizing(
                self.footprint.sampler.geometry,
                config.rollout,
                workload.context,
                workload.group_size,
                workload.is_multi_turn,
                workload.usual_length,
                workload.num_episodes,
            )
        mtp_depth = config.mtp.depth_for(config.rollout.speculate) if model.adapter.mtp.modules else 0
        geometry = self.footprint.trainer.geometry
        self.trainer = TrainerSizing.of(geometry, config.trainer, placement.device, device, 0, mtp_depth)
        if self.footprint.teacher:
            self.trainer = replace(self.trainer, teacher=self.footprint.teacher.geometry)

        # The bytes beside the room on a sampler's device and on a trainer's, which may be the same.
        sampler = self.footprint.sampler
        trainer = self.footprint.trainer
        self.sampler_resident = sampler.adapter + self.sampler.resident_bytes() if self.sampler else 0
        self.beside_caches = sampler.weights + sampler.process + self.sampler_resident
        self.beside_activations = trainer.weights + trainer.process + trainer.adapter
        if self.is_shared:
            in_common = sampler.weights + trainer.weights - self.footprint.shared_weights
            self.beside_caches += self.beside_activations - in_common
            self.beside_activations = self.beside_caches
        self.tower = tower_bytes(model.towers(), placement.device) if workload.has_tower(config) else 0
        if self.sampler:  # the tower is on the first sampler's device, or else on the first trainer's
            self.beside_caches += self.tower
        if self.is_shared or not self.sampler:
            self.beside_activations += self.tower

    @property
    def least_bytes(self) -> int:
        return self._peak(self._least_caches, self._least_activations, side_by_side=self.workload.overlaps)

    @property
    def fits(self) -> bool:
        return self.least_bytes <= self.budget and self._least_caches <= self._most_caches

    def plan(self) -> MemoryPlan:
        """Make the plan. The smallest run must fit."""
        assert self.smallest().fits
        plan = self._with_roomy_micro_batch()._best_plan()
        return replace(plan, estimate=self._with_cost_of_staleness(plan.estimate))

    def smallest(self) -> "Planner":
        """The planner for the same run in the least memory."""
        return self._with_max_batch(1)._with_packed_weights()

    def _best_plan(self) -> MemoryPlan:
        """Choose how the weights are held, and for how many requests the graphs are counted."""
        # A tree beyond the micro-batch is rare, and recomputes layers if it has to.
        usual_activations = self._activation_bytes(self.tokens_per_batch, self.trainer.choices[0])
        wanted_bytes = self._peak(self._wanted_caches, usual_activations, side_by_side=False)
        if self.storage == "auto" and (wanted_bytes > self.budget or not self.fits):
            # Narrow weights are faster in bf16, but that is never worth a request or a recomputed layer.
            return self._with_packed_weights()._best_plan()
        half = self.config.rollout.max_batch // 2
        plan = self._divide_room() if self.fits else None
        if plan and (plan.sampler is None or plan.sampler.max_batch > half):
            return plan
        return self._with_max_batch(half)._best_plan()

    def _divide_room(self) -> MemoryPlan:
        wanted_caches = self._wanted_caches
        wanted_activations = self._wanted_activations
        cache_room = min(self.budget - self.beside_caches, self._most_caches)
        activation_room = self.budget - self.beside_activations
        fits_whole = wanted_caches + wanted_activations <= activation_room
        takes_turns = self.is_shared and not self.workload.overlaps and not fits_whole
        if self.is_shared and not takes_turns:
            share = self._caches_beside_the_trainer(activation_room, wanted_caches, wanted_activations)
            cache_room = min(cache_room, share)
            activation_room -= cache_room

        sampler = None
        caches = 0
        if self.sampler:
            sampler = self.sampler.fit(cache_room)
            sampler = replace(sampler, limit=self.sampler_resident + cache_room, takes_turns=takes_turns)
            # A side that is short of memory lets torch's cache grow to its limit.
            caches = wanted_caches if sampler.num_tokens == self.sampler.largest().num_tokens else cache_room

        most_tokens = self.tokens_per_batch
        if self._activation_bytes(most_tokens, self.trainer.most_recomputed) > activation_room:
            most_tokens = self.trainer.tokens_per_batch(most_tokens, self.workload.context, activation_room)
        trainer_limit = self.footprint.trainer.adapter + activation_room
        tokens_per_tree = self.trainer.tokens_per_tree(self.workload.context, activation_room)
        trainer = TrainerPlan(most_tokens, activation_room, trainer_limit, takes_turns, tokens_per_tree)

        activations = min(wanted_activations, activation_room)
        estimate = self._estimate(sampler, trainer, min(caches, cache_room), activations)
        return MemoryPlan(self.storage, sampler, trainer, estimate)

    def _with_packed_weights(self) -> "Planner":
        if self.storage != "auto":
            return self
        return self._for(replace(self.config, weights="packed"), self.workload)

    def _with_max_batch(self, max_batch: int) -> "Planner":
        return self._for(replace(self.config, rollout=replace(self.config.rollout, max_batch=max_batch)), self.workload)

    def _with_roomy_micro_batch(self) -> "Planner":
        """Enlarge the default micro-batch on a GPU, if that takes nothing from the sampler and recomputes no more."""
        if self.config.trainer.tokens_per_batch or self.placement.device == "cpu":
            return self
        trainer = replace(self.config.trainer, tokens_per_batch=ROOMY_TOKENS_PER_BATCH)
        roomy = self._for(replace(self.config, trainer=trainer), self.workload)
        wanted_bytes = roomy.beside_activations + roomy._wanted_activations
        if self.is_shared:
            wanted_bytes += roomy._wanted_caches
        return roomy if wanted_bytes <= self.budget else self

    def _for(self, config: PolicyConfig, workload: Workload) -> "Planner":
        return Planner(config, self.model, workload, self.placement, self.budget, self.trainer.device, self._footprints)

    def _caches_beside_the_trainer(self, room: int, wanted_caches: int, wanted_activations: int) -> int:
        """Divide a room. If it is short, the trainer recomputes every layer before the sampler gives up a request."""
        spare = room - wanted_caches - wanted_activations
        if spare >= 0:
            return wanted_caches + min(spare // 2, SAMPLER_SPARE_BYTES)
        recomputing = self._activation_bytes(self.tokens_per_batch, self.trainer.most_recomputed)
        activations = max(self._least_activations, min(recomputing, room // 2))
        return max(self._least_caches, min(wanted_caches, room - activations))

    def _estimate(self, sampler: SamplerPlan | None, trainer: TrainerPlan, caches: int, activations: int) -> Estimate:
        footprint = self.footprint
        tokens_per_batch = max(trainer.tokens_per_batch, trainer.tokens_per_tree)
        savings = self.trainer.savings(self._micro_batch(tokens_per_batch), trainer.room)
        weights = footprint.sampler.weights
        beside_room = self.beside_caches - (self.tower if self.sampler else 0)
        if self.is_shared:
            weights = footprint.shared_weights
        elif self.with_trainer and self.beside_activations + activations > self.beside_caches + caches:
            weights = footprint.trainer.weights
            beside_room = self.beside_activations - (0 if self.sampler else self.tower)
        max_batch = 0
        full_length_batch = 0
        if sampler and self.sampler:
            max_batch = sampler.max_batch
            full_length_batch = min(max_batch, sampler.num_tokens // self.sampler.max_slots)
        available = round(self.budget / GIB, 2)
        return Estimate(
            peak=min(_gib(self._peak(caches, activations, not trainer.takes_turns)), available),
            least=min(_gib(self.smallest().least_bytes), available),
            available=available,
            weights=_gib(weights),
            fixed=_gib(beside_room - weights),
            caches=_gib(caches),
            activations=_gib(activations),
            trainer=_gib(footprint.trainer.weights + footprint.trainer.adapter + activations) * self.with_trainer,
            sampler=_gib(footprint.sampler.weights + self.sampler_resident + caches),
            takes_turns=trainer.takes_turns,
            max_batch=max_batch,
            full_length_batch=full_length_batch,
            tokens_per_batch=tokens_per_batch * self.with_trainer,
            recomputed_layers=savings.num_recomputed * self.with_trainer,
            offloads=savings.offloads and self.with_trainer,
            teacher=_gib(footprint.teacher.weights + footprint.teacher.adapter) if footprint.teacher else None,
            tower=_gib(self.tower) if self.tower else None,
        )

    def _with_cost_of_staleness(self, estimate: Estimate) -> Estimate:
        if not (self.workload.overlaps and self.is_shared):
            return estimate
        in_turns = self._for(self.config, replace(self.workload, overlaps=False))
        other = in_turns.plan().estimate
        return replace(estimate, without_staleness=other) if other.takes_turns else estimate

    def _peak(self, caches: int, activations: int, side_by_side: bool) -> int:
        if not self.with_trainer:
            return self.beside_caches + caches
        if self.is_shared and side_by_side:
            return self.beside_caches + caches + activations
        return max(self.beside_caches + caches, self.beside_activations + activations)

    @property
    def _wanted_caches(self) -> int:
        return min(self.sampler.num_bytes(self.sampler.largest()), self._most_caches) if self.sampler else 0

    @property
    def _wanted_activations(self) -> int:
        num_tokens = max(self.tokens_per_batch, self.trainer.tokens_per_tree(self.workload.context))
        return self._activation_bytes(num_tokens, self.trainer.choices[0])

    @property
    def _least_caches(self) -> int:
        return self.sampler.num_bytes(self.sampler.smallest()) if self.sampler else 0

    @property
    def _most_caches(self) -> int:
        fraction = self.config.rollout.memory_fraction or 1
        return int(fraction * self.budget) - self.footprint.sampler.weights - self.sampler_resident

    @property
    def _least_activations(self) -> int:
        return self._activation_bytes(1, self.trainer.choices[-1])

    def _activation_bytes(self, tokens_per_batch: int, savings: Savings) -> int:
        return self.trainer.num_bytes(self._micro_batch(tokens_per_batch), savings) if self.with_trainer else 0

    def _micro_batch(self, tokens_per_batch: int) -> int:
        """The tokens in the largest micro-batch. A longer sample gets one of its own."""
        own_tokens = self.workload.step_tokens / self.config.trainer.dp
        return max(int(min(tokens_per_batch, own_tokens)), self.workload.context)


def _gib(num_bytes: float) -> float:
    """Round up to a tenth of a GiB."""
    return math.ceil(10 * num_bytes / GIB) / 10
