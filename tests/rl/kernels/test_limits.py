"""Every kernel that a run launches fits every supported card. The launches come from the real layers on a dry card.

That shows that a kernel fits a GPU, not that it is exact there.

The whole sweep takes about 45 minutes, and prints its size and each card's worst case:
`pytest -m slow -s tests/rl/kernels/test_limits.py`.
"""

import pkgutil
import re
from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import product

import pytest
import torch
from triton.runtime import JITFunction

from lockstep.rl.kernels import gpu
from lockstep.rl.kernels.gpu import backward, tiles
from lockstep.rl.kernels.gpu.packed import WeightArguments
from lockstep.rl.kernels.weights import Fp8, Int4
from lockstep.rl.model.geometry import read_geometry
from tests.dry_card import A10, A100, B200, CARDS, DRY, H200, L40S, RTX_5090, dry_card
from tests.rl.kernels.dry_runs import GEOMETRIES, Run, launches_of
from tests.rl.kernels.resources import allocate, assemble, specialization

LARGEST_RUNS = [
    Run("Qwen3.5-27B", rank=128),
    Run("Qwen3.5-27B", rank=128, group_size=128),
    Run("Qwen3.5-27B", rank=128, group_size=128, scale_dtype=torch.bfloat16, record=Fp8),
    Run("Qwen3.5-122B-A10B", rank=128),
    Run("Qwen3.5-122B-A10B", rank=128, group_size=128, scale_dtype=torch.float32, record=Fp8),
    Run("Qwen3.5-122B-A10B", rank=128, group_size=128),
    Run("Qwen3-8B", rank=32),  # some tiles are only for the `A` of a narrow adapter
]
SLOW_CARDS = [pytest.param(card, marks=pytest.mark.slow) for card in (A10, RTX_5090)]
ADAPTER_ARGUMENTS = {"h", "b", "out_scale", "X_IS_READY"}


def all_runs():
    """Every model at every rank in bf16 and int4, and at two ranks in other int4 forms, in FP8 and tensor-parallel."""
    for model, rank, group_size in product(GEOMETRIES, (0, 8, 16, 32, 64, 128), (0, 128)):
        yield Run(model, rank, group_size)
    for model, rank in product(GEOMETRIES, (32, 128)):
        yield Run(model, rank, group_size=32, scale_dtype=torch.bfloat16)
        yield Run(model, rank, group_size=64)
        for scale_dtype in (torch.bfloat16, torch.float32):
            yield Run(model, rank, group_size=128, scale_dtype=scale_dtype, record=Fp8)
        if model.startswith("Qwen3.5"):
            for tp, group_size in product((2, 4, 8), (0, 128)):
                yield Run(model, rank, group_size, tp=tp)


def distinct(launches, card):
    """One launch for each kernel that Triton would compile.

    A product's `K` only counts the steps of its loop. Loops too long for the pipeline to hold at once are taken as one
    if they end on the same part of a step.
    """
    found = {}
    for launch in launches:
        compiled_in = specialization(launch, card)
        if launch.name in ("_matmul", "_grouped_matmul"):
            num_steps, rest = divmod(launch.arguments["K"], launch.arguments["BLOCK_K"])
            compiled_in["K"] = (min(num_steps, launch.options["num_stages"] + 1), rest)
        found.setdefault((launch.kernel, str(compiled_in), str(launch.options)), launch)
    return list(found.values())


def one_per_tile(launches):
    """For each kernel, tile and branch of the kernel's code, the launch with the widest adapter."""
    found = {}
    for launch in sorted(launches, key=lambda launch: launch.arguments.get("RANK", 0), reverse=True):
        form = {
            name: value
            for name, value in launch.arguments.items()
            if re.fullmatch("B[A-Z]|BLOCKS|STAGES", name) or value is None or isinstance(value, bool)
            if name not in ADAPTER_ARGUMENTS
        }
        form["blocks"] = [getattr(value, "block_shape", None) for value in launch.arguments.values()]
        found.setdefault((launch.kernel, str(form), str(launch.options)), launch)
    return list(found.values())


@cache
def largest_launches(card):
    return distinct(launches_of(LARGEST_RUNS, card, with_fla=False), card)


def has_stages(launch):
    return "num_stages" in launch.options or "STAGES" in launch.arguments


def closest_to_limits(card):
    """The kernels with stages are those that keep whole tiles in shared or tensor memory."""
    return one_per_tile(filter(has_stages, largest_launches(card)))


def describe(launch):
    constants = {name: value for name, value in launch.arguments.items() if name.isupper()}
    return f"{launch.name} {constants} {launch.options}"


def misfits(needs_by_launch, card):
    return [
        f"{describe(launch)}: {excess}" for launch, needs in needs_by_launch.items() for excess in needs.beyond(card)
    ]


# The L40S stands for the other cards with little shared memory.
@pytest.mark.parametrize("card", [A100, L40S, H200, B200, *SLOW_CARDS], ids=str)
def test_the_launches_closest_to_a_limit_fit_the_card(card):
    needs = {launch: allocate(launch, card) for launch in closest_to_limits(card)}
    assert needs
    assert misfits(needs, card) == []


