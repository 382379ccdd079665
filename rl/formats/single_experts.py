"""Joins the LoRA factors of single experts, as PEFT wrote them with transformers 4, into those of a stack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.rl.model.adapter import Lora
from lockstep.rl.model.names import Shape

type Factors = tuple[Tensor, Tensor]  # A and B


def join_experts(stack: Shape, lora: Lora, experts: Sequence[Sequence[Factors | None]]) -> tuple[Lora, Factors]:
    """Return a stack's LoRA and its factors, given those of each expert's modules, which all have this `lora`.

    `gate_proj` and `up_proj` each have their own A, so together they have twice the rank. None is a module without one.
    """
    num_outputs, num_inputs = lora.weight
    no_factors = (torch.empty(0, num_inputs), torch.empty(num_outputs, 0))
    stacked_a = []
    stacked_b = []
    for modules in experts:
        a_of_modules, b_of_modules = zip(*(factors or no_factors for factors in modules), strict=True)
        stacked_a.append(torch.cat(a_of_modules))
        stacked_b.append(torch.block_diag(*b_of_modules))
    num_adapted = len(stacked_a[0]) // lora.rank
    joined = Lora(stack, num_adapted * lora.rank, num_adapted * lora.alpha)
    return joined, (torch.stack(stacked_a), torch.stack(stacked_b))
