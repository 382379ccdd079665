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
from lockstep.rl.model.layers import Pools
from lockstep.rollout.draw import narrow


class Requests(NamedTuple):
    """A row for each."""

    tokens: Tensor  # the last one drawn, which the caches do not hold yet
    lengths: Tensor  # of what they hold
    pages: Tensor  # with slots for the drafts
    states: Tensor
    snapshots: Tensor
    temperatures: Tensor
    seeds: Tensor
    top_ks: Tensor
    top_ps: Tensor


class Verified(NamedTuple):
    tokens: Tensor  # [requests, drafts + 1], of which the first `counts` are drawn
    logprobs: Tensor
    counts: Tensor


def count_accepted(drafts: Tensor, drawn: Tensor) -> Tensor:
    """Every right draft before the first wrong one, and the token that is drawn after them."""
    return 1 + (drafts == drawn[:, :-1]).cumprod(1).sum(1)


class Speculator:
    """The head's cache lies slot by slot beside the model's, so the prefix cache shares and frees it too.

    A token's slot holds the model's hidden state there, and the head's key and value for that token and the state
    before it. All three depend on nothing that comes later, so drafts are as repeatable as samples are.
    """

    def __init__(
        self,
        decoder: Decoder,
        head: MtpHead,
        logits: Callable[[Tensor], Tensor],
        pools: Sequence[Pools],
        like: Pools,
        num_drafts: int,
        snapshot_interval: int,
    ) -> None:
        """`like` are the pools of an attention layer."""
        self.decoder = decoder
        self.head = head
        self.logits = logits
        self.pools = pools
        self.num_drafts = num_drafts
        self.snapshot_interval = snapshot_interval
        self.head_pools = torch.zeros_like(like[0]), torch.zeros_like(like[1])
        self.hiddens = decoder.embedding.new_zeros(len(like[0]), decoder.embedding.shape[1])

    def remember(self, tokens: Tensor, hidden: Tensor, sequences: Sequences) -> None:
        """Fill the head's cache for rows that the model has computed."""
        self.hiddens[sequences.written] = hidden
        earlier = self._hidden_before(sequences)
        self.head.remember(self.decoder.embedding[tokens], earlier, _for_head(sequences), self.head_pools)

    def step(self, requests: Requests, is_narrowed: bool = False) -> Verified:
        width = self.num_drafts + 1
        chain = self.draft(requests, is_narrowed)
        replays = list[Callable[[Sequences], Tensor]]()
        # The prefix cache's snapshot may be of a wrong draft: SGLang keeps it only once the request has passed there.
        to_snapshot = self.snapshot_interval - requests.lengths % self.snapshot_interval
        rows = _rows(requests, 0, width)
        trial = replace(rows, snapshot_rows=to_snapshot.where(to_snapshot <= width, 0).int(), replays=replays)
        hidden = self.decoder(chain.flatten(), trial, self.pools)

        logits = self.logits(hidden)
        drawn = _draw(logits, requests, rows, is_narrowed)
        temperatures = requests.temperatures[rows.owners]
        logprobs = for_device(logits.device).token_logprobs(logits, temperatures, drawn)
        counts = count_accepted(chain[:, 1:], drawn.view(-1, width))

        # The recurrent states have not moved, so there is nothing to undo. They now advance by the rows that count.
        accepted = replace(rows, snapshots=requests.states, snapshot_rows=counts.int())
        for replay in replays:
            replay(accepted)
        self.remember(chain.flatten(), hidden, rows)
        return Verified(drawn.view(-1, width), logprobs.view(-1, width), counts)

    def draft(self, requests: Requests, is_narrowed: bool) -> Tensor:
        """Each request's last token, and its drafts."""
        chain = [requests.tokens]
        for ahead in range(self.num_drafts):
            rows = _rows(requests, ahead, 1)
            if ahead == 0:
                hidden = self._hidden_before(rows)
            hidden = self.head(self.decoder.embedding[chain[-1]], hidden, _for_head(rows), self.head_pools)
            chain.append(_draw(self.logits(hidden), requests, rows, is_narrowed))
        return torch.stack(chain, 1)

    def _hidden_before(self, rows: Sequences) -> Tensor:
        return self.hiddens[rows.pages[rows.owners, (rows.positions - 1).clamp(min=0)]]


def _rows(requests: Requests, first: int, count: int) -> Sequences:
    """`count` new rows for each request, from `first` rows after its cached ones."""
    numbers = torch.arange(len(requests.tokens) * count + 1, dtype=torch.int32, device=requests.tokens.device)
    starts = numbers[::count].contiguous()
    owners = numbers[:-1] // count
    positions = requests.lengths[owners] + numbers[:-1] % count + first
    written = requests.pages[owners, positions].long()
    never = torch.zeros_like(requests.states)
    slots = requests.states, requests.snapshots, never
    return Sequences(starts, owners, positions, count, requests.pages, written, *slots, keeps_state=False)


def _for_head(rows: Sequences) -> Sequences:
    """No hidden state comes before a sequence's first token, so the head's sequence starts with the second."""
    return replace(rows, positions=(rows.positions - 1).clamp(min=0), pages=rows.pages[:, 1:].contiguous())


def _draw(logits: Tensor, requests: Requests, rows: Sequences, is_narrowed: bool) -> Tensor:
    """As `ExactSampler` does. A greedy request has a top-k of 1, which needs no sorting."""
    temperatures = requests.temperatures[rows.owners]
    top_ks = requests.top_ks[rows.owners]
    allowed = logits
    if is_narrowed:  # as many rows at a time as a plain step sorts
        columns = logits, temperatures, top_ks, requests.top_ps[rows.owners]
        allowed = torch.cat(list(map(narrow, *(column.split(len(requests.tokens)) for column in columns))))
    drawn = for_device(logits.device).draw(allowed, temperatures, requests.seeds[rows.owners], rows.positions)
    return drawn.where(top_ks > 1, logits.argmax(1))
