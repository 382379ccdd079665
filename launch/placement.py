"""Which devices the two sides get."""

from dataclasses import dataclass

from rl.errors import UserError

OWN_GPU_SHARE = 0.85  # of its memory, for a sampler that has a GPU to itself


@dataclass(frozen=True)
class Placement:
    device: str
    gpus_each: float
    sampler_memory: float  # its default share of its device

    @classmethod
    def choose(cls, requested: str, num_gpus: float, num_free: float, num_sides: int = 2) -> "Placement":
        if requested == "cpu" or (requested == "auto" and not num_gpus):
            return cls("cpu", 0, 0.45)
        if num_free < 1:
            problem = f"The run needs 1 GPU, and the Ray cluster has {num_free:g} free of {num_gpus:g}"
            raise UserError(f"{problem}. Free one, or pass --device cpu.")
        return cls("cuda", 1, OWN_GPU_SHARE) if num_free >= num_sides else cls("cuda", 0.5, 0.55)

    def __str__(self) -> str:
        return {0: "the CPU", 0.5: "one shared GPU", 1: "one GPU each"}[self.gpus_each]
