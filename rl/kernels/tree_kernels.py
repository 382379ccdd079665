"""The kernels that carry something from row to row, for a batch that is a `Tree`. Each calls the back end's own.

A branch continues its parent as the sampler's prefill continues a cached prefix, so a row has the bits that it has in
a whole sequence. A shared row's gradient is the sum over all that continue it, in an order that the tree fixes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.kernels import reference
from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import DeltaPass, Sequences, Tree


@dataclass(frozen=True)
class _WithHistory:
    """A tree's branches as whole sequences, each of which begins with copies of the rows before it."""

    sequences: Sequences
    sources: Tensor  # for each of their rows, the tree's
    originals: Tensor  # for each of the tree's rows, theirs that is no copy
    copies: Tensor  # their other rows
    copied: Tensor  # the tree's rows that have copies, each once
    copied_index: Tensor  # for each copy, its row's index in `copied`


@lru_cache(1)
def _with_history(tree: Tree, history_length: int) -> _WithHistory:
    pieces = []
    is_copy = []
    for ancestors, own in tree.lineages():
        last_rows = chain.from_iterable(range(*span)[-history_length:] for span in ancestors)
        history = list(last_rows)[-history_length:]
        pieces.append(np.array([*history, *range(*own)]))
        is_copy.append(np.arange(len(pieces[-1])) < len(history))
    sources = np.concatenate(pieces)
    copies = np.flatnonzero(np.concatenate(is_copy))
    originals = np.delete(np.arange(len(sources)), copies)
    copied, copied_index = np.unique(sources[copies], return_inverse=True)

    device = tree.relatives.device
    indices = [torch.from_numpy(array).to(device) for array in (sources, originals, copies, copied, copied_index)]
    return _WithHistory(Sequences.whole([len(piece) for piece in pieces], device), *indices)


def causal_conv(
    x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    whole = _with_history(sequences.tree, taps.shape[1] - 1)
    x = x.index_select(0, whole.sources)
    out = for_device(x.device).causal_conv(x, taps, num_key_heads, key_dim, whole.sequences, pool)
    return out.index_select(0, whole.originals)


def causal_conv_gradient(
    grad: Tensor, x: Tensor, taps: Tensor, num_key_heads: int, key_dim: int, sequences: Sequences
) -> Tensor:
    whole = _with_history(sequences.tree, taps.shape[1] - 1)
    x = x.index_select(0, whole.sources)
    grad = grad.index_select(0, whole.sources).index_fill_(0, whole.copies, 0)
    grad = for_device(x.device).causal_conv_gradient(grad, x, taps, num_key_heads, key_dim, whole.sequences)

    result = grad.index_select(0, whole.originals)
    totals = result.index_select(0, whole.copied).float()
    totals.index_add_(0, whole.copied_index, grad.index_select(0, whole.copies).float())
    return result.index_copy_(0, whole.copied, totals.to(result.dtype))


def delta_rule(
    qkv: Tensor, log_decay: Tensor, beta: Tensor, num_key_heads: int, sequences: Sequences, pool: Tensor
) -> Tensor:
    """Run the levels in order. Only the shape of a slot is read from `pool`."""
    tree = sequences.tree
    assert tree is not None
    backend = for_device(qkv.device)
    pool = pool.new_empty(tree.num_shared, *pool.shape[1:])
    outputs = [
        backend.delta_rule(level_qkv, level_log_decay, level_beta, num_key_heads, level, pool)
        for level, (level_qkv, level_log_decay, level_beta) in tree.by_level(qkv, log_decay, beta)
    ]
    return torch.cat(outputs)


def delta_rule_gradients(
    redo: Callable[..., DeltaPass], grad: Tensor, inputs: Sequence[Tensor], sequences: Sequences
) -> list[Tensor]:
    """Backpropagate to the delta rule's `qkv`, `log_decay` and `beta`, of whole sequences or of a tree.

    `redo` is a `Backend.redo_delta_rule` that has its head sizes. States go down the levels, and their gradients up.
    """
    tree = sequences.tree
    if tree is None:
        return redo(*inputs, sequences=sequences).backward(grad, None)

    passes = []
    states: Tensor | None = None  # zeros, for a branch without a parent, and then each shared branch's so far
    for level, (level_grad, *level_inputs) in tree.by_level(grad, *inputs):
        parents = None
        initial = None
        if states is not None:
            parents = level.states + 1
            initial = states.index_select(0, parents)
        is_shared = level is not tree.levels[-1]
        redone = redo(*level_inputs, sequences=level, initial_states=initial, returns_states=is_shared)
        passes.append((redone, level_grad, parents))
        if redone.final_states is not None:
            earlier = torch.zeros_like(redone.final_states[:1]) if states is None else states
            states = torch.cat([earlier, redone.final_states])

    assert states is not None
    grad_states = torch.zeros_like(states)
    by_level: list[list[Tensor]] = []
    while passes:
        redone, level_grad, parents = passes.pop()
        grad_final = None
        if redone.final_states is not None:
            num_earlier = len(grad_states) - len(redone.final_states)
            grad_final = grad_states[num_earlier:]
            grad_states = grad_states[:num_earlier]
        grads = redone.backward(level_grad, grad_final)
        if parents is not None:
            grad_states.index_add_(0, parents, grads.pop())
        by_level.insert(0, grads)
    return [torch.cat(pieces) for pieces in zip(*by_level, strict=True)]


def attention_gradients(
    attend: Callable[..., Tensor], grad: Tensor, queries: Tensor, keys: Tensor, values: Tensor, tree: Tree
) -> list[Tensor]:
    """Differentiate a form of `reference.attend_last` branch by branch, with one copy of a path's keys at a time."""
    grad_queries = torch.empty_like(queries)
    grad_keys = torch.zeros_like(keys, dtype=torch.float32)
    grad_values = torch.zeros_like(values, dtype=torch.float32)
    for ancestors, own in tree.lineages():
        rows = slice(*own)
        path = [slice(*span) for span in [*ancestors, own]]
        path_keys = torch.cat([keys[span] for span in path])
        path_values = torch.cat([values[span] for span in path])
        of_queries, *of_path = reference.gradients(attend, [grad[rows]], queries[rows], path_keys, path_values)

        grad_queries[rows] = of_queries
        sizes = [span.stop - span.start for span in path]
        for total, gradient in zip((grad_keys, grad_values), of_path, strict=True):
            for span, piece in zip(path, gradient.split(sizes), strict=True):
                total[span] += piece
    return [grad_queries, grad_keys.to(keys.dtype), grad_values.to(values.dtype)]
