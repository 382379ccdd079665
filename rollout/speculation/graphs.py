"""A function of a batch of requests, recorded as one CUDA graph for each of a few sizes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from torch import Tensor

type Tensors = Sequence[Tensor]


class Graphs:
    """Inputs and outputs have a row for each request. A CPU pads them in the same way and calls the function."""

    def __init__(self, function: Callable[[Tensors], Tensors], padding: Tensors, sizes: Sequence[int]) -> None:
        """`padding` is one request that touches nobody's caches."""
        self.padding = padding
        self.replays = dict[int, Callable[[], Tensors]]()
        self.inputs = [row.expand(max(sizes), *row.shape[1:]).clone() for row in padding]
        self.are_recorded = padding[0].is_cuda
        calls = {size: partial(function, [buffer[:size] for buffer in self.inputs]) for size in sizes}
        if not self.are_recorded:
            self.replays.update(calls)
            return
        # The smaller graphs reuse the largest's memory, which takes one pool and one stream.
        pool = torch.cuda.graph_pool_handle()
        with graph_capture() as context:  # which makes SGLang's collectives ones that can be recorded
            for size in sorted(sizes, reverse=True):
                self.replays[size] = _record(calls[size], pool, context.stream)

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        """The outputs are copies, since the next replay may begin before they have reached the host."""
        count = len(inputs[0])
        size = min(size for size in self.replays if size >= count)
        for buffer, given, padding in zip(self.inputs, inputs, self.padding, strict=True):
            buffer[:count] = given
            buffer[count:size] = padding
        return [output[:count].clone() for output in self.replays[size]()]


def _record(call: Callable[[], Tensors], pool: Any, stream: torch.cuda.Stream) -> Callable[[], Tensors]:
    call()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream):
        outputs = call()

    def replay() -> Tensors:
        graph.replay()
        return outputs

    return replay
