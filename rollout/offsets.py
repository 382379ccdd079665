"""The rotary offsets of the rows that requests decode. Text after an image lags behind its index in the sequence."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.vision.layout import NUM_AXES


class DecodeOffsets:
    """CUDA graphs read its buffers, which hold zeros and cost no launch until the first request with an image."""

    def __init__(self, num_slots: int, device: torch.device, can_see: bool) -> None:
        self._by_slot = torch.zeros(num_slots, NUM_AXES, dtype=torch.int64, device=device)
        self._buffers: dict[int, Tensor] = {}  # [requests, rows, 3], by the rows that a request has in a pass
        self._is_in_graphs = can_see and device.type == "cuda"
        self.is_used = False
        self.reserve(1)

    def reserve(self, num_rows: int) -> None:
        """Make the buffer for passes with so many rows for each request. That must come before their graphs."""
        self._buffers[num_rows] = self._by_slot.new_zeros(len(self._by_slot), num_rows, NUM_AXES)

    def store(self, slots: Tensor, offsets: Sequence[np.ndarray]) -> None:
        """Record the offsets of all that these requests will draw."""
        self.is_used = True
        self._by_slot[slots] = torch.from_numpy(np.stack(offsets)).to(self._by_slot.device)

    def clear(self, slots: Tensor) -> None:
        if self.is_used:
            self._by_slot.index_fill_(0, slots.long(), 0)

    def gather(self, slots: Tensor) -> None:
        """Fill the buffers for the next pass, which has these requests."""
        if self.is_used:
            offsets = self._by_slot.index_select(0, slots)
            for buffer in self._buffers.values():
                buffer[: len(slots)] = offsets[:, None]

    def rows(self, num_requests: int, num_rows: int = 1) -> Tensor | None:
        """Return the `rotary_offsets` of that pass. This runs inside the graph, and launches nothing."""
        if not (self.is_used or self._is_in_graphs):
            return None
        return self._buffers[num_rows][:num_requests].view(-1, NUM_AXES)
