"""The vision tower in the memory plan, for Qwen3.5-4B's real tensors."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lockstep.launch.cluster.remote_encoder import RemoteEncoder
from lockstep.launch.memory.plan import plan_memory
from lockstep.launch.memory.planner import Workload
from lockstep.launch.placement import Placement
from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.synth_vision import write_processor
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.units import GIB
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.task.model import PolicyModel
from tests.rl.formats.test_real_listings import listed

CONFIG = Config(gpu_memory=22, max_new_tokens=4000)


@pytest.fixture(scope="module")
def model(real, tmp_path_factory):
    folder = tmp_path_factory.mktemp("4B")
    config = shutil.copyfile(real / "configs/Qwen3.5-4B/config.json", folder / "config.json")
    write_processor(folder, folder, json.loads(config.read_text()))
    checkpoint = Checkpoint(folder, listed(real, "Qwen3.5-4B"))
    return PolicyModel(checkpoint, AdapterSpec.for_targets(checkpoint.names, CONFIG.lora.targets, 32, 64), {})


def planned(model, config, with_images, with_sampler=True):
    placement = Placement.choose(config, 2, 2, with_sampler=with_sampler)
    return plan_memory(config, model, Workload.of(config, 5000, with_images), placement, DeviceInfo())


@pytest.mark.parametrize(("placement", "with_sampler"), [("shared", True), ("separate", True), ("auto", False)])
def test_the_engine_beside_the_tower_gives_up_its_bytes(model, placement, with_sampler):
    config = replace(CONFIG, placement=placement)
    text, seeing = (planned(model, config, with_images, with_sampler) for with_images in (False, True))
    assert text.estimate.tower is None and "vision" not in str(text.estimate)
    assert 1.8 <= seeing.estimate.tower <= 2.2 and "the vision tower adds" in str(seeing.estimate)
    tower = pytest.approx(seeing.estimate.tower * GIB, abs=GIB / 10)
    assert text.trainer.limit - seeing.trainer.limit == (0 if placement == "separate" else tower)
    assert not with_sampler or text.sampler.limit - seeing.sampler.limit == tower
    assert planned(model, replace(config, images=True), False, with_sampler) == seeing


def test_a_run_that_its_images_make_too_large_is_told_what_would_fit(model):
    config = replace(CONFIG, placement="shared")
    least = planned(model, config, with_images=True).estimate.least
    with pytest.raises(UserError, match=r"for the vision tower, .*--max-image-pixels 1048576"):
        planned(replace(model, max_image_pixels=4096**2), replace(config, gpu_memory=least), with_images=True)


def test_a_tower_that_was_not_planned_for_does_not_start_on_a_full_gpu(model):
    actor = SimpleNamespace(reservation=SimpleNamespace(placement=SimpleNamespace(device="cuda")))
    encoder = RemoteEncoder(actor, model, planned(model, replace(CONFIG, placement="shared"), False).estimate)
    with pytest.raises(UserError, match=r"has left 0\.0\. Start again with --images"):
        encoder.encode(None, 1, 1)
