"""Which devices each worker gets, as the bundles of a Ray placement group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lockstep.rl.config import ClusterConfig
from lockstep.rl.errors import UserError

TOKEN_AMOUNT = 0.001  # of a resource that only has to be there

type Bundle = Mapping[str, float]  # Ray's resources, all on one machine


@dataclass(frozen=True)
class Slot:
    """Where one actor runs."""

    bundle: int
    gpus: range  # among that bundle's


@dataclass(frozen=True)
class Placement:
    device: str
    is_shared: bool  # the trainer and the sampler use the same devices
    bundles: list[Bundle]
    trainer: list[Slot]  # by rank
    replicas: list[Slot]

    @classmethod
    def choose(
        cls,
        config: ClusterConfig,
        num_gpus: float,
        num_free: float,
        with_trainer: bool = True,
        with_sampler: bool = True,
    ) -> "Placement":
        trainer = config.trainer
        rollout = config.rollout
        num_training = trainer.num_ranks if with_trainer else 0
        num_sampling = rollout.replicas * rollout.tp if with_sampler else 0
        on_cpu = config.device == "cpu" or (config.device == "auto" and not num_gpus)
        fits_apart = num_training + num_sampling <= num_free
        is_apart = config.placement == "separate" or (config.placement == "auto" and fits_apart)
        num_needed = num_training + num_sampling if is_apart else max(num_training, num_sampling)
        if not on_cpu and num_needed > num_free:
            sides = f" ({num_training} to train and {num_sampling} to sample, {'apart' if is_apart else 'shared'})"
            names_sides = num_needed > 1 and with_sampler
            raise UserError(
                f"The run needs {_gpus(num_needed)}{sides if names_sides else ''}, and the Ray cluster has "
                f"{num_free:g} free of {num_gpus:g}. Free some, choose a smaller layout, or pass --device cpu."
            )

        def bundles(num_ranks: int, bundle_size: int, *resources: str | None) -> list[Bundle]:
            required = dict.fromkeys(filter(None, resources), TOKEN_AMOUNT)
            sizes = [min(bundle_size, num_ranks - first) for first in range(0, num_ranks, bundle_size)]
            return [({"CPU": TOKEN_AMOUNT} if on_cpu else {"GPU": size}) | required for size in sizes]

        def slots(num_ranks: int, ranks_per_actor: int, bundle_size: int, first_bundle: int = 0) -> list[Slot]:
            found = []
            for first_rank in range(0, num_ranks, ranks_per_actor):
                bundle, first_gpu = divmod(first_rank, bundle_size)
                gpus = range(0) if on_cpu else range(first_gpu, first_gpu + ranks_per_actor)
                found.append(Slot(first_bundle + bundle, gpus))
            return found

        if on_cpu or is_apart or not (with_trainer and with_sampler):
            trainer_bundles = bundles(num_training, trainer.tp, trainer.resource)
            return cls(
                device="cpu" if on_cpu else "cuda",
                is_shared=on_cpu,
                bundles=trainer_bundles + bundles(num_sampling, rollout.tp, rollout.resource),
                trainer=slots(num_training, 1, trainer.tp),
                replicas=slots(num_sampling, rollout.tp, rollout.tp, first_bundle=len(trainer_bundles)),
            )
        bundle_size = math.lcm(trainer.tp, rollout.tp)
        return cls(
            device="cuda",
            is_shared=True,
            bundles=bundles(num_needed, bundle_size, trainer.resource, rollout.resource),
            trainer=slots(num_training, 1, bundle_size),
            replicas=slots(num_sampling, rollout.tp, bundle_size),
        )

    @property
    def tower(self) -> Slot:
        """The vision tower runs beside the first sampler, or else beside the first trainer."""
        first = (self.replicas or self.trainer)[0]
        return Slot(first.bundle, first.gpus[:1])

    @property
    def num_gpus(self) -> int:
        return int(sum(bundle.get("GPU", 0) for bundle in self.bundles))

    def __str__(self) -> str:
        return "the CPU" if self.device == "cpu" else _gpus(self.num_gpus, "shared " if self.is_shared else "")


def _gpus(count: int, kind: str = "") -> str:
    return f"{count} {kind}GPU{'s' if count > 1 else ''}"
