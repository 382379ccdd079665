"""Describes SGLang's batches to our kernels. It takes the place of an attention backend, and computes nothing."""

from dataclasses import replace
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.geometry import Geometry
from lockstep.rl.model.layers import Pools


class BatchReader(AttentionBackend):
    """The overlap scheduler may edit its tables while a graph replays, so a graph reads copies taken before it."""

    def __init__(self, runner: Any, geometry: Geometry) -> None:
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.is_hybrid = geometry.delta is not None
        self.device = self.req_to_token_pool.req_to_token.device
        self.snapshot_grid = runner.server_args.mamba_cache_chunk_size
        self.pools = [self._pools(geometry, layer) for layer in range(geometry.num_layers)]
        self.graph_tables: tuple[Tensor, Tensor] | None = None
        self.tables: tuple[Tensor, Tensor]

    def _pools(self, g: Geometry, layer: int) -> Pools:
        if g.is_attention(layer):
            pools = self.token_to_kv_pool.get_kv_buffer(layer)
            expected = [(torch.bfloat16, (g.heads.num_groups, g.heads.dim))] * 2
        else:
            assert g.delta is not None
            cache = self.req_to_token_pool.mamba2_layer_cache(layer)
            d = g.delta
            pools = cache.conv[0], cache.temporal
            state = d.num_value_heads, d.value_dim, d.key_dim
            expected = [(torch.bfloat16, (d.conv_channels, d.conv_width - 1)), (torch.float32, state)]  # type: ignore[list-item]
        found = [(pool.dtype, tuple(pool.shape[1:])) for pool in pools if pool.is_contiguous()]
        assert found == expected, f"SGLang's cache for layer {layer} is {found}, not {expected}"
        return pools

    def _read_tables(self, batch: ForwardBatch) -> tuple[Tensor, Tensor]:
        """Each request's key-value slots and its state slot. Rows that pad a graph use slot 0, which is nobody's."""
        requests = batch.req_pool_indices
        pool = self.req_to_token_pool
        pages = pool.req_to_token[:, : int(batch.seq_lens_cpu.max())].index_select(0, requests)
        return pages, pool.get_mamba_indices(requests) if self.is_hybrid else pages.new_zeros(len(requests))

    def init_forward_metadata(self, batch: ForwardBatch) -> None:
        self.tables = self._read_tables(batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        table = self.req_to_token_pool.req_to_token
        self.graph_tables = table.new_zeros(max_bs, table.shape[1]), table.new_zeros(max_bs)

    def init_forward_metadata_out_graph(self, batch: ForwardBatch, in_capture: bool = False) -> None:
        assert self.graph_tables is not None
        pages, states = self._read_tables(batch)
        self.tables = self.graph_tables[0][: len(states)], self.graph_tables[1][: len(states)]
        self.tables[0][:, : pages.shape[1]] = pages
        self.tables[1].copy_(states)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def sequences(self, batch: ForwardBatch) -> Sequences:
        """Runs inside the graph, when there is one."""
        pages, states = self.tables
        is_decode = batch.forward_mode.is_decode()
        starts = torch.arange(len(states) + 1, dtype=torch.int32, device=self.device)
        owners = starts[:-1]
        max_rows = 1
        if not is_decode:
            owners = owners.repeat_interleave(batch.extend_seq_lens, output_size=len(batch.positions))
            starts = torch.nn.functional.pad(batch.extend_seq_lens.cumsum(0), (1, 0)).int()
            max_rows = max(batch.extend_seq_lens_cpu)
        positions = batch.positions.long()
        written = batch.out_cache_loc.long()
        never = torch.zeros_like(states)
        sequences = Sequences(starts, owners, positions, max_rows, pages, written, states, never, never)
        if batch.mamba_track_mask is None:
            return sequences

        # The prefix cache trusts the model to leave these states behind. If it does not, later hits are silently wrong.
        rows = batch.mamba_track_mask.int()
        if not is_decode:
            rows = rows * (
                (batch.mamba_track_seqlens - batch.extend_prefix_lens) // self.snapshot_grid * self.snapshot_grid
            )
        return replace(sequences, snapshots=batch.mamba_track_indices.int(), snapshot_rows=rows.int())
