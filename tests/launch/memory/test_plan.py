"""The memory plan for real geometries, from headers that are made up."""

import json
import re
from dataclasses import replace
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.comparison.workload import Model
from lockstep.launch.memory.plan import plan_memory
from lockstep.launch.memory.planner import Workload
from lockstep.launch.placement import Placement
from lockstep.launch.settings.recipe_files import RECIPES
from lockstep.launch.settings.resolve import parse_settings
from lockstep.rl.config import Config, RolloutConfig, TrainerConfig
from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.run import export_obstacles
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.formats.quantization import FORMATS
from lockstep.rl.formats.synth import KEPT_DENSE
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.units import GIB
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.names import leaf
from lockstep.rl.task.model import PolicyModel
from lockstep.rl.task.teacher import NO_ADAPTER, Teacher
from tests.rl.formats.test_real_listings import imagined, published

PROMPT_TOKENS = 256
OTHER_CARDS = {"L40S": {"flash_processors": 142}, "RTX 5090": {"flash_processors": 170, "has_fla": False}}


def as_synthesized(folder, config, is_int4):
    quantization = {"quantization_config": FORMATS["awq"].config(128, [])} if is_int4 else {}
    (folder / "config.json").write_text(json.dumps(config | quantization))
    return Checkpoint(folder, imagined(folder, lambda module: is_int4 and leaf(module) not in KEPT_DENSE))


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """`checkpoints(has_experts)` is 35B-A3B or 4B, as `lockstep synth --quant awq` writes it."""

    @cache
    def build(has_experts):
        folder = tmp_path_factory.mktemp("geometry")
        model = Model(folder, "moe", 40, None) if has_experts else Model(folder, "dense", 32, None)
        return as_synthesized(folder, model.config, is_int4=True)

    return build


def planned(checkpoint, config, prompt_tokens=PROMPT_TOKENS, with_sampler=True, teacher=None, **device):
    lora = config.lora
    adapter = AdapterSpec.for_targets(checkpoint.names, lora.targets, lora.rank, lora.alpha, form=checkpoint.format)
    if config.mtp.train:
        adapter |= AdapterSpec.for_mtp(checkpoint.names, lora.rank, lora.alpha)
    num_gpus = 8 if config.placement == "separate" else max(config.trainer.num_ranks, config.rollout.tp)
    placement = Placement.choose(config, num_gpus, num_gpus, with_sampler=with_sampler)
    workload = Workload.of(config, prompt_tokens + config.max_new_tokens)
    return plan_memory(config, PolicyModel(checkpoint, adapter, {}, teacher), workload, placement, DeviceInfo(**device))


@given(gib=st.floats(12, 80), tokens=st.integers(16, 8000), staleness=st.integers(0, 1), apart=st.booleans())
def test_the_engines_limits_and_the_estimate_stay_within_the_cap(checkpoints, gib, tokens, staleness, apart):
    placement = "separate" if apart else "shared"
    config = Config(gpu_memory=gib, max_new_tokens=tokens, max_staleness=staleness, placement=placement)
    plan = planned(checkpoints(False), config)
    estimate = plan.estimate
    assert estimate.least <= estimate.peak + 0.1 and estimate.peak <= gib + 0.01
    assert plan.sampler.takes_turns == plan.trainer.takes_turns <= (not staleness and not apart)
    limits = [plan.sampler.limit / GIB, plan.trainer.limit / GIB]
    held = max(limits) if apart or plan.sampler.takes_turns else sum(limits)
    assert estimate.weights - 0.1 + held + (0.85 if apart else 1.7) <= gib


@pytest.mark.parametrize(
    ("has_experts", "tokens", "gib", "measured"),
    [(False, 4000, 15, (14.21, 11.2, 11.1)), (True, 2000, 31, (30.05, 27.4, 27.7))],
    ids=["4B", "35B-A3B"],
)
def test_the_estimate_is_up_to_a_tenth_above_what_an_h200_measured(checkpoints, has_experts, tokens, gib, measured):
    config = Config(gpu_memory=gib, prompts_per_step=16, samples_per_prompt=4, max_new_tokens=tokens - PROMPT_TOKENS)
    estimate = planned(checkpoints(has_experts), config).estimate
    peak, trainer, sampler = measured
    assert peak <= estimate.peak <= 1.1 * peak and estimate.full_length_batch >= 16
    assert trainer <= estimate.trainer and sampler <= estimate.sampler


