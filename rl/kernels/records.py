"""The records that describe a batch and an attention layout to the kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

type RowSpan = tuple[int, int]  # the first of some rows, and the row after them


@dataclass(frozen=True)
class Sequences:
    """How the rows of a flat batch form sequences, and where each sequence's past is kept.

    In the sampler only `max_rows` lives on the host, so a CUDA graph replays with other contents in the same
    tensors.
    """

    starts: Tensor  # [sequences + 1] int32: the first row of each sequence, then the number of rows
    owners: Tensor  # [rows] int32: the sequence of each row
    positions: Tensor  # [rows] int64: each row's index in its sequence, cached tokens included
    max_rows: int  # the most rows that one sequence has in this batch
    pages: Tensor  # [sequences, context] int32: the key-value slot of each position
    written: Tensor  # [rows] int64: the key-value slot that each row fills
    states: Tensor  # [sequences] int32: the slot of the recurrent state; -1 starts from zero and keeps nothing
    snapshots: Tensor  # [sequences] int32: a slot for the state after some of the rows
    snapshot_rows: Tensor  # [sequences] int32: after how many new rows that slot is written; 0 for never
    host_starts: Tensor | None = None  # the trainer's copy of `starts`, to read without waiting for the device
    keeps_state: bool = True  # if not, `states` are only read, and a snapshot may go to a sequence's own slot
    is_decode: bool = False  # every sequence has one row and a slot, keeps its state and takes no snapshot
    # Each recurrent layer appends a function that runs its rows again. Speculation calls it for the accepted rows.
    replays: list[Callable[["Sequences"], Tensor]] | None = None
    tree: "Tree | None" = None  # in the trainer, if the sequences are branches that continue one another
    # [rows, 3] int64: added to `positions`, they give the rotary embedding each row's time, height and width.
    rotary_offsets: Tensor | None = None

    @classmethod
    def whole(cls, lengths: Sequence[int], device: torch.device) -> "Sequences":
        """Describe complete sequences laid end to end, as in the trainer. Row i has the key-value slot i."""
        starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        owners = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.int32))
        rows = torch.arange(len(owners))
        no_slots = torch.full((len(lengths),), -1, dtype=torch.int32, device=device)
        return cls(
            starts=starts.to(device),
            owners=owners.to(device),
            positions=(rows - starts[owners]).to(device),
            max_rows=max(lengths),
            pages=starts[:-1, None].to(device) + torch.arange(max(lengths), dtype=torch.int32, device=device),
            written=rows.to(device),
            states=no_slots,
            snapshots=no_slots,
            snapshot_rows=torch.zeros_like(no_slots),
            host_starts=starts,
        )

    def lengths(self) -> list[int]:
        """The number of rows in each sequence. This waits for the device, so no forward kernel on a GPU calls it."""
        return self.starts.diff().tolist()


@dataclass(frozen=True, eq=False)
class Tree:
    """How the sequences of a batch continue one another, so that a prefix of several samples is computed once.

    Each sequence is a branch. The shared branches come first, level by level, and the last level has the end of every
    sample. Within a level they are in the samples' order, so the descendants of a branch there are consecutive rows.
    The `pages` of a branch are the rows of the first sample that passes through it.
    """

    levels: Sequence[Sequences]  # each as a batch of its own, in which a state's slot is its branch's index
    relatives: Tensor  # [branches, levels, 2] int32: the span of a branch's ancestor, itself or its descendants
    host_relatives: Sequence[Sequence[RowSpan]]

    @property
    def num_shared(self) -> int:
        return len(self.relatives) - len(self.levels[-1].states)

    def by_level(self, *tensors: Tensor) -> Iterator[tuple[Sequences, tuple[Tensor, ...]]]:
        """Yield each level with its rows of the tensors."""
        sizes = [len(level.positions) for level in self.levels]
        pieces = zip(*(tensor.split(sizes) for tensor in tensors), strict=True)
        return zip(self.levels, pieces, strict=True)

    def lineages(self) -> Iterator[tuple[Sequence[RowSpan], RowSpan]]:
        """Yield for each branch the spans of its ancestors, and its own."""
        depths = [depth for depth, level in enumerate(self.levels) for _ in range(len(level.states))]
        for depth, spans in zip(depths, self.host_relatives, strict=True):
            yield [(first, end) for first, end in spans[:depth] if first < end], spans[depth]


@dataclass(frozen=True)
class DeltaPass:
    """The delta rule, run again in a form that has a backward pass. Its states have a layout of the back end's own.

    `backward` is called once, with the gradients of the output and of `final_states`. It returns those of `qkv`,
    `log_decay` and `beta`, and then that of the initial states if there were any.
    """

    final_states: Tensor | None
    backward: Callable[[Tensor, Tensor | None], list[Tensor]]


@dataclass(frozen=True)
class Heads:
    """The layout of a fused query-key-value row. Per key-value group: its queries, their gates, the key, the value."""

    num_groups: int  # the number of key-value heads
    per_group: int  # the number of query heads for each of them
    dim: int
    gated: bool

    @property
    def num_query_heads(self) -> int:
        return self.num_groups * self.per_group

    @property
    def sections(self) -> list[int]:
        """The number of query, gate, key and value heads in one group."""
        return [self.per_group, self.per_group * self.gated, 1, 1]


@dataclass(frozen=True)
class Rotation:
    """What happens to a fused row before attention.

    It gets an optional bias. Then its queries and keys get an optional RMS norm, and the rotary embedding.
    """

    frequencies: Tensor  # [rotated channels / 2] fp32
    query_gain: Tensor | None  # [dim] fp32
    key_gain: Tensor | None
    eps: float
    bias: Tensor | None = None  # [the fused row's width] fp32
    scale: float = 1.0  # of the rotated channels
    # The frequencies take turns among time, height and width. When an axis has had this many, time takes its turns.
    mrope_section: tuple[int, int, int] | None = None

    def positions(self, sequences: Sequences) -> Tensor:
        """Each row's position for each frequency, as [rows, frequencies]."""
        num_frequencies = len(self.frequencies)
        positions = sequences.positions[:, None].expand(-1, num_frequencies)
        if sequences.rotary_offsets is None:
            return positions
        section = self.mrope_section
        assert section is not None
        axes = [index % 3 if index // 3 < section[index % 3] else 0 for index in range(num_frequencies)]
        return positions + sequences.rotary_offsets[:, axes]


@dataclass(frozen=True)
class Routes:
    """The (row, expert) pairs of a batch, sorted by expert on the device.

    Pair `row * top_k + j` is a row's j-th choice.
    """

    order: Tensor  # [pairs] int64: the pairs, expert by expert
    starts: Tensor  # [experts + 1] int64: where each expert's pairs begin in `order`

    @property
    def num_experts(self) -> int:
        return len(self.starts) - 1
