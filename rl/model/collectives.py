"""What the layers ask of the processes that hold the other shares of a model. Each side has a subclass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from lockstep.rl.kernels.records import Routes

type RunExperts = Callable[[Tensor, Routes], Tensor]


@dataclass(frozen=True)
class Ranks:
    """As it stands, one process that holds everything. No exchange does arithmetic of its own but `add_in_order`."""

    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1

    def all_rows(self, x: Tensor) -> Tensor:
        """The input of a block, from the rows that this rank keeps between blocks."""
        return x

    def sum_parts(self, parts: Tensor) -> Tensor:
        """The rows that this rank keeps of a split sum, from its own [parts, rows, outputs] in fp32."""
        return add_in_order(parts)

    def route(self, x: Tensor, choices: Tensor, num_experts: int, run: RunExperts) -> Tensor:
        """One row for each of `choices`. `run` has only this rank's experts."""
        return run(x, Routes.of(choices, num_experts))


def add_in_order(parts: Tensor) -> Tensor:
    """Order of summation: the parts from first to last, in fp32. An all-reduce would choose its own."""
    return reduce(torch.add, parts.unbind()).bfloat16()
