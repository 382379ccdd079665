"""The vision tower, what is refused of it, and the cache of its embeddings."""

import asyncio
import json
from contextlib import closing

import numpy as np
import pytest
import torch
from transformers import AutoImageProcessor

from lockstep.launch.memory.footprint import tower_limit
from lockstep.rl.encoding.cache import Embeddings
from lockstep.rl.encoding.encoder import TowerEncoder, start_encoder
from lockstep.rl.encoding.towers import Tower, Towers
from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.vision.records import PromptImage
from tests import peft_reference
from tests.hosts import Host
from tests.models import CONFIGS, VISION, edited_copy, make_model, model_spec
from tests.rl.kernels.support import relative_error
from tests.seeing import encoder_for, image_of, placed, random_pixels

MAX_PIXELS = 256 * 256
PATCHES = "model.visual.patch_embed.proj.weight"
MERGER = "model.visual.merger.linear_fc2.weight"


def open_tower(folder, max_pixels=MAX_PIXELS):
    return Tower.open(Checkpoint(folder), max_pixels)


@pytest.mark.parametrize("size", [(1, 1), (3, 600), (47, 49), (256, 256), (700, 333)], ids=str)
def test_the_tower_is_given_the_bits_of_transformers_processor(models, size):
    tower = open_tower(models("vision"))
    image = placed(tower.sight, random_pixels(*size))
    processor = AutoImageProcessor.from_pretrained(models("vision"), max_pixels=MAX_PIXELS)
    wanted = processor(image.pixels(), input_data_format="channels_last", return_tensors="pt")
    assert wanted.image_grid_thw.tolist() == [[1, 2 * image.rows, 2 * image.columns]]
    assert np.array_equal(tower.patches(image), wanted.pixel_values.bfloat16().view(torch.int16))


@pytest.mark.parametrize("config", ["vision", "moe"])
def test_embeddings_are_those_of_transformers(models, device, config):
    tower = open_tower(models(config))
    patches = tower.patches(image_of(3, 5))
    ours = torch.from_numpy(TowerEncoder(tower, None, device).encode(patches, 3, 5)).view(torch.bfloat16)
    visual = peft_reference.load_base(models(config)).model.visual
    wanted = visual(torch.from_numpy(patches).view(torch.bfloat16).float(), torch.tensor([[1, 6, 10]])).pooler_output
    assert relative_error(ours, wanted.detach()) < 0.01


@pytest.mark.gpu
def test_a_real_towers_layers_repeat_their_bits_in_another_process_and_stay_within_their_memory(tmp_path):
    real = dict(depth=2, hidden_size=1152, intermediate_size=4304, num_heads=16, num_position_embeddings=2304)
    folder = make_model(tmp_path / "model", CONFIGS["vision"] | {"vision_config": VISION | real})
    tower = open_tower(folder, 1024 * 1024)
    calls = [(tower.patches(image_of(*grid)), *grid) for grid in [(32, 32), (3, 5), (17, 60)]]
    encoder = TowerEncoder(tower, None, torch.device("cuda"))
    wanted = [encoder.encode(*call) for call in calls]
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    assert np.array_equal(encoder.encode(*calls[0]), wanted[0])
    assert tower.activation_bytes / 4 < torch.cuda.max_memory_allocated() - before < tower.activation_bytes

    with closing(Host()) as host:
        other = host.create(start_encoder, folder, None, 1024 * 1024, tower_limit(Towers(tower)), "cuda")
        for call, embeddings in zip(calls[::-1], wanted[::-1], strict=True):
            assert np.array_equal(other.encode(*call), embeddings)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.update({MERGER: tensors[MERGER].to(torch.float8_e4m3fn)}), "fc2.weight is quantized"),
        (lambda tensors: tensors.pop(PATCHES), "lacks visual.patch_embed.proj.weight"),
        (lambda tensors: tensors.update({MERGER: tensors[MERGER][1:]}), r"fc2.weight has the shape \[127, 128\]"),
        (lambda tensors: tensors.update({"model.visual.more": torch.zeros(1)}), "holds visual.more"),
        (lambda tensors: [tensors.pop(name) for name in list(tensors) if "visual" in name], r"no visual\.\* tensors"),
    ],
)
def test_a_tower_that_cannot_be_used_is_refused_by_name(models, tmp_path, edit, message):
    with pytest.raises(UserError, match=message):
        open_tower(edited_copy(models("vision"), tmp_path / "model", edit))


def test_a_model_or_a_teacher_that_cannot_see_is_refused(models, tmp_path):
    with pytest.raises(UserError, match="is a llama model"):
        open_tower(models("llama"))
    with pytest.raises(UserError, match=r"The --teacher must see .* text-only"):
        Towers.open(Checkpoint(models("vision")), Checkpoint(models("text")), MAX_PIXELS)
    path = edited_copy(models("vision"), tmp_path / "model") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"patch_size": 14}))
    with pytest.raises(UserError, match=r"\(14, 2, 2\) for the image processor"):
        open_tower(path.parent)
    path.unlink()
    with pytest.raises(UserError, match=r"Images need .*preprocessor_config\.json"):
        open_tower(path.parent)


def test_the_digest_follows_the_towers_weights_alone(models, tmp_path):
    changed = edited_copy(models("vision"), tmp_path / "changed", lambda tensors: tensors[MERGER].neg_())
    same = edited_copy(models("vision"), tmp_path / "same", lambda tensors: tensors["mtp.norm.weight"].neg_())
    digests = [open_tower(folder).digest() for folder in (models("vision"), same, changed)]
    assert digests[0] == digests[1] != digests[2]


@pytest.fixture
def encoder(models):
    return encoder_for(model_spec(models("vision")), "cpu")


def test_the_least_recently_used_image_makes_room_and_comes_back_with_the_same_bits(encoder):
    first, second, third = (image_of(2, 2, seed) for seed in range(3))

    async def encode_in_turn(images):
        return [await embeddings.encode([image, image]) for image in images]

    with closing(Embeddings(encoder, encoder.model.towers, capacity=2 * 4 * 128 * 2)) as embeddings:
        encoded = asyncio.run(encode_in_turn([first, second, first, third, first]))
        assert len(encoder.encoded) == 3
        ((again, _),) = asyncio.run(encode_in_turn([second]))
    assert len(encoder.encoded) == 4
    assert np.array_equal(again.embeddings, encoded[1][0].embeddings)


def test_a_cancelled_caller_leaves_the_image_to_the_others_and_a_failure_is_not_kept(encoder):
    image = image_of(2, 2)

    def gone():
        raise UserError("The file has gone.")

    async def main():
        with pytest.raises(UserError, match="has gone"):
            await embeddings.encode([PromptImage(image.digest, 2, 2, gone)])
        cancelled, waiting = (asyncio.create_task(embeddings.encode([image])) for _ in range(2))
        for _ in range(3):
            await asyncio.sleep(0)
        cancelled.cancel()
        return await waiting

    with closing(Embeddings(encoder, encoder.model.towers)) as embeddings:
        (encoded,) = asyncio.run(main())
    assert (encoded.key, len(encoder.encoded)) == (image.key, 1)
