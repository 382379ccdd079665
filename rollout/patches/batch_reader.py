"""Describes SGLang's batches to our kernels. It takes the place of an attention backend, and computes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from lockstep.rl.encoding.inputs import ImageInputs, Window
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.embedding import ImageRows
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.layers import Pools
from lockstep.rl.vision.layout import rotary_offsets
from lockstep.rollout.offsets import DecodeOffsets

SNAPSHOT_SLOT = 0  # it belongs to no request, and only a decode step pads its batch with it


class SlotTables(NamedTuple):
    pages: Tensor  # [requests, positions]: the key-value slot of each position
    states: Tensor  # [requests]: the slot of the recurrent state


class BatchReader(AttentionBackend):
    """Reads each batch's cache slots from SGLang's tables.

    The overlap scheduler may edit those tables while a graph replays, so a graph reads copies taken before it.
    """

    def __init__(self, runner: Any, geometry: Geometry) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.is_hybrid = geometry.delta is not None
        self.device = self.req_to_token_pool.req_to_token.device
        self.pools = [self._layer_pools(geometry, layer) for layer in range(geometry.num_layers)]
        assert all(runner.model.caches.holds(pool) for pools in self.pools for pool in pools)
        self.graph_tables: SlotTables | None = None  # the buffers that CUDA graphs read
        self.snapshot: tuple[int, int] | None = None  # a request of the next prefill, and a number of its rows
        self.tables: SlotTables  # of the present batch
        num_slots = len(self.req_to_token_pool.req_to_token)
        self.decode_offsets = DecodeOffsets(num_slots, self.device, can_see=geometry.mrope_section is not None)
        self.prefill_offsets: Tensor | None = None  # these two only within `showing_images`
        self.images: ImageRows | None = None

    @contextmanager
    def showing_images(self, batch: ScheduleBatch) -> Iterator[None]:
        """Describe the images of a prefill, and record where its requests' rotary positions go on."""
        if not any(request.image_spans for request in batch.reqs):
            self.decode_offsets.clear(batch.req_pool_indices)
            yield
            return
        windows = []
        after_prompts = []
        num_rows = 0
        for request in batch.reqs:
            start = len(request.prefix_indices)
            rows = num_rows + np.arange(request.extend_range.end - start)
            windows.append(Window(request.image_spans, start, rows))
            length = len(request.origin_input_ids)
            after_prompts.append(rotary_offsets(request.image_spans, length, length + 1)[0])
            num_rows += len(rows)
        inputs = ImageInputs.of(windows, num_rows)
        self.decode_offsets.store(batch.req_pool_indices, after_prompts)
        self.prefill_offsets = inputs.offsets_on(self.device)
        self.images = inputs.rows_on(self.device)
        yield
        self.prefill_offsets = None
        self.images = None

    def init_forward_metadata(self, batch: ForwardBatch) -> None:
        self.tables = self._read_tables(batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        page_table = self.req_to_token_pool.req_to_token
        self.graph_tables = SlotTables(
            pages=page_table.new_zeros(max_bs, page_table.shape[1]),
            states=page_table.new_zeros(max_bs),
        )

    def init_forward_metadata_out_graph(self, batch: ForwardBatch, in_capture: bool = False) -> None:
        assert self.graph_tables is not None
        pages, states = self._read_tables(batch)
        num_requests, max_length = pages.shape
        self.tables = SlotTables(self.graph_tables.pages[:num_requests], self.graph_tables.states[:num_requests])
        self.tables.pages[:, :max_length] = pages
        self.tables.states.copy_(states)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def sequences(self, batch: ForwardBatch) -> Sequences:
        """Describe the batch to the kernels. This runs inside the graph, when there is one."""
        pages, states = self.tables
        is_decode = batch.forward_mode.is_decode()
        starts = torch.arange(len(states) + 1, dtype=torch.int32, device=self.device)
        owners = starts[:-1]
        max_rows = 1
        if not is_decode:
            owners = owners.repeat_interleave(batch.extend_seq_lens, output_size=len(batch.positions))
            starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0)).int()
            max_rows = max(batch.extend_seq_lens_cpu)
        snapshot_rows = torch.zeros_like(states)
        if self.snapshot and not is_decode:
            request, num_rows = self.snapshot
            snapshot_rows[request] = num_rows
        return Sequences(
            starts=starts,
            owners=owners,
            positions=batch.positions.long(),
            max_rows=max_rows,
            pages=pages,
            written=batch.out_cache_loc.long(),
            states=states,
            snapshots=torch.full_like(states, SNAPSHOT_SLOT),
            snapshot_rows=snapshot_rows,
            is_decode=is_decode,
            rotary_offsets=self.decode_offsets.rows(len(states)) if is_decode else self.prefill_offsets,
        )

    def _layer_pools(self, geometry: Geometry, layer: int) -> Pools:
        """Find SGLang's cache for one layer, and check that it has the layout that the kernels assume."""
        expected: list[tuple[torch.dtype, tuple[int, ...]]]
        if geometry.is_attention(layer):
            pools = self.token_to_kv_pool.get_kv_buffer(layer)
            slot_shape = (geometry.heads.num_groups, geometry.heads.dim)
            expected = [(torch.bfloat16, slot_shape), (torch.bfloat16, slot_shape)]
        else:
            delta = geometry.delta
            assert delta is not None
            cache = self.req_to_token_pool.mamba2_layer_cache(layer)
            pools = (cache.conv[0], cache.temporal)
            history_shape = (delta.conv_channels, delta.conv_width - 1)
            state_shape = (delta.num_value_heads, delta.value_dim, delta.key_dim)
            expected = [(torch.bfloat16, history_shape), (torch.float32, state_shape)]
        found = [(pool.dtype, tuple(pool.shape[1:])) for pool in pools if pool.is_contiguous()]
        assert found == expected, f"SGLang's cache for layer {layer} is {found}, not {expected}"
        return pools

    def _read_tables(self, batch: ForwardBatch) -> SlotTables:
        """Copy the slots of the batch's requests. Rows that pad a graph use slot 0, which belongs to no request."""
        requests = batch.req_pool_indices
        self.decode_offsets.gather(requests)
        pool = self.req_to_token_pool
        max_length = int(batch.seq_lens_cpu.max())
        pages = pool.req_to_token[:, :max_length].index_select(0, requests)
        states = pool.get_mamba_indices(requests) if self.is_hybrid else pages.new_zeros(len(requests))
        return SlotTables(pages, states)
