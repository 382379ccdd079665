"""Which devices each worker gets, as the bundles of a Ray placement group."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from lockstep.rl.config import Config
from lockstep.rl.errors import UserError

TOKEN = 0.001  # of a resource that only has to be there


@dataclass(frozen=True)
class Slot:
    bundle: int
    gpus: range  # among that bundle's


@dataclass(frozen=True)
class Placement:
    device: str
    is_shared: bool
    bundles: list[Mapping[str, float]]  # each lies on one machine
    trainer: list[Slot]  # by rank
    replicas: list[Slot]

    @classmethod
    def choose(cls, config: Config, num_gpus: float, num_free: float, with_trainer: bool = True) -> "Placement":
        t = config.trainer
        r = config.rollout
        num_trainer = t.num_ranks * with_trainer
        num_rollout = r.replicas * r.tp
        on_cpu = config.device == "cpu" or (config.device == "auto" and not num_gpus)
        apart = config.placement == "separate" or (config.placement == "auto" and num_trainer + num_rollout <= num_free)
        needed = num_trainer + num_rollout if apart else max(num_trainer, num_rollout)
        if not on_cpu and needed > num_free:
            sides = f" ({num_trainer} to train and {num_rollout} to sample, {'apart' if apart else 'shared'})"
            raise UserError(
                f"The run needs {_gpus(needed)}{sides * (needed > 1)}, and the Ray cluster has {num_free:g} free of "
                f"{num_gpus:g}. Free some, choose a smaller layout, or pass --device cpu."
            )

        def bundles(total: int, size: int, *resources: str | None) -> list[Mapping[str, float]]:
            marks = dict.fromkeys(filter(None, resources), TOKEN)
            sizes = (min(size, total - first) for first in range(0, total, size))
            return [({"CPU": TOKEN} if on_cpu else {"GPU": count}) | marks for count in sizes]

        def seats(total: int, each: int, size: int, first_bundle: int = 0) -> list[Slot]:
            places = (divmod(first, size) for first in range(0, total, each))
            return [Slot(first_bundle + b, range(0) if on_cpu else range(gpu, gpu + each)) for b, gpu in places]

        if on_cpu or apart or not with_trainer:
            own = bundles(num_trainer, t.tp, t.resource)
            seated = seats(num_trainer, 1, t.tp), seats(num_rollout, r.tp, r.tp, len(own))
            return cls("cpu" if on_cpu else "cuda", on_cpu, own + bundles(num_rollout, r.tp, r.resource), *seated)
        size = math.lcm(t.tp, r.tp)
        seated = seats(num_trainer, 1, size), seats(num_rollout, r.tp, size)
        return cls("cuda", True, bundles(needed, size, t.resource, r.resource), *seated)

    @property
    def sampler_memory(self) -> float:
        """A rank's default share of its device."""
        return 0.45 if self.device == "cpu" else 0.55 if self.is_shared else 0.85

    def __str__(self) -> str:
        count = int(sum(bundle.get("GPU", 0) for bundle in self.bundles))
        return "the CPU" if self.device == "cpu" else _gpus(count, "shared " * self.is_shared)


def _gpus(count: int, kind: str = "") -> str:
    return f"{count} {kind}GPU{'s' * (count > 1)}"