def test_a_run_that_just_fits_is_not_said_to_need_more_than_it_has(checkpoints):
    least = planned(checkpoints(False), Config(gpu_memory=15)).estimate.least
    estimate = planned(checkpoints(False), Config(gpu_memory=least - 0.01)).estimate
    assert estimate.least == estimate.peak == estimate.available


def test_a_large_gpu_needs_no_turns_no_recompute_and_no_packing(checkpoints):
    plan = planned(checkpoints(False), Config(max_new_tokens=512), available=79 * GIB)
    estimate = plan.estimate
    assert (plan.storage, estimate.takes_turns, estimate.recomputed_layers) == ("auto", False, 0)
    assert (estimate.full_length_batch, estimate.tokens_per_batch) == (64, 10240)


def test_weights_stay_packed_if_expanding_them_would_cost_memory_that_the_work_needs(checkpoints):
    assert planned(checkpoints(False), Config(max_new_tokens=32000), available=79 * GIB).storage == "packed"


def test_the_plan_is_for_the_smaller_of_the_cap_and_the_free_memory(checkpoints):
    model = checkpoints(False)
    assert planned(model, Config(gpu_memory=15), available=80 * GIB) == planned(model, Config(), available=15 * GIB)
    assert planned(model, Config(gpu_memory=80), available=15 * GIB) == planned(model, Config(gpu_memory=15))


def test_a_long_sample_is_offloaded_only_if_recompute_is_not_enough(checkpoints):
    roomy, tight = (planned(checkpoints(True), Config(gpu_memory=gib, max_new_tokens=32000)) for gib in (44, 34))
    assert (roomy.estimate.offloads, tight.estimate.offloads) == (False, True)


@pytest.mark.parametrize("card", OTHER_CARDS)
def test_other_cards_need_more_for_the_backward_pass(checkpoints, card):
    config = Config(gpu_memory=15, max_new_tokens=8000)
    hopper = planned(checkpoints(False), config)
    other = planned(checkpoints(False), config, **OTHER_CARDS[card])
    assert other.estimate.least > hopper.estimate.least + 0.4
    assert other.sampler == hopper.sampler

    too_little = replace(config, gpu_memory=hopper.estimate.least)
    with pytest.raises(UserError) as refusal:
        planned(checkpoints(False), too_little, **OTHER_CARDS[card])
    advised = int(re.search(r"--max-new-tokens (\d+)", str(refusal.value))[1])
    planned(checkpoints(False), replace(too_little, max_new_tokens=advised), **OTHER_CARDS[card])


@pytest.mark.parametrize("speculate", [0, 4])
def test_a_higher_limit_on_the_batch_never_costs_requests(checkpoints, speculate):
    batches = []
    for max_batch in (16, 64, 512, 4096):
        rollout = RolloutConfig(max_batch=max_batch, speculate=speculate)
        config = Config(gpu_memory=15, max_new_tokens=8000, rollout=rollout)
        batches.append(planned(checkpoints(False), config).sampler.max_batch)
    assert 16 == batches[0] <= batches[1] == batches[2] == batches[3]


def test_the_plan_counts_trees_beyond_the_micro_batch_and_keeps_them_within_the_room(checkpoints):
    def plan(share_prefixes, gib):
        config = Config(gpu_memory=gib, trainer=TrainerConfig(tokens_per_batch=10240, share_prefixes=share_prefixes))
        return planned(checkpoints(False), config, prompt_tokens=11264)

    apart, roomy, tight = plan(False, 300), plan(True, 300), plan(True, 12.5)
    assert apart.trainer.tokens_per_tree == 0
    assert roomy.trainer.tokens_per_tree == roomy.estimate.tokens_per_batch == 2 * 12288
    assert roomy.estimate.activations > 1.9 * apart.estimate.activations
    assert 12288 < tight.trainer.tokens_per_tree < 2 * 12288 and not tight.estimate.offloads


def test_room_for_a_tree_does_not_cost_the_expanded_weights(checkpoints):
    plan = planned(checkpoints(False), Config(gpu_memory=139, max_new_tokens=16000))
    assert plan.storage == "auto"
    assert plan.estimate.recomputed_layers > 0


