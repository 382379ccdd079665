import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.kernels.backend import for_device
from lockstep.rl.kernels.weights import MAX_FP8_SCALE, Fp8, Int4
from tests.dry_card import DRY, dry_card
from tests.rl.kernels.support import RANDOM_PACKED, noise, product, relative_error


@pytest.mark.parametrize(("rows", "outputs", "inputs", "rank"), [(1, 7, 40, 3), (70, 336, 576, 8), (600, 528, 256, 96)])
def test_product_with_low_rank_term_and_scale_matches_fp64(device, rows, outputs, inputs, rank):
    x = noise(device, rows, inputs)
    w = noise(device, outputs, inputs, seed=1)
    h = noise(device, rows, rank, seed=2)
    b = noise(device, outputs, rank, seed=3)
    scale = noise(device, outputs, seed=4, dtype=torch.float32)
    wanted = (x.double() @ w.double().T + h.double() @ b.double().T) * scale
    assert relative_error(product(x, w, (h, b), scale=scale), wanted) < 1e-5


@given(first=st.integers(0, 299), count=st.sampled_from([1, 2, 15, 16, 17, 64, 65, 257, 300]))
def test_a_row_keeps_its_bits_in_any_batch(device, first, count):
    x = noise(device, 600, 768)
    w = noise(device, 320, 768, seed=1)
    h = noise(device, 600, 48, seed=2)
    b = noise(device, 320, 48, seed=3)
    rows = slice(first, first + count)
    assert torch.equal(product(x[rows], w, (h[rows], b)), product(x, w, (h, b))[rows])


def test_an_output_keeps_its_bits_when_the_weight_is_sharded(device):
    x = noise(device, 33, 768)
    w = noise(device, 1024, 768, seed=1)
    assert torch.equal(torch.cat([product(x, shard) for shard in w.chunk(8)], 1), product(x, w))


def test_only_the_given_columns_are_written(device):
    x = noise(device, 5, 64)
    w = noise(device, 16, 64, seed=1)
    out = torch.zeros(5, 48, dtype=torch.bfloat16, device=device)
    for_device(device).matmul(x, w, out[:, 16:32])
    assert torch.equal(out[:, 16:32], product(x, w).bfloat16())
    assert not out[:, :16].any() and not out[:, 32:].any()


@pytest.mark.parametrize(
    ("bits", "group_size", "dtype"),
    [(4, 32, torch.bfloat16), (4, 128, torch.float16), (8, 128, torch.bfloat16), (8, 1024, torch.float32)],
)
def test_packed_and_expanded_weights_give_the_same_bits(device, bits, group_size, dtype):
    packed, (codes, scales, zeros) = RANDOM_PACKED[bits](device, 1040, 1024, group_size, dtype)
    wanted = (codes.double().unflatten(1, (-1, group_size)) - zeros[..., None]) * scales.double()[..., None]
    expanded = for_device(device).expand(packed)
    assert torch.equal(expanded.cpu(), wanted.flatten(1).bfloat16())
    for rows in (1, 16, 100, 300):
        x = noise(device, rows, 1024)
        low_rank = (noise(device, rows, 32, seed=2), noise(device, 1040, 32, seed=3))
        assert torch.equal(product(x, packed, low_rank), product(x, expanded, low_rank))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_code_is_rounded_once_under_every_16_bit_scale(device, dtype):
    patterns = torch.arange(-(2**15), 2**15).to(torch.int16)
    scales = patterns.view(torch.bfloat16 if dtype == torch.bfloat16 else torch.float16).to(dtype)
    scales = scales[scales.abs() < 1e30][:, None].repeat(1, 4)
    codes = (torch.arange(128) % 16).repeat(len(scales), 1)
    zeros = torch.tensor([0, 5, 8, 15]).repeat(len(scales), 1)
    wanted = (codes.unflatten(1, (4, -1)) - zeros[..., None]) * scales.float()[..., None]
    packed = Int4.pack(codes.to(device), scales.to(device), zeros.to(device))
    assert torch.equal(for_device(device).expand(packed).cpu(), wanted.flatten(1).bfloat16())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_every_fp8_code_has_its_value_under_any_scale(device, dtype):
    patterns = torch.arange(-(2**15), 2**15, 7).to(torch.int16)
    scales = patterns.view(torch.float16 if dtype == torch.float16 else torch.bfloat16).to(dtype) * 1.001
    scales = scales[(scales.abs() < MAX_FP8_SCALE) & (scales.float().abs() > 1e-30)][:, None]
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    codes = torch.cat([values, values.roll(64)]).to(torch.float8_e4m3fn).repeat(len(scales), 1)
    wanted = (codes.float() * scales.float()).bfloat16()
    packed = Fp8.pack(codes.to(device), scales.to(device))
    assert torch.equal(for_device(device).expand(packed).cpu(), wanted)
    picks = torch.eye(512, dtype=torch.bfloat16, device=device)[::3]
    assert torch.equal(product(picks, packed).cpu().T, wanted[:, ::3].float())


