"""Logprobs and the draw.

Order of summation: the vocabulary is cut into blocks of 4096 ids. Each block's exponentials are added in a fixed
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
    logits: tl.tensor, temperatures: tl.tensor, tops: tl.tensor, sums: tl.tensor, VOCAB: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    scores = _scores(logits, temperatures, row, block * _VOCAB_BLOCK + tl.arange(0, _VOCAB_BLOCK), VOCAB)
    top = tl.max(scores)
    tl.store(tops + row * tl.num_programs(1) + block, top)
    tl.store(sums + row * tl.num_programs(1) + block, tl.sum(tl.exp(scores - top)))


@triton.jit
def _token_logprobs(
    logits: tl.tensor,
    temperatures: tl.tensor,
    tokens: tl.tensor,
    tops: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCKS: tl.constexpr,
    BB: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.arange(0, BB)
    block_tops = tl.load(tops + row * BLOCKS + block, mask=block < BLOCKS, other=-float("inf"))
    top = tl.max(block_tops)
    total = tl.sum(tl.load(sums + row * BLOCKS + block, mask=block < BLOCKS, other=0.0) * tl.exp(block_tops - top))
    tl.store(out + row, (_scores(logits, temperatures, row, tl.load(tokens + row), VOCAB) - top) - tl.log(total))


def token_logprobs(logits: Tensor, temperatures: Tensor, tokens: Tensor) -> Tensor:
    num_rows, vocab_size = logits.shape
    logits = logits.contiguous()
    num_blocks = triton.cdiv(vocab_size, VOCAB_BLOCK)
    tops, sums = (logits.new_empty(num_rows, num_blocks) for _ in range(2))
    out = logits.new_empty(num_rows)
    temperatures = temperatures.contiguous()
    _block_sums[num_rows, num_blocks](logits, temperatures, tops, sums, vocab_size, num_warps=8)
    _token_logprobs[(num_rows,)](
        *(logits, temperatures, tokens.contiguous(), tops, sums, out),
        *(vocab_size, num_blocks, triton.next_power_of_2(num_blocks)),
        num_warps=1,
    )
    return out


@triton.jit
def _mix(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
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
    bests: tl.tensor,
    tokens: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    block = tl.program_id(1)
    token = block * _VOCAB_BLOCK + tl.arange(0, _VOCAB_BLOCK)
    bits = (_mix(_mix(tl.load(seeds + row), tl.load(positions + row)), token) >> 32).to(tl.uint32)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    noisy = _scores(logits, temperatures, row, token, VOCAB) - tl.log(-libdevice.log1p(-uniform))
    best, index = tl.max(noisy, 0, return_indices=True, return_indices_tie_break_left=True)
    tl.store(bests + row * tl.num_programs(1) + block, best)
    tl.store(tokens + row * tl.num_programs(1) + block, tl.minimum(block * _VOCAB_BLOCK + index, VOCAB - 1))


def draw(logits: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    shape = len(logits), triton.cdiv(logits.shape[1], VOCAB_BLOCK)
    bests = logits.new_empty(shape)
    tokens = logits.new_empty(shape, dtype=torch.int64)
    inputs = (t.contiguous() for t in (logits, temperatures, seeds, positions))
    _block_draws[shape](*inputs, bests, tokens, logits.shape[1], num_warps=8)
    return tokens.gather(1, bests.argmax(1, keepdim=True))[:, 0]