@pytest.mark.parametrize(
    ("flags", "tokens_per_batch"),
    [
        ("--gpu-memory 139", 20480),
        ("--gpu-memory 139 --max-staleness 1", 20480),
        ("--gpu-memory 139 --placement separate --rollout.max-batch 512 --max-new-tokens 8000", 20480),
        ("--gpu-memory 79", 10240),
        ("--gpu-memory 139 --max-new-tokens 12000", 10240),
        ("--gpu-memory 1000 --device cpu", 10240),
        ("--gpu-memory 79 --trainer.tokens-per-batch 24576", 24576),
        ("--gpu-memory 139 --trainer.tokens-per-batch 10240", 10240),
    ],
)
def test_the_default_micro_batch_grows_only_into_a_gpus_spare_memory(checkpoints, flags, tokens_per_batch):
    config = parse_settings(["--model", "lab/model", "--data", "lab/data", *flags.split()])
    plan = planned(checkpoints(False), config)
    assert plan.trainer.tokens_per_batch == tokens_per_batch
    if tokens_per_batch == 20480:
        assert (plan.estimate.recomputed_layers, plan.estimate.takes_turns) == (0, False)


def test_the_plan_says_what_staleness_costs(checkpoints):
    config = Config(gpu_memory=15, max_new_tokens=3744)
    fresh = planned(checkpoints(False), config).estimate
    stale = planned(checkpoints(False), replace(config, max_staleness=1)).estimate
    assert stale.without_staleness == fresh and stale.max_batch < fresh.max_batch
    assert f"Without it: {fresh.max_batch} requests" in str(stale)
    assert "Without it" not in str(planned(checkpoints(False), Config(gpu_memory=80, max_staleness=1)).estimate)


