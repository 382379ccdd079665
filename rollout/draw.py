"""Draws tokens as a pure function of the logits, the seed and the position, and records the trainer's logprob."""

from typing import Any

import torch
from torch import Tensor

from lockstep.rl.kernels.backend import for_device

FIXED_POINT = 2.0**40
ROWS_PER_SORT = 16  # sorting a row takes over ten times the memory of its logits


def narrow(logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """Return the logits with all but each row's top-k, and then top-p, set to -inf. Ties go to the lower id."""
    narrowed = torch.empty_like(logits)
    for start in range(0, len(logits), ROWS_PER_SORT):
        rows = slice(start, start + ROWS_PER_SORT)
        narrowed[rows] = _narrow_rows(logits[rows], temperatures[rows], top_ks[rows], top_ps[rows])
    return narrowed


def _narrow_rows(logits: Tensor, temperatures: Tensor, top_ks: Tensor, top_ps: Tensor) -> Tensor:
    """The running sum is over integers, so that its order cannot matter."""
    ranked, order = logits.sort(dim=1, descending=True, stable=True)
    kept = torch.arange(logits.shape[1], device=logits.device) < top_ks[:, None]
    relative_probabilities = ((ranked - ranked[:, :1]) / temperatures[:, None]).exp()
    mass = (relative_probabilities * FIXED_POINT).long() * kept
    running = mass.cumsum(1)
    in_nucleus = running - mass < top_ps[:, None].double() * running[:, -1:]
    kept &= in_nucleus | (top_ps[:, None] >= 1)  # a row that asks for no nucleus keeps even a mass that rounds to 0
    return logits.scatter(1, order, ranked.masked_fill(~kept, -torch.inf))


class ExactSampler(torch.nn.Module):
    """Takes the place of SGLang's sampler. No row's token depends on the settings of another row."""

    def forward(self, output: Any, info: Any, return_logprob: bool, _tops: Any, _ids: Any, positions: Tensor) -> Tensor:
        logits = output.next_token_logits
        temperatures = info.temperatures[:, 0]
        backend = for_device(logits.device)
        if info.is_all_greedy:
            tokens = logits.argmax(1)
        else:
            is_narrowed = info.need_top_k_sampling or info.need_top_p_sampling
            allowed = narrow(logits, temperatures, info.top_ks, info.top_ps) if is_narrowed else logits
            tokens = backend.draw(allowed, temperatures, info.sampling_seed, positions.long())
        output.next_token_logprobs = backend.token_logprobs(logits, temperatures, tokens)
        return tokens
