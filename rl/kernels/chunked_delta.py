"""The gated delta rule as matrix products over chunks, in plain torch, for autograd to follow on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.rl.kernels.records import DeltaPass, Sequences
from lockstep.rl.kernels.reference import widen

CHUNK = 64
FLA_HEAD_DIM = 128  # for this size, that of every Qwen3.5, most GPUs use FLA instead; others are not worth compiling


def split_qkv(qkv: Tensor, num_key_heads: int, key_dim: int, num_value_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """View the queries, the keys and the values as [rows, heads, dim]."""
    key_width = num_key_heads * key_dim
    queries, keys, values = qkv.split([key_width, key_width, qkv.shape[1] - 2 * key_width], 1)
    return (
        queries.unflatten(1, (-1, key_dim)),
        keys.unflatten(1, (-1, key_dim)),
        values.unflatten(1, (num_value_heads, -1)),
    )


@torch.enable_grad()
def redo_delta_rule(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    num_key_heads: int,
    key_dim: int,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    returns_states: bool = False,
) -> DeltaPass:
    """Implement `Backend.redo_delta_rule` with autograd."""
    leaves = [x.detach().requires_grad_() for x in (qkv, log_decay, beta, initial_states) if x is not None]
    qkv, log_decay, beta = leaves[:3]
    initial_states = None if initial_states is None else leaves[3]
    q, k, v = split_qkv(qkv, num_key_heads, key_dim, beta.shape[1])
    out, final_states = _chunked_delta_rule(q, k, v, log_decay, beta, sequences, initial_states, returns_states)

    def backward(grad: Tensor, grad_states: Tensor | None) -> list[Tensor]:
        outputs = [x for x in (out, final_states) if x is not None]
        grads = [x for x in (grad.reshape(out.shape), grad_states) if x is not None]
        return list(torch.autograd.grad(outputs, leaves, grads))

    return DeltaPass(None if final_states is None else final_states.detach(), backward)


def _chunked_delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None,
    returns_states: bool,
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
