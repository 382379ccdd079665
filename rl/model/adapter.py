"""Which modules have a LoRA pair, and of what shape. Every name here is a serving name."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rl.errors import UserError
from rl.seeds import derive_seed
from rl.sync.names import NameTable, Shape, factor_name, leaf

ALL_LINEAR = "all-linear"


@dataclass(frozen=True)
class Lora:
    """Adds `alpha / rank * B @ A` to a weight."""

    num_outputs: int
    num_inputs: int
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class AdapterSpec:
    modules: Mapping[str, Lora]

    @classmethod
    def for_targets(cls, names: NameTable, targets: Sequence[str], rank: int, alpha: float) -> "AdapterSpec":
        """As in PEFT, a target is the end of a module's name. Vision and MTP modules are never candidates."""
        candidates, chosen = names.projections(), set()
        for target in targets:
            matches = {name for name in candidates if target == ALL_LINEAR or f".{name}".endswith(f".{target}")}
            if not matches:
                known = list(dict.fromkeys(map(leaf, candidates)))
                hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(target, known, 1))
                raise UserError(f"--lora.targets {target} matches no module.{hint} This model has {', '.join(known)}.")
            chosen |= matches
        return cls({name: Lora(n, k, rank, alpha) for name, (n, k) in candidates.items() if name in chosen})

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for module, lora in self.modules.items():
            shapes[factor_name(module, "lora_A")] = lora.rank, lora.num_inputs
            shapes[factor_name(module, "lora_B")] = lora.num_outputs, lora.rank
        return shapes

    def mismatch(self, shapes: Mapping[str, Shape]) -> str | None:
        """The first way in which tensors of these shapes are not this adapter."""
        own = self.shapes()
        for name in {**own, **shapes}:
            if name not in shapes:
                return f"{name} is missing"
            if name not in own:
                return f"{name} is not part of the adapter"
            if tuple(shapes[name]) != own[name]:
                return f"{name} is {list(shapes[name])}, not {list(own[name])}"
        return None

    def fresh(self, seed: int) -> dict[str, Tensor]:
        """PEFT's start: A uniform within 1 / sqrt(inputs), B zero. Each tensor has its own seed."""
        tensors = {name: torch.zeros(shape) for name, shape in self.shapes().items()}
        for module, lora in self.modules.items():
            generator, bound = torch.Generator().manual_seed(derive_seed(seed, module)), lora.num_inputs**-0.5
            tensors[factor_name(module, "lora_A")].uniform_(-bound, bound, generator=generator)
        return tensors
