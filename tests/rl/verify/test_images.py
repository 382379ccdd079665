"""`verify` with a vision tower: good files pass, and a Lockstep that is made to see wrongly fails."""

import json
import shutil

import pytest
import torch

from lockstep.rl.encoding import inputs
from lockstep.rl.encoding.towers import Tower
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.verify import measurements
from tests.models import edited_copy
from tests.rl.verify.support import first_departure, verify


@pytest.mark.parametrize(("config", "quant"), [("vision", None), ("moe", "fp8")])
def test_a_model_that_sees_passes_with_an_image(models, device, config, quant):
    verdict = verify(models(config, quant), device)
    assert verdict.problems == []
    assert 0 < verdict.measurements.caption_gap < 0.02
    gaps = {gap.block: gap.size for gap in verdict.measurements.block_gaps}
    assert 0 < gaps["visual"] < 0.02
    assert gaps["layers.1.mlp with an image"] > 0


def test_the_image_changes_none_of_the_texts_figures(models, tmp_path, monkeypatch):
    monkeypatch.setattr(measurements, "is_synthetic", lambda checkpoint: False)  # so that all three readings are run
    blind = shutil.copytree(models("vision"), tmp_path / "m")
    (blind / "preprocessor_config.json").unlink()
    with_image = verify(models("vision")).measurements
    without = verify(blind).measurements
    assert with_image.perplexity == without.perplexity
    assert with_image.reference_perplexity.nats == pytest.approx(without.reference_perplexity.nats, rel=1e-5)


def test_a_tower_that_cannot_be_used_is_named_and_the_text_is_judged_alone(models, tmp_path):
    verdict = verify(edited_copy(models("vision"), tmp_path / "m", lambda t: t.pop("model.visual.merger.norm.bias")))
    assert verdict.problems == []
    assert "not run" in str(verdict)
    assert "lacks visual.merger.norm.bias" in str(verdict)
    assert "Image" not in str(verify(models("llama")))


def test_a_damaged_tower_fails(models, tmp_path):
    def damage(tensors):
        tensors["model.visual.merger.norm.bias"][0] = torch.nan

    (problem,) = verify(edited_copy(models("vision"), tmp_path / "m", damage)).problems
    assert "vision tower's output is not finite" in problem


def test_patches_in_another_order_fail(models, monkeypatch):
    patches = Tower.patches
    monkeypatch.setattr(Tower, "patches", lambda self, image: patches(self, image)[::-1].copy())
    assert first_departure(verify(models("vision"))) == "visual"


def test_height_and_width_on_each_others_axes_fail(models, monkeypatch):
    offsets = inputs.rotary_offsets
    monkeypatch.setattr(inputs, "rotary_offsets", lambda *arguments: offsets(*arguments)[:, [0, 2, 1]])
    assert first_departure(verify(models("vision"))) == "layers.3.self_attn with an image"


def test_synths_tower_tokens_and_processor_fit_its_config(models):
    from transformers import AutoTokenizer

    folder = models("vision")
    config = json.loads((folder / "config.json").read_text())
    tokenizer = AutoTokenizer.from_pretrained(folder)
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}
    ids = tokenizer.apply_chat_template([message], return_dict=False)
    start = ids.index(config["vision_start_token_id"])
    assert ids[start + 1 : start + 3] == [config["image_token_id"], config["vision_end_token_id"]]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "user\na\n"
    assert Tower.open(Checkpoint(folder), 1 << 20).sight.min_pixels == 4 * 32 * 32