@pytest.mark.parametrize(
    ("flags", "remedies"),
    [
        ("--gpu-memory 9 --max-new-tokens 16000", ["--gpu-memory", "--max-new-tokens", "--trainer.tp"]),
        ("--gpu-memory 8", ["--gpu-memory", "--max-new-tokens", "--lora.rank"]),
        ("--gpu-memory 11 --weights expanded", ["--weights"]),
        ("--gpu-memory 11 --trainer.recompute false", ["--trainer.recompute"]),
        ("--gpu-memory 8.8 --max-staleness 1 --max-new-tokens 3000", ["--max-staleness"]),
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_values_that_do(checkpoints, flags, remedies):
    def config_with(more=""):
        return parse_settings(["--model", "lab/model", "--data", "lab/data", *flags.split(), *more.split()])

    with pytest.raises(UserError, match=r"The run needs .* GiB on 1 shared GPU") as refusal:
        planned(checkpoints(False), config_with())
    advised = re.search(r"would fit: (.*)\.$", str(refusal.value))[1].split("; ")
    assert set(remedies) <= {advice.split()[0] for advice in advised}
    for advice in advised:
        planned(checkpoints(False), config_with(advice.partition(", on")[0]))


@pytest.mark.parametrize("gib", [9, 15, 139])
def test_a_trainer_without_a_sampler_is_planned_as_one_with_a_gpu_of_its_own(checkpoints, gib):
    alone = planned(
        checkpoints(False), Config(gpu_memory=gib, rollout=RolloutConfig(cache_tokens=1)), with_sampler=False
    )
    apart = planned(checkpoints(False), Config(gpu_memory=gib, placement="separate"))
    assert alone.sampler is None and alone.trainer == apart.trainer
    assert alone.trainer.room > planned(checkpoints(False), Config(gpu_memory=gib)).trainer.room
    assert alone.estimate.sampler == 0 < alone.estimate.trainer < alone.estimate.peak <= gib
    assert re.fullmatch(r".*\nweights .*; activations [\d.]+\nmicro-batches of .* layers", str(alone.estimate))


def test_a_trainer_without_a_sampler_is_refused_with_advice_that_names_none(checkpoints):
    config = Config(gpu_memory=7.5, max_new_tokens=16000)
    with pytest.raises(UserError, match=r"on 1 GPU, [1-9].* for weights.*; --trainer.tp \d, on \d GPUs\.$") as refusal:
        planned(checkpoints(False), config, with_sampler=False)
    length = int(re.search(r"--max-length (\d+)", str(refusal.value))[1])
    planned(checkpoints(False), replace(config, max_new_tokens=length), prompt_tokens=0, with_sampler=False)


@pytest.mark.parametrize("placement", ["shared", "separate"])
def test_a_teachers_weights_are_counted_on_the_trainers_gpu(checkpoints, placement):
    config = Config(gpu_memory=44, placement=placement, weights="packed")
    teacher = Teacher("35B", checkpoints(True), NO_ADAPTER, shares_base=False)
    weights = planned(checkpoints(True), config).estimate.weights
    alone = planned(checkpoints(False), config)
    taught = planned(checkpoints(False), config, teacher=teacher)
    assert (alone.estimate.teacher, taught.estimate.teacher) == (None, weights)
    assert f"the teacher adds {weights}" in str(taught.estimate) and "teacher" not in str(alone.estimate)
    assert (alone.trainer.room - taught.trainer.room) / GIB == pytest.approx(weights, abs=0.1)
    assert (taught.sampler == alone.sampler) == (placement == "separate")

    with pytest.raises(UserError, match=r"for weights and [\d.]+ for the teacher's.* --trainer.ep 2") as refusal:
        planned(checkpoints(False), Config(gpu_memory=22, placement="shared"), teacher=teacher)
    least = float(re.search(r"--gpu-memory ([\d.]+)", str(refusal.value))[1])
    planned(checkpoints(False), Config(gpu_memory=least, placement="shared"), teacher=teacher)


def test_a_teacher_on_the_students_base_costs_only_its_adapter(checkpoints):
    base = checkpoints(False)
    spec = AdapterSpec.for_targets(base.names, ["down_proj"], rank=256, alpha=1)
    alone = planned(base, Config(gpu_memory=15))
    taught = planned(base, Config(gpu_memory=15), teacher=Teacher("4B", base, Adapter(spec, {}), shares_base=True))
    assert taught.estimate.weights == alone.estimate.weights
    assert alone.trainer.room - taught.trainer.room == 2 * spec.num_parameters
    assert taught.trainer.limit == alone.trainer.limit


def test_a_large_teachers_pass_limits_a_small_students_micro_batch(checkpoints, models):
    student = Checkpoint(models("text"))
    teacher = Teacher("35B", checkpoints(True), NO_ADAPTER, shares_base=False)
    least = planned(student, Config(gpu_memory=80), teacher=teacher).estimate.least
    assert planned(student, Config(gpu_memory=least), teacher=teacher).trainer.tokens_per_batch < 10240
    assert planned(student, Config(gpu_memory=least - 17)).trainer.tokens_per_batch >= 10240


def test_a_memory_fraction_caps_the_sampler_alone(checkpoints):
    config = Config(gpu_memory=80, max_new_tokens=8000, rollout=RolloutConfig(memory_fraction=0.2))
    estimate = planned(checkpoints(False), config).estimate
    assert estimate.sampler <= 16.1 < estimate.trainer
    with pytest.raises(UserError, match=r"--rollout\.memory-fraction leaves"):
        planned(checkpoints(False), replace(config, rollout=RolloutConfig(memory_fraction=0.01)))


def test_ranks_hold_once_what_they_have_in_common(checkpoints):
    def weights(rollout_tp, **trainer):
        config = Config(gpu_memory=44, trainer=TrainerConfig(**trainer), rollout=RolloutConfig(tp=rollout_tp), split=2)
        return planned(checkpoints(True), replace(config, weights="packed")).estimate.weights

    whole = weights(1)
    sharded = weights(2, tp=2, ep=2)
    assert whole == weights(1, pp=2) == weights(1, dp=2) and sharded < 0.6 * whole
    assert sharded < weights(2, dp=2, ep=2) < sharded + 1  # only the experts, the embedding and the head are the same
    assert weights(2, dp=2) > 1.4 * whole


def test_training_the_mtp_head_deeper_takes_more(real):
    model = published(real, "Qwen/Qwen3.5-4B", None)
    shallow, deep = (
        planned(
            model, parse_settings(f"--model a/b --data a/b --gpu-memory 80 --mtp.train --mtp.depth {depth}".split())
        )
        for depth in (1, 8)
    )
    assert deep.estimate.least > shallow.estimate.least + 1


def recipes():
    """Listing the tensors of the largest models takes seconds."""
    for path in sorted(RECIPES.glob("qwen3.5-*.toml")):
        is_large = any(size in path.stem for size in ("122b", "397b"))
        yield pytest.param(path, id=path.stem, marks=[pytest.mark.slow] if is_large else [])


@pytest.mark.parametrize("recipe", list(recipes()))
def test_each_recipe_fits_the_gpu_that_it_names(real, tmp_path, recipe):
    config = parse_settings([recipe.stem, "--data", "train.jsonl"])
    num_gpus, gigabytes = re.search(r"(one|four) GPUs? of (\d+) GB", recipe.read_text()).groups()
    usable_gib = {8: 7.5, 12: 11, 16: 15, 24: 22, 32: 31, 48: 44, 80: 79}[int(gigabytes)]
    model = published(real, config.model, tmp_path)
    for card in ({}, *OTHER_CARDS.values()):
        plan = planned(model, config, config.max_prompt_tokens, available=usable_gib * GIB, **card)
        assert plan.estimate.max_batch >= 16 and not plan.estimate.offloads
    assert config.trainer.num_ranks == {"one": 1, "four": 4}[num_gpus]
    lora = config.lora
    adapter = AdapterSpec.for_targets(model.names, lora.targets, lora.rank, lora.alpha, form=model.format)
    assert "-2B" in config.model or not any(export_obstacles(adapter, model).values())  # only a text-only 2B is here


@pytest.mark.parametrize(
    ("name", "tokens", "gib", "num_requests", "least"),
    [
        ("Qwen3.5-4B int4", 4000, 15, 51, 8.5),
        ("Qwen3.5-4B bf16", 8000, 22, 46, 13.6),
        ("Qwen3.5-9B int4", 8000, 22, 44, 13.8),
        ("Qwen3.5-35B-A3B int4", 2000, 31, 64, 23.0),
        ("Qwen3.5-27B int4", 8000, 44, 35, 28.1),
        ("Qwen3.5-35B-A3B int4", 32000, 44, 53, 32.2),
        ("Qwen3.5-122B-A10B int4", 2000, 79, 44, 68.0),
        ("QuantTrio/Qwen3.5-9B-AWQ", 8000, 22, 29, 16.8),
        pytest.param("QuantTrio/Qwen3.5-35B-A3B-AWQ", 2000, 31, 47, 26.1, marks=pytest.mark.slow),
        pytest.param("Qwen/Qwen3.5-35B-A3B-GPTQ-Int4", 2000, 31, 57, 25.0, marks=pytest.mark.slow),
        ("QuantTrio/Qwen3.5-27B-AWQ", 8000, 44, 31, 30.2),
        pytest.param("QuantTrio/Qwen3.5-35B-A3B-AWQ", 32000, 44, 45, 35.2, marks=pytest.mark.slow),
        pytest.param("Qwen/Qwen3.5-122B-A10B-GPTQ-Int4", 2000, 79, 20, 74.3, marks=pytest.mark.slow),
    ],
)
def test_the_planned_figures_of_the_manuals_table(real, tmp_path, name, tokens, gib, num_requests, least):
    if "/" in name:
        model = published(real, name, tmp_path)
    else:
        size, form = name.split()
        model = as_synthesized(
            tmp_path, json.loads((real / "configs" / size / "config.json").read_text()), form == "int4"
        )
    config = Config(gpu_memory=gib, prompts_per_step=16, samples_per_prompt=4, max_new_tokens=128)
    estimate = planned(model, config, tokens - 128).estimate
    assert (estimate.peak, estimate.max_batch, estimate.least) == (gib, num_requests, least)
    for card in OTHER_CARDS.values():
        other = planned(model, config, tokens - 128, **card).estimate
        assert other.max_batch == num_requests
        assert round(other.least - least, 1) <= 0.5 * tokens / 1000


@pytest.mark.parametrize("quant", ["fp8", "fp8-dynamic"])
def test_fp8_weights_are_planned_at_a_byte_each_even_on_a_large_gpu(checkpoints, tmp_path, quant):
    config = json.loads((checkpoints(False).folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": FORMATS[quant].config(128, [])}))
    fp8 = Checkpoint(tmp_path, imagined(tmp_path, lambda module: leaf(module) not in KEPT_DENSE))
    packed, expanded = (planned(fp8, Config(weights=held), available=139 * GIB) for held in ("auto", "expanded"))
    embedding = 2 * fp8.geometry.vocab_size * fp8.geometry.hidden_size / GIB
    assert packed.storage == "packed"
    assert packed.estimate.weights - embedding == pytest.approx((expanded.estimate.weights - embedding) / 2, rel=0.05)
