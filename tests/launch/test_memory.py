"""The estimate of `lockstep check` against the peaks that were measured on a GPU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.comparison.workload import TARGETS, Model
from lockstep.launch.cluster.placement import Placement
from lockstep.launch.memory import GIB, estimate
from lockstep.rl.config import Config, MtpConfig, RolloutConfig, TrainerConfig
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.quantization import FORMATS
from lockstep.rl.formats.synth import KEPT_DENSE
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.names import leaf
from tests.rl.formats.test_real_listings import imagined


def estimated(folder, has_experts, config, gib, num_gpus=1):
    quantization = {"quantization_config": FORMATS["awq"].config(128, [])}
    (folder / "config.json").write_text(
        json.dumps(Model(folder, has_experts, 40 if has_experts else 32, None).config | quantization)
    )
    model = Checkpoint(folder, imagined(folder, lambda module: leaf(module) not in KEPT_DENSE))
    adapter = AdapterSpec.for_targets(model.names, ["all-linear"] if has_experts else TARGETS, 32, 32)
    task = SimpleNamespace(model=model, adapter=adapter, context=264 + 512)
    return estimate(config, task, int(gib * GIB), Placement.choose(config, num_gpus, num_gpus))


@pytest.mark.parametrize(
    ("has_experts", "trainer", "gib", "measured"),
    [
        (False, TrainerConfig(), 139.8, (83.8, 50.9, 29.8)),
        (True, TrainerConfig(tokens_per_batch=8192, recompute=True), 139.8, (74.7, 26.2, 45.4)),
    ],
    ids=["4B", "35B-A3B"],
)
def test_the_estimate_is_within_a_fifth_of_the_measured_peak(tmp_path, has_experts, trainer, gib, measured):
    found = estimated(tmp_path, has_experts, Config(trainer=trainer), gib)
    print(found)
    assert (found.peak, found.trainer, found.sampler) == pytest.approx(measured, rel=0.2)


def test_every_kind_of_sharding_lowers_a_devices_share(tmp_path):
    base = Config(trainer=TrainerConfig(dp=2, recompute=True), placement="separate")
    whole = estimated(tmp_path, False, base, 80, 8)
    assert estimated(tmp_path, False, replace(base, rollout=RolloutConfig(tp=2)), 80, 8).sampler < 0.7 * whole.sampler
    for layout in ({"tp": 2}, {"pp": 2}):
        assert (
            estimated(tmp_path, False, replace(base, trainer=replace(base.trainer, **layout)), 80, 8).trainer
            < whole.trainer
        )


def test_training_the_mtp_head_deeper_takes_more(tmp_path):
    shallow, deep = (estimated(tmp_path, False, Config(mtp=MtpConfig(train=True, depth=d)), 139.8) for d in (1, 8))
    assert deep.least > shallow.least + 5
