"""The collective operations that the layers use. The trainer and the sampler each have a subclass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lockstep.rl.kernels.ops import sort_pairs
from lockstep.rl.kernels.records import Routes

type RunExperts = Callable[[Tensor, Routes], Tensor]


@dataclass(frozen=True)
class Ranks:
    """A process's tensor-parallel and expert-parallel rank, and its exchanges with the other ranks.

    This base class is one process that holds the whole model. An exchange does no arithmetic but `add_in_order`.
    """

    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1

    def gather_rows(self, x: Tensor) -> Tensor:
        """Gather a block's whole input from the rows that each rank keeps between blocks."""
        return x

    def sum_parts(self, parts: Tensor) -> Tensor:
        """Add up all ranks' fp32 [parts, rows, outputs] of a split sum, and return the rows that this rank keeps."""
        return add_in_order(parts)

    def route(self, x: Tensor, choices: Tensor, num_experts: int, run: RunExperts) -> Tensor:
        """Run each row through its chosen experts, for one output row per choice. `run` has this rank's experts."""
        return run(x, sort_pairs(choices, num_experts))


def add_in_order(parts: Tensor) -> Tensor:
    """Add the parts of a split sum, and round the result to bf16.

    Order of summation: the parts from first to last, in fp32. An all-reduce would choose its own order.
    """
    return reduce(torch.add, parts.unbind()).bfloat16()