@pytest.mark.slow
@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize("card", CARDS, ids=str)
def test_every_launch_of_every_run_fits_the_card(card):
    launches = distinct(launches_of(all_runs(), card, with_fla=True), card)
    needs = {launch: allocate(launch, card) for launch in launches}
    assembled = one_per_tile(launches)
    print(f"\n{card}: {len(launches)} kernels, of which {len(assembled)} are compiled to the binary")
    assert misfits(needs, card) == []

    uses_fla = any(launch.kernel.__module__.startswith("fla.") for launch in launches)
    assert uses_fla == (card.major <= H200.major)

    quick = [allocate(launch, card) for launch in closest_to_limits(card)]
    for resource in ("shared_memory", "tensor_memory_columns", "registers"):
        amounts = {launch: getattr(needs[launch], resource) for launch in launches}
        worst = max(launches, key=amounts.get)
        print(f"  most {resource}: {amounts[worst]} in {describe(worst)}")
        assert max(getattr(one, resource) for one in quick) == amounts[worst], "the default test misses the worst case"

    for launch in assembled:
        assert assemble(launch, card) == needs[launch], describe(launch)


def with_callees(kernel):
    """The kernel, and the Triton functions that it names, directly or through others."""
    found = [kernel]
    for caller in found:
        for name in caller.fn.__code__.co_names:
            callee = caller.fn.__globals__.get(name)
            if isinstance(callee, JITFunction) and callee not in found:
                found.append(callee)
    return set(found)


def test_the_dry_runs_reach_every_kernel():
    defined = set()
    for about in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}."):
        defined |= {value for value in vars(import_module(about.name)).values() if isinstance(value, JITFunction)}
    reached = set()
    for card in CARDS:
        for launch in largest_launches(card):
            reached |= with_callees(launch.kernel)
    assert reached == defined


def bits_of(launch):
    """The size of a weight in a product."""
    return WeightArguments(None, launch.arguments.get("scales"), launch.arguments.get("zeros")).bits


def tile_of(launch):
    """The tile that a product was launched with."""
    arguments = launch.arguments
    num_warps = launch.options["num_warps"]
    if launch.name == "_matmul":
        shape = [arguments[name] for name in ("BLOCK_M", "BLOCK_N", "BLOCK_K")]
        return tiles.Tile(*shape, num_warps, launch.options["num_stages"], tma=arguments["TMA"])
    num_rows, block_inputs = arguments["x"].block_shape
    shape = [num_rows, arguments["w"].block_shape[0], block_inputs * arguments.get("BLOCKS", 1)]
    return tiles.Tile(*shape, num_warps, arguments["STAGES"], registers=launch.options["maxnreg"])


@pytest.mark.parametrize("card", CARDS, ids=str)
@pytest.mark.parametrize("bits", [16, 8, 4])
def test_the_dry_runs_reach_every_tile_of_the_cards_table(card, bits):
    launched = set()
    for launch in largest_launches(card):
        is_product = launch.name in ("_matmul", "_streaming_matmul", "_persistent_matmul")
        if is_product and bits_of(launch) == bits:
            launched.add(tile_of(launch))
    with dry_card(card=card):
        assert launched >= set(tiles.product_table_for(bits, DRY, allows_loader=True).values())


@pytest.mark.slow
def test_fla_offers_the_configurations_that_are_fastest_on_hopper():
    launches = {launch.name: launch for launch in launches_of([Run("Qwen3.5-4B", rank=0)], H200, with_fla=True)}
    for name, config in backward.FASTEST_ON_HOPPER.items():
        assert config.all_kwargs().items() <= (launches[name].arguments | launches[name].options).items(), name


def test_the_dry_runs_have_the_published_sizes(real):
    for name in (name for name in GEOMETRIES if name.startswith("Qwen3.5")):
        own = GEOMETRIES[name]
        published = read_geometry(min((real / "configs").glob(f"{name}*")))
        for size in ("vocab_size", "hidden_size", "mlp_size", "experts", "heads", "delta"):
            assert getattr(own, size) == getattr(published, size), (name, size)


def product_launch(card, tile, packed=False):
    x = torch.empty(256, 1024, dtype=torch.bfloat16, device=DRY)
    weight = x.new_empty(512, 1024)
    if packed:
        weight = Int4.pack(weight, scales=weight[:, :8], zeros=weight[:, :8])
    with dry_card(card=card) as launches:
        gpu.matmul(x, weight, x.new_empty(256, 512), tile=tile)
    return launches[0]


@pytest.mark.parametrize(
    ("card", "tile", "packed", "excess"),
    [
        (B200, tiles.Tile(128, 128, 128, 8, 3), True, "544 tensor-memory columns of 512"),
        (L40S, tiles.Tile(64, 64, 128, 4, 6), False, "163840 bytes of shared memory of 101376"),
        (H200, tiles.Tile(64, 64, 64, 16, 2), False, "130560 registers of 65536"),
    ],
    ids=["tensor-memory", "shared-memory", "registers"],
)
def test_a_tile_that_is_too_large_is_noticed(card, tile, packed, excess):
    assert allocate(product_launch(card, tile, packed), card).beyond(card) == [excess]


def test_a_feature_that_the_card_lacks_is_noticed():
    needs = allocate(product_launch(H200, tiles.Tile(64, 64, 64, 4, 2, tma=True)), H200)
    ampere = replace(H200, major=8)
    assert needs.beyond(ampere) == ["griddepcontrol", "launch_pdl", "ttng.async_tma", "ttng.warp_group_dot"]


def test_stopping_after_allocation_gives_the_figures_of_the_binary():
    launch = product_launch(B200, tiles.Tile(64, 64, 64, 4, 2))
    needs = allocate(launch, B200)
    assert needs.shared_memory > 0
    assert needs.tensor_memory_columns > 0
    assert needs == assemble(launch, B200)
