"""A function of a batch of requests, recorded as one CUDA graph for each of a few sizes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.distributed.parallel_state import graph_capture
from torch import Tensor

type Tensors = Sequence[Tensor]


class Graphs:
    """Calls a function whose inputs and outputs have a row for each request, by replaying a graph of a fitting size.

    On a CPU the inputs are padded in the same way, and the function is simply called.
    """

    def __init__(self, function: Callable[[Tensors], Tensors], padding: Tensors, sizes: Sequence[int]) -> None:
        """`padding` is the inputs of one request that touches no other request's caches."""
        self.padding = padding
        self.buffers = [row.expand(max(sizes), *row.shape[1:]).clone() for row in padding]
        self.are_recorded = padding[0].is_cuda
        self.replays: dict[int, Callable[[], Tensors]] = {}
        calls = {size: partial(function, [buffer[:size] for buffer in self.buffers]) for size in sizes}
        if not self.are_recorded:
            self.replays.update(calls)
            return
        # The smaller graphs reuse the largest's memory, which takes one pool and one stream.
        pool = torch.cuda.graph_pool_handle()
        with graph_capture() as context:  # within it, SGLang's collectives can be recorded
            for size in sorted(sizes, reverse=True):
                self.replays[size] = _record(calls[size], pool, context.stream)

    def __call__(self, inputs: Tensors) -> list[Tensor]:
        """Run the function. The outputs are copies, since the next replay may begin before they reach the host."""
        num_requests = len(inputs[0])
        size = min(size for size in self.replays if size >= num_requests)
        for buffer, given, padding in zip(self.buffers, inputs, self.padding, strict=True):
            buffer[:num_requests] = given
            buffer[num_requests:size] = padding
        outputs = self.replays[size]()
        return [output[:num_requests].clone() for output in outputs]


def _record(call: Callable[[], Tensors], pool: Any, stream: torch.cuda.Stream) -> Callable[[], Tensors]:
    """Record a call as a CUDA graph, and return a function that replays it."""
    call()  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool, stream):
        outputs = call()

    def replay() -> Tensors:
        graph.replay()
        return outputs

    return replay
