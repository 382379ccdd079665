"""The gated delta rule as matrix products over chunks, in plain torch, for autograd to follow on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.reference import widen

CHUNK = 64


def chunked_delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    returns_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Compute `reference.delta_rule`, up to rounding. One round computes the n-th chunks of all sequences together."""
    size = min(CHUNK, sequences.max_rows)
    rows, counts, order = _chunk_rows(sequences, size)
    values_per_key = values.shape[1] // keys.shape[1]
    queries = queries.repeat_interleave(values_per_key, 1)
    keys = keys.repeat_interleave(values_per_key, 1)

    def chunks(x: Tensor) -> tuple[Tensor, ...]:
        """Split [rows, heads, dim] into rounds of [chunks, heads, size, dim]. Padding is zeros: no change of state."""
        padded = F.pad(widen(x), (0, 0, 0, 0, 0, 1))
        return padded.index_select(0, rows).unflatten(0, (-1, size)).transpose(1, 2).split(counts)

    future = torch.ones(size, size, dtype=torch.bool, device=rows.device).triu(1)
    if initial_states is None:
        state = widen(values.new_zeros(counts[0], *values.shape[1:], keys.shape[2]))
    else:
        state = initial_states.index_select(0, order.to(rows.device))
    outputs = []
    ended: list[Tensor] = []  # the last states of the sequences that have ended, the shortest sequence's last
    operands = (queries, keys, values, log_decay[..., None], beta[..., None])
    for q, k, v, chunk_log_decay, chunk_beta in zip(*map(chunks, operands), strict=True):
        if returns_states and len(q) < len(state):
            ended.insert(0, state[len(q) :])
        state = state[: len(q)]  # the sequences that have ended are the last ones
        cumulative = chunk_log_decay.cumsum(2)  # the log of the decay since the chunk's start
        decay = (cumulative - cumulative.mT).masked_fill(future, -torch.inf).exp()  # from each token to each later one
        # A token's write depends on the chunk's earlier writes, which makes a triangular system.
        errors = chunk_beta * (v - cumulative.exp() * (k @ state.mT))
        couplings = chunk_beta * (k @ k.mT) * decay
        writes = torch.linalg.solve_triangular(couplings, errors, upper=False, unitriangular=True)
        outputs.append(cumulative.exp() * (q @ state.mT) + (q @ k.mT * decay) @ writes)
        total = cumulative[:, :, -1:]
        state = total.exp() * state + (writes * (total - cumulative).exp()).mT @ k
    in_order = rows.argsort(stable=True)[: len(values)]
    out = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, in_order)
    final_states = None
    if returns_states:
        final_states = torch.cat([state, *ended]).index_select(0, order.argsort().to(rows.device))
    return out * keys.shape[2] ** -0.5, final_states


def _chunk_rows(sequences: Sequences, size: int) -> tuple[Tensor, list[int], Tensor]:
    """The rows of every chunk round by round, the number of chunks in each round, and the sequences, longest first."""
    starts = sequences.starts.cpu().long()
    lengths, order = starts.diff().sort(descending=True, stable=True)
    rounds = []
    for first in range(0, sequences.max_rows, size):
        offsets = torch.arange(first, first + size)
        rows = torch.where(offsets < lengths[:, None], starts[order, None] + offsets, starts[-1])
        rounds.append(rows[lengths > first])
    return torch.cat(rounds).flatten().to(sequences.starts.device), [len(rows) for rows in rounds], order
