"""Which modules have a LoRA pair, and of what shape. Every name here is a serving name."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.model.names import NameTable, Shape, factor_name, is_mtp, leaf
from lockstep.rl.seeds import derive_seed

AUTO = "auto"
ALL_LINEAR = "all-linear"
EXPERTS = "experts"
NOT_ADAPTED_BY_SGLANG = ("in_proj_a", "in_proj_b", "shared_expert_gate")


class StoredForm(Protocol):
    """What the choice of targets has to know of a checkpoint's quantization."""

    SGLANG_ADAPTS_EXPERTS: ClassVar[bool]


@dataclass(frozen=True)
class Lora:
    """Adds `alpha / rank * B @ A` to a weight, or to each weight of a stack of experts."""

    weight: Shape
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class AdapterSpec:
    modules: Mapping[str, Lora]

    @classmethod
    def for_targets(
        cls,
        names: NameTable,
        targets: Sequence[str],
        rank: int,
        alpha: float,
        expert_rank: int | None = None,
        form: StoredForm | None = None,
    ) -> "AdapterSpec":
        """The modules that `--lora.targets` names. `form` is the checkpoint's format, on which `auto` depends.

        Vision and MTP modules are never candidates. Routed experts have the same scale at their own rank.
        """
        candidates = names.projections()
        chosen = set()
        for target in targets:
            matches = {name for name, shape in candidates.items() if _matches(target, name, shape, form)}
            if not matches:
                known = list(dict.fromkeys(EXPERTS if len(s) == 3 else leaf(name) for name, s in candidates.items()))
                hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(target, known, 1))
                raise UserError(f"--lora.targets {target} matches no module.{hint} This model has {', '.join(known)}.")
            chosen |= matches
        ranks = {2: rank, 3: expert_rank or rank}
        loras = {name: Lora(s, ranks[len(s)], alpha * (ranks[len(s)] / rank)) for name, s in candidates.items()}
        return cls({name: lora for name, lora in loras.items() if name in chosen})

    @classmethod
    def for_mtp(cls, names: NameTable, rank: int, alpha: float) -> "AdapterSpec":
        """Every projection of the MTP head, as `all-linear` has them."""
        candidates = names.projections(of_mtp=True).items()
        return cls({name: Lora(shape, rank, alpha) for name, shape in candidates if _matches(ALL_LINEAR, name, shape)})

    def __or__(self, other: "AdapterSpec") -> "AdapterSpec":
        return AdapterSpec({**self.modules, **other.modules})

    @property
    def policy(self) -> "AdapterSpec":
        return AdapterSpec({name: lora for name, lora in self.modules.items() if not is_mtp(name)})

    @property
    def mtp(self) -> "AdapterSpec":
        return AdapterSpec({name: lora for name, lora in self.modules.items() if is_mtp(name)})

    def served(self, speculates: bool) -> "AdapterSpec":
        """A sampler that drafts nothing has no MTP head."""
        return self if speculates else self.policy

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for module, lora in self.modules.items():
            *experts, num_outputs, num_inputs = lora.weight
            shapes[factor_name(module, "lora_A")] = *experts, lora.rank, num_inputs
            shapes[factor_name(module, "lora_B")] = *experts, num_outputs, lora.rank
        return shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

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
            generator = torch.Generator().manual_seed(derive_seed(seed, module))
            bound = lora.weight[-1] ** -0.5
            tensors[factor_name(module, "lora_A")].uniform_(-bound, bound, generator=generator)
        return tensors


def ends_in(name: str, target: str) -> bool:
    """As in PEFT, a target is the end of a dotted name, in whole parts."""
    return f".{name}".endswith(f".{target}")


def unservable_kind(module: str, shape: Shape, form: StoredForm | None) -> str | None:
    """What kind of module this is, if stock SGLang cannot serve LoRA on it in a checkpoint of this format."""
    if len(shape) == 3:
        return "routed experts"
    if leaf(module) in NOT_ADAPTED_BY_SGLANG:
        return leaf(module)
    # Targets with the shared expert's names make SGLang wrap the routed experts too.
    if ".shared_expert." in module and form is not None and not form.SGLANG_ADAPTS_EXPERTS:
        return "the shared expert"
    return None


def _matches(target: str, module: str, shape: Shape, form: StoredForm | None = None) -> bool:
    """Routed experts match only a target that says `experts`."""
    is_stack = len(shape) == 3
    if target == AUTO:
        return unservable_kind(module, shape, form) is None
    if target == ALL_LINEAR:
        return not is_stack and leaf(module) != "shared_expert_gate"
    if not is_stack:
        return ends_in(module, target)
    return EXPERTS in target and any(ends_in(name, target) for name in (module, module.rpartition(".")[0]))
