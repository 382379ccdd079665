"""Each rank's share of the real 35B-A3B shapes, by value."""

import json

import pytest
import torch

from benchmarks.comparison.workload import Model
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.names import NameTable, factor_name
from lockstep.rl.model.projection import Projection
from lockstep.rl.model.sharding import rank_geometry, shards_of, take_shard

GEOMETRY = parse_geometry(json.loads(json.dumps(Model(None, "moe", 4, None).config)))
NAMES = NameTable(GEOMETRY)
QKV = "decoder.layers.3.self_attention.linear_qkv"
IN_PROJ = "decoder.layers.0.self_attention.in_proj"


def served_rows(key, tp, rank):
    """Row i of the modules' B, laid end to end, is filled with i. What the rank then has, module by module."""
    whole = NAMES.trunk[key]
    own = NameTable(rank_geometry(GEOMETRY, tp, 1)).trunk[key]
    adapter = AdapterSpec.for_targets(NAMES, list(whole.parts), 2, 2)
    first = 0
    tensors = adapter.fresh(0)
    for module, (count, _) in whole.parts.items():
        rows = torch.arange(first, first + count)
        first += count
        tensors[factor_name(module, "lora_B")] = torch.stack([rows // 128, rows % 128], 1).float()  # exact in bf16
    weight = torch.empty(sum(shape[0] for shape in own.parts.values()), GEOMETRY.hidden_size, device="meta")
    projection = Projection(own, [weight], adapter, shards_of(whole, own, rank, tp), torch.device("cpu"))
    projection.load_adapter(tensors)
    views = projection.views(projection.a, projection.b)
    assert all(torch.equal(views[name], t.bfloat16()) for name, t in tensors.items() if "lora_A" in name)
    return [
        (view.reshape(-1, 2).long() @ torch.tensor([128, 1])).tolist() for name, view in views.items() if "_B" in name
    ]


def span(first, count):
    return list(range(first, first + count))


@pytest.mark.parametrize(("tp", "num_rows"), [(1, 9216), (2, 4608), (4, 2560), (8, 1536)])
def test_every_rank_has_its_queries_and_their_whole_key_and_value(tp, num_rows):
    for rank in range(tp):
        q, k, v = served_rows(QKV, tp, rank)
        head, width = (0, 512) if tp == 1 else (256 * (rank >= tp // 2), 256)
        assert (q, k, v) == (span(rank * 8192 // tp, 8192 // tp), span(8192 + head, width), span(8704 + head, width))
        assert len(q + k + v) == num_rows


def test_the_last_of_four_ranks_keeps_its_values_adapter():
    assert served_rows(QKV, 4, 3) == [span(6144, 2048), span(8448, 256), span(8960, 256)]


@pytest.mark.parametrize("rank", [0, 1])
def test_gated_deltanet_is_cut_section_by_section(rank):
    starts = (0, 2048, 4096, 8192, 12288, 12320)
    halves = (1024, 1024, 2048, 2048, 16, 16)
    wanted = [row for start, half in zip(starts, halves, strict=True) for row in span(start + rank * half, half)]
    assert [row for module in served_rows(IN_PROJ, 2, rank) for row in module] == wanted
    key = "decoder.layers.0.self_attention.conv1d.weight"
    (cut,) = shards_of(NAMES.trunk[key], NameTable(rank_geometry(GEOMETRY, 2, 1)).trunk[key], rank, 2).values()
    assert take_shard(cut, torch.arange(8192)).tolist() == wanted[:4096]
