"""Logprobs and the draw.

Order of summation: the vocabulary is split into blocks of 4096 ids. Each block's exponentials are added in a fixed
tree, and so are the blocks' sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from lockstep.rl.kernels.reference import MIX_1, MIX_2, STRIDE

VOCAB_BLOCK = 4096
_VOCAB_BLOCK = tl.constexpr(VOCAB_BLOCK)
_STRIDE = tl.constexpr(STRIDE)
_MIX_1 = tl.constexpr(MIX_1)
_MIX_2 = tl.constexpr(MIX_2)


@triton.jit
def _scores(
    logits: tl.tensor, temperatures: tl.tensor, row: tl.tensor, token: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    loaded = tl.load(logits + row * VOCAB + token, mask=token < VOCAB, other=-float("inf"))
    return tl.div_rn(loaded, tl.load(temperatures + row))


@triton.jit
def _block_sums(
    logits: tl.tensor, temperatures: tl.tensor, maxima: tl.tensor, sums: tl.tensor, VOCAB: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    scores = _scores(logits, temperatures, row, block * _VOCAB_BLOCK + tl.arange(0, _VOCAB_BLOCK), VOCAB)
    maximum = tl.max(scores)
    tl.store(maxima + row * tl.num_programs(1) + block, maximum)
    tl.store(sums + row * tl.num_programs(1) + block, tl.sum(tl.exp(scores - maximum)))


@triton.jit
def _token_logprobs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, PADDED_BLOCKS)
    block_maxima = tl.load(maxima + row * BLOCKS + block, mask=block < BLOCKS, other=-float("inf"))
    maximum = tl.max(block_maxima)
    total = tl.sum(
        tl.load(sums + row * BLOCKS + block, mask=block < BLOCKS, other=0.0) * tl.exp(block_maxima - maximum)
    )
    tl.store(out + row, (_scores(logits, temperatures, row, tl.load(tokens + row), VOCAB) - maximum) - tl.log(total))


def token_logprobs(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    logits = logits.contiguous()
    num_blocks = triton.cdiv(vocab_size, VOCAB_BLOCK)
    block_maxima = logits.new_empty(num_rows, num_blocks)
    block_sums = logits.new_empty(num_rows, num_blocks)
    out = logits.new_empty(num_rows)
    temperatures = temperatures.contiguous()
    _block_sums[num_rows, num_blocks](logits, temperatures, block_maxima, block_sums, VOCAB=vocab_size, num_warps=8)
    _token_logprobs[(num_rows,)](
        logits,
        temperatures,
        tokens.contiguous(),
        block_maxima,
        block_sums,
        out,
        VOCAB=vocab_size,
        BLOCKS=num_blocks,
        PADDED_BLOCKS=triton.next_power_of_2(num_blocks),
        num_warps=1,
    )
    return out


@triton.jit
def _mix(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    """SplitMix64: the random 64 bits at position `counter` of the stream `key`."""
    z = key.to(tl.uint64) + (counter.to(tl.uint64) + 1) * _STRIDE
    z = (z ^ z >> 30) * _MIX_1
    z = (z ^ z >> 27) * _MIX_2
    return z ^ z >> 31


@triton.jit
def _block_draws(
    logits: tl.tensor,
    temperatures: tl.tensor,
    seeds: tl.tensor,
    positions: tl.tensor,
    best_scores: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    """Find the token with the best score after Gumbel noise, in one block of one row's vocabulary."""
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    token = block * _VOCAB_BLOCK + tl.arange(0, _VOCAB_BLOCK)
    bits = (_mix(_mix(tl.load(seeds + row), tl.load(positions + row)), token) >> 32).to(tl.uint32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noisy = _scores(logits, temperatures, row, token, VOCAB) - tl.log(-libdevice.log1p(-uniform))
    best, index = tl.max(noisy, 0, return_indices=True, return_indices_tie_break_left=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, best)
    tl.store(tokens + row * tl.num_programs(1) + block, tl.minimum(block * _VOCAB_BLOCK + index, VOCAB - 1))


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    num_blocks = triton.cdiv(vocab_size, VOCAB_BLOCK)
    best_scores = logits.new_empty(num_rows, num_blocks)
    best_tokens = logits.new_empty(num_rows, num_blocks, dtype=torch.int64)
    _block_draws[num_rows, num_blocks](
        logits.contiguous(),
        temperatures.contiguous(),
        seeds.contiguous(),
        positions.contiguous(),
        best_scores,
        best_tokens,
        VOCAB=vocab_size,
        num_warps=8,
    )
    best_block = best_scores.argmax(1, keepdim=True)
    return best_tokens.gather(1, best_block)[:, 0]
