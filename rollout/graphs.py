"""A function of a batch of requests, recorded as one CUDA graph for each of a few sizes."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from torch import Tensor

type Tensors = Sequence[Tensor]


class Graphs:
    """Inputs and outputs have a row for each request. A CPU pads them in the same way and calls the function."""

    def __init__(self, function: Callable[[Tensors], Tensors], padding: Tensors, sizes: Sequence[int]) -> None:
        """`padding` is one request that touches nobody's caches."""
        self.padding, self.replays = padding, dict[int, Callable[[], Tensors]]()
        self.inputs = [row.expand(max(sizes), *row.shape[1:]).clone() for row in padding]
        self.are_recorded = padding[0].is_cuda
        pool = torch.cuda.graph_pool_handle() if self.are_recorded else None
        for size in sorted(sizes, reverse=True):  # the smaller ones reuse the largest's memory
            call = partial(function, [buffer[:size] for buffer in self.inputs])
            self.replays[size] = _record(call, pool) if pool else call

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        """The outputs are copies, since the next replay may begin before they have reached the host."""
        count = len(inputs[0])
        size = min(size for size in self.replays if size >= count)
        for buffer, given, padding in zip(self.inputs, inputs, self.padding, strict=True):
            buffer[:count] = given
            buffer[count:size] = padding
        return [output[:count].clone() for output in self.replays[size]()]


def _record(call: Callable[[], Tensors], pool: tuple[int, int]) -> Callable[[], Tensors]:
    graph = torch.cuda.CUDAGraph()
    with graph_capture() as context:  # which makes SGLang's collectives ones that can be recorded
        call()  # compiles the kernels
        with torch.cuda.graph(graph, pool, context.stream):  # type: ignore[arg-type]
            outputs = call()

    def replay() -> Tensors:
        graph.replay()
        return outputs

    return replay