def test_the_cpu_sums_in_index_order_with_any_number_of_threads():
    x = noise("cpu", 64, 512)
    w = noise("cpu", 1024, 512, seed=1)
    wanted = torch.zeros(64, 1024)
    for k in range(512):
        wanted += x[:, k, None].float() * w[:, k].float()
    before = torch.get_num_threads()
    try:
        for num_threads in (1, 2, 3):
            torch.set_num_threads(num_threads)
            assert torch.equal(product(x, w), wanted)
    finally:
        torch.set_num_threads(before)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_every_tile_that_can_be_chosen_gives_the_same_bits(bits):
    from lockstep.rl.kernels.gpu import tiles as tables

    packed = bits < 16
    small = tables.PACKED_IN_SMALL_MEMORY if packed else tables.DENSE_IN_SMALL_MEMORY
    tiles = set(small.values())
    for allows_loader in (False, True):
        tiles |= set(tables.product_table_for(bits, torch.device("cuda"), allows_loader).values())
    weight, _ = RANDOM_PACKED[min(bits, 8)]("cuda", 2560, 9216, 128)
    dense = for_device(torch.device("cuda")).expand(weight)
    x = noise("cuda", 300, 9216)
    low_rank = noise("cuda", 300, 96, seed=2), noise("cuda", 2560, 96, seed=3)
    wanted = product(x, dense, low_rank)
    assert [
        t for t in tiles if not torch.equal(product(x, weight if packed else dense, low_rank, tile=t), wanted)
    ] == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "outputs"), [(1, 300), (5, 4100), (17, 300), (40, 24), (40, 56), (40, 4100), (1100, 300)]
)
def test_the_copy_engine_changes_no_bit_at_a_tiles_edges_and_leaves_unaligned_rows_alone(rows, outputs):
    from lockstep.rl.kernels.gpu.tiles import product_tile_for

    x = noise("cuda", rows, 2560)
    w = noise("cuda", outputs, 2560, seed=1)
    low_rank = noise("cuda", rows, 16, seed=2), noise("cuda", outputs, 16, seed=3)
    tile = product_tile_for(rows, outputs, 16, x.device)
    if not tile.tma:
        pytest.skip("needs a card with large shared memory")
    wanted = product(x, w, low_rank, tile=tile._replace(tma=False))
    shifted = x.new_empty(x.numel() + 4)[4:].view_as(x)
    assert torch.equal(product(x, w, low_rank), wanted)
    assert torch.equal(product(shifted.copy_(x), w, low_rank), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "rank", "bits", "group_size"),
    [
        (3, 8200, 384, 0, 4, 128),
        (50, 8200, 1024, 400, 4, 32),
        (200, 72, 1280, 48, 4, 64),
        (3, 8200, 384, 0, 8, 384),
        (200, 72, 1280, 48, 8, 64),
        (1100, 4104, 200, 80, 16, 0),
        (4100, 1032, 1024, 0, 16, 0),
    ],
)
def test_hoppers_own_kernels_equal_the_others_at_every_edge(rows, outputs, inputs, rank, bits, group_size, dtype):
    from lockstep.rl.kernels.gpu import matmul
    from lockstep.rl.kernels.gpu.tiles import product_tile_for

    x = noise("cuda", rows, inputs)
    if not product_tile_for(rows, outputs, bits, x.device, allows_loader=True).has_loader:
        pytest.skip("needs Hopper")
    weight = noise("cuda", outputs, inputs, seed=1)
    if bits < 16:
        weight, _ = RANDOM_PACKED[bits]("cuda", outputs, inputs, group_size)
    low_rank = (noise("cuda", rows, rank, seed=2), noise("cuda", outputs, rank, seed=3)) if rank else None
    got, wanted = x.new_zeros(2, rows + 1, outputs + 32, dtype=dtype)
    matmul(x, weight, got[:-1, 16:-16], low_rank)
    matmul(x, weight, wanted[:-1, 16:-16], low_rank, tile=product_tile_for(rows, outputs, bits, x.device))
    assert wanted.any() and torch.equal(got, wanted)


def test_both_ways_of_loading_compile_for_hopper():
    with dry_card(compiles=True) as launches:
        for inputs in (512, 576):
            product(*(torch.empty(rows, inputs, dtype=torch.bfloat16, device=DRY) for rows in (8, 4100)))
    assert [launch.arguments["TMA"] for launch in launches] == [True, False]
