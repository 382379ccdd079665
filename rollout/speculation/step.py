"""One speculative step: draft a chain of tokens, and keep those that plain decoding would have drawn.

A token is a pure function of its logits, seed and position, and logits depend on their prefix alone. So one pass over
the chain gives, up to the first wrong draft, the very tokens and logprobs of as many plain steps. Drafts are drawn with
the same noise, so a head that has the policy's distribution is always right, at any temperature.

Nothing here waits for the device: a whole step is one CUDA graph.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Decoder, MtpHead
from lockstep.rl.model.embedding import ImageRows, embed
from lockstep.rl.model.layers import Pools
from lockstep.rollout.draw import narrow
from lockstep.rollout.offsets import DecodeOffsets


class Requests(NamedTuple):
    """The inputs of a step, with a row for each request."""

    tokens: Tensor  # the last token drawn, which the caches do not hold yet
    lengths: Tensor  # the number of tokens that the caches hold
    pages: Tensor  # the key-value slot of each position, those of the drafts included
    states: Tensor  # the slot of the recurrent state
    temperatures: Tensor
    seeds: Tensor
    top_ks: Tensor
    top_ps: Tensor


class Verified(NamedTuple):
    """The outputs of a step, with a row for each request."""

    tokens: Tensor  # [requests, drafts + 1], of which the first `num_accepted` count
    logprobs: Tensor
    num_accepted: Tensor


def count_accepted(drafts: Tensor, drawn: Tensor) -> Tensor:
    """Count each request's new tokens: the right drafts before the first wrong one, and the token drawn after them."""
    is_right = drafts == drawn[:, :-1]
    return 1 + is_right.cumprod(1).sum(1)


class Speculator:
    """Drafts tokens with the MTP head, and verifies them with the decoder.

    The head's cache lies slot by slot beside the model's, so the prefix cache shares and frees it too. A token's slot
    holds the model's hidden state there, and the head's key and value for that token and the state before it. All
    three depend on nothing that comes later, so drafts are as repeatable as samples are.
    """

    def __init__(
        self,
        decoder: Decoder,
        head: MtpHead,
        logits: Callable[[Tensor], Tensor],
        pools: Sequence[Pools],
        attention_pools: Pools,
        num_drafts: int,
        zeros: Callable[[Sequence[int], torch.dtype], Tensor],
        offsets: DecodeOffsets | None = None,
    ) -> None:
        """`attention_pools` are those of any attention layer. The head's have their shape, and come from `zeros`."""
        self.decoder = decoder
        self.head = head
        self.logits = logits
        self.pools = pools
        self.num_drafts = num_drafts
        self.offsets = offsets
        if offsets:
            offsets.reserve(num_drafts + 1)
        keys, values = attention_pools
        self.head_pools = (zeros(keys.shape, keys.dtype), zeros(values.shape, values.dtype))
        self.hidden_pool = zeros((len(keys), decoder.embedding.shape[1]), keys.dtype)

    def fill_cache(self, tokens: Tensor, hidden: Tensor, sequences: Sequences, images: ImageRows | None = None) -> None:
        """Fill the head's cache for rows that the model has computed."""
        self.hidden_pool[sequences.written] = hidden
        previous_hidden = self._previous_hidden(sequences)
        embedded = embed(self.decoder.embedding, tokens, images)
        self.head.fill_cache(embedded, previous_hidden, _for_head(sequences), self.head_pools)

    def step(self, requests: Requests, is_narrowed: bool = False) -> Verified:
        """Draft, verify, and advance the caches. `is_narrowed` says that some request has a top-k or a top-p."""
        chain_length = self.num_drafts + 1
        chain = self.draft(requests, is_narrowed)

        sequences = _new_rows(requests, self.offsets, offset=0, num_rows=chain_length)
        replays: list[Callable[[Sequences], Tensor]] = []
        trial = replace(sequences, replays=replays)
        hidden = self.decoder(chain.flatten(), trial, self.pools)

        logits = self.logits(hidden)
        drawn = _draw(logits, requests, sequences, is_narrowed)
        temperatures = requests.temperatures[sequences.owners]
        logprobs = for_device(logits.device).token_logprobs(logits, temperatures, drawn)
        tokens = drawn.view(-1, chain_length)
        num_accepted = count_accepted(chain[:, 1:], tokens)

        # The trial only read the recurrent states, so there is nothing to undo. They advance by the accepted rows.
        accepted = replace(sequences, snapshot_rows=num_accepted.int())
        for replay in replays:
            replay(accepted)
        self.fill_cache(chain.flatten(), hidden, sequences)
        return Verified(tokens, logprobs.view(-1, chain_length), num_accepted)

    def draft(self, requests: Requests, is_narrowed: bool) -> Tensor:
        """Draft a chain for each request: its last token, followed by the drafts."""
        chain = [requests.tokens]
        for offset in range(self.num_drafts):
            sequences = _new_rows(requests, self.offsets, offset, num_rows=1)
            if offset == 0:
                hidden = self._previous_hidden(sequences)
            embedded = self.decoder.embedding[chain[-1]]
            hidden = self.head(embedded, hidden, _for_head(sequences), self.head_pools)
            chain.append(_draw(self.logits(hidden), requests, sequences, is_narrowed))
        return torch.stack(chain, 1)

    def _previous_hidden(self, sequences: Sequences) -> Tensor:
        """Look up the model's hidden state at the position before each row."""
        previous_positions = (sequences.positions - 1).clamp(min=0)
        slots = sequences.pages[sequences.owners, previous_positions]
        return self.hidden_pool[slots]


def _new_rows(requests: Requests, rotary: DecodeOffsets | None, offset: int, num_rows: int) -> Sequences:
    """Describe `num_rows` new rows for each request, which begin `offset` positions after its cached tokens."""
    total_rows = len(requests.tokens) * num_rows
    boundaries = torch.arange(total_rows + 1, dtype=torch.int32, device=requests.tokens.device)
    starts = boundaries[::num_rows].contiguous()
    rows = boundaries[:-1]
    owners = rows // num_rows
    positions = requests.lengths[owners] + rows % num_rows + offset
    return Sequences(
        starts=starts,
        owners=owners,
        positions=positions,
        max_rows=num_rows,
        pages=requests.pages,
        written=requests.pages[owners, positions].long(),
        states=requests.states,
        snapshots=requests.states,
        snapshot_rows=torch.zeros_like(requests.states),
        keeps_state=False,
        rotary_offsets=rotary.rows(len(requests.tokens), num_rows) if rotary else None,
    )


def _for_head(sequences: Sequences) -> Sequences:
    """Shift the sequences to start at their second token, as the head's do: no hidden state comes before the first."""
    positions = (sequences.positions - 1).clamp(min=0)
    return replace(sequences, positions=positions, pages=sequences.pages[:, 1:].contiguous())


def _draw(logits: Tensor, requests: Requests, sequences: Sequences, is_narrowed: bool) -> Tensor:
    """Draw each row's token as `ExactSampler` does. A greedy request has a top-k of 1, which needs no sorting."""
    owners = sequences.owners
    temperatures = requests.temperatures[owners]
    top_ks = requests.top_ks[owners]
    allowed = narrow(logits, temperatures, top_ks, requests.top_ps[owners]) if is_narrowed else logits
    drawn = for_device(logits.device).draw(allowed, temperatures, requests.seeds[owners], sequences.positions)
    return drawn.where(top_ks > 1, logits.argmax(1))
