"""The gated delta rule as matrix products over chunks, in plain torch, for autograd to follow on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import widen

CHUNK = 64


def chunked_delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decay: Tensor, beta: Tensor, sequences: Sequences
) -> Tensor:
    """Equal to `reference.delta_rule` up to rounding. The n-th chunks of all sequences are computed together."""
    size = min(CHUNK, sequences.max_rows)
    rows, counts = _chunk_rows(sequences, size)
    queries, keys = (t.repeat_interleave(values.shape[1] // t.shape[1], 1) for t in (queries, keys))

    def chunks(x: Tensor) -> tuple[Tensor, ...]:
        """[rows, heads, dim] as rounds of [chunks, heads, size, dim]. A row of zeros leaves the state alone."""
        padded = F.pad(widen(x), (0, 0, 0, 0, 0, 1))
        return padded.index_select(0, rows).unflatten(0, (-1, size)).transpose(1, 2).split(counts)

    future = torch.ones(size, size, dtype=torch.bool, device=rows.device).triu(1)
    state = widen(values.new_zeros(counts[0], *values.shape[1:], keys.shape[2]))
    outputs = []
    operands = (queries, keys, values, log_decay[..., None], beta[..., None])
    for q, k, v, g, b in zip(*map(chunks, operands), strict=True):
        state = state[: len(q)]
        g = g.cumsum(2)
        decay = (g - g.mT).masked_fill(future, -torch.inf).exp()
        wanted = b * (v - g.exp() * (k @ state.mT))
        writes = torch.linalg.solve_triangular(b * (k @ k.mT) * decay, wanted, upper=False, unitriangular=True)
        outputs.append(g.exp() * (q @ state.mT) + (q @ k.mT * decay) @ writes)
        last = g[:, :, -1:]
        state = last.exp() * state + (writes * (last - g).exp()).mT @ k
    in_order = rows.argsort(stable=True)[: len(values)]
    return torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, in_order) * keys.shape[2] ** -0.5


def _chunk_rows(sequences: Sequences, size: int) -> tuple[Tensor, list[int]]:
    """The rows of every chunk, round by round and longest sequence first, and the number of chunks in each round."""
    starts = sequences.starts.cpu().long()
    lengths, order = starts.diff().sort(descending=True, stable=True)
    rounds = []
    for first in range(0, sequences.max_rows, size):
        offsets = torch.arange(first, first + size)
        rows = torch.where(offsets < lengths[:, None], starts[order, None] + offsets, starts[-1])
        rounds.append(rows[lengths > first])
    return torch.cat(rounds).flatten().to(sequences.starts.device), [len(rows) for rows in rounds]
