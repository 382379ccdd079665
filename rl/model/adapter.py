"""Which modules have LoRA factors, and of what shape. Every name here is a serving name."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from lockstep.rl.errors import UserError
from lockstep.rl.model.names import NameTable, Shape, factor_name, is_expert_stack, is_mtp, leaf
from lockstep.rl.seeds import derive_seed

AUTO = "auto"
ALL_LINEAR = "all-linear"
EXPERTS = "experts"
NOT_ADAPTED_BY_SGLANG = ("in_proj_a", "in_proj_b", "shared_expert_gate")


class QuantizationFormat(Protocol):
    """What the choice of targets has to know of a checkpoint's quantization."""

    SGLANG_ADAPTS_EXPERTS: ClassVar[bool]


@dataclass(frozen=True)
class Lora:
    """One module's LoRA, which adds `alpha / rank * B @ A` to its weight, or to each weight of a stack of experts."""

    weight: Shape  # [outputs, inputs] or [experts, outputs, inputs]
    rank: int
    alpha: float

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


@dataclass(frozen=True)
class AdapterSpec:
    """The modules of an adapter and the size of each one's LoRA. It holds no tensors."""

    modules: Mapping[str, Lora]

    @classmethod
    def for_targets(
        cls,
        names: NameTable,
        targets: Sequence[str],
        rank: int,
        alpha: float,
        expert_rank: int | None = None,
        form: QuantizationFormat | None = None,
    ) -> "AdapterSpec":
        """Adapt the modules that `--lora.targets` names. `form` is the checkpoint's format, on which `auto` depends.

        Vision and MTP modules are never candidates. Routed experts have the same scale at their own rank.
        """
        candidates = names.projections()
        chosen = set()
        for target in targets:
            matches = {module for module, shape in candidates.items() if _matches(target, module, shape, form)}
            if not matches:
                raise _unknown_target(target, candidates)
            chosen |= matches

        loras = {}
        for module, shape in candidates.items():
            if module in chosen:
                module_rank = (expert_rank or rank) if is_expert_stack(shape) else rank
                loras[module] = Lora(shape, module_rank, alpha * (module_rank / rank))
        return cls(loras)

    @classmethod
    def for_mtp(cls, names: NameTable, rank: int, alpha: float) -> "AdapterSpec":
        """Adapt the projections of the MTP head that `all-linear` matches."""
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
        """The part of the adapter that a sampler holds. It has an MTP head only if it speculates."""
        return self if speculates else self.policy

    def shapes(self) -> dict[str, Shape]:
        """The shape of every LoRA factor, by its name."""
        shapes: dict[str, Shape] = {}
        for module, lora in self.modules.items():
            *expert_axis, num_outputs, num_inputs = lora.weight
            shapes[factor_name(module, "lora_A")] = (*expert_axis, lora.rank, num_inputs)
            shapes[factor_name(module, "lora_B")] = (*expert_axis, num_outputs, lora.rank)
        return shapes

    @property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def mismatch(self, shapes: Mapping[str, Shape]) -> str | None:
        """Describe the first difference between these shapes and the adapter's, or return None."""
        expected = self.shapes()
        for name in {**expected, **shapes}:
            if name not in shapes:
                return f"{name} is missing"
            if name not in expected:
                return f"{name} is not part of the adapter"
            if tuple(shapes[name]) != expected[name]:
                return f"{name} is {list(shapes[name])}, not {list(expected[name])}"
        return None

    def fresh(self, seed: int) -> dict[str, Tensor]:
        """Initialize the factors as PEFT does: A uniform within 1 / sqrt(inputs), and B zero."""
        tensors = {name: torch.zeros(shape) for name, shape in self.shapes().items()}
        for module, lora in self.modules.items():
            generator = torch.Generator().manual_seed(derive_seed(seed, module))
            bound = lora.weight[-1] ** -0.5
            tensors[factor_name(module, "lora_A")].uniform_(-bound, bound, generator=generator)
        return tensors


def ends_in(name: str, target: str) -> bool:
    """Whether `target` is the end of a dotted name, in whole parts. This is PEFT's rule."""
    return f".{name}".endswith(f".{target}")


def unservable_kind(module: str, shape: Shape, form: QuantizationFormat | None) -> str | None:
    """Name the kind of this module if stock SGLang cannot serve LoRA on it in this format, or return None."""
    if is_expert_stack(shape):
        return "routed experts"
    if leaf(module) in NOT_ADAPTED_BY_SGLANG:
        return leaf(module)
    # Targets with the shared expert's names make SGLang wrap the routed experts too.
    if ".shared_expert." in module and form is not None and not form.SGLANG_ADAPTS_EXPERTS:
        return "the shared expert"
    return None


def _matches(target: str, module: str, shape: Shape, form: QuantizationFormat | None = None) -> bool:
    """Whether a target selects a module. Routed experts match only a target that says `experts`."""
    if target == AUTO:
        return unservable_kind(module, shape, form) is None
    if target == ALL_LINEAR:
        return not is_expert_stack(shape) and leaf(module) != "shared_expert_gate"
    if not is_expert_stack(shape):
        return ends_in(module, target)
    parent = module.rpartition(".")[0]
    return EXPERTS in target and (ends_in(module, target) or ends_in(parent, target))


def _unknown_target(target: str, candidates: Mapping[str, Shape]) -> UserError:
    kinds = [EXPERTS if is_expert_stack(shape) else leaf(module) for module, shape in candidates.items()]
    known = list(dict.fromkeys(kinds))
    closest = difflib.get_close_matches(target, known, n=1)
    hint = f" Did you mean {closest[0]}?" if closest else ""
    return UserError(f"--lora.targets {target} matches no module.{hint} This model has {', '.join(known)}.")
