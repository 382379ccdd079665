"""`verify` with an adapter, against PEFT's reading of it."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_config import CONFIG
from lockstep.rl.formats.peft_format import WEIGHTS, write_adapter
from lockstep.rl.model.adapter import Lora
from lockstep.rl.model.projection import LoraModule
from tests.models import EVERYTHING, model_spec, random_adapter
from tests.rl.verify.support import verify


def make_adapter(folder, model, targets=("all-linear",), strength=1.0, **config):
    spec = model_spec(model, targets)
    tensors = {name: tensor * strength for name, tensor in random_adapter(spec).items()}
    folder.mkdir()
    write_adapter(folder, tensors, spec.adapter, str(model), Checkpoint(model).geometry.family)
    path = folder / CONFIG
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@pytest.mark.parametrize(
    ("config", "quant", "targets", "settings"),
    [
        ("llama", None, ["all-linear"], {"use_rslora": True, "lora_dropout": 0.1}),
        ("vision", "gptq", ["all-linear"], {"alpha_pattern": {"q_proj": 3}}),
        ("text", None, ["q_proj"], {"target_modules": r".*\.q_proj"}),
        ("moe", "awq", EVERYTHING, {}),
        ("moe-text", None, ["experts"], {}),
    ],
)
def test_an_adapter_is_applied_and_passes(models, device, tmp_path, config, quant, targets, settings):
    model = models(config, quant)
    verdict = verify(model, device, make_adapter(tmp_path / "a", model, targets, strength=2, **settings))
    assert verdict.problems == []
    assert len(verdict.measurements.update_gaps) == len(model_spec(model, targets).adapter.modules)
    assert verdict.measurements.perplexity != verify(model, device).measurements.perplexity


def test_an_adapter_with_the_other_classs_prefix_passes(models, tmp_path):
    adapter = make_adapter(tmp_path / "a", models("vision"), ["q_proj"], target_modules=["q_proj"])
    tensors = load_file(adapter / WEIGHTS)
    save_file({name.replace(".language_model", ""): t.bfloat16() for name, t in tensors.items()}, adapter / WEIGHTS)
    assert verify(models("vision"), adapter=adapter).problems == []


def test_a_wrong_scale_fails_even_if_rounding_hides_the_update(models, device, tmp_path, monkeypatch):
    model = models("text")
    adapter = make_adapter(tmp_path / "a", model, strength=0.01)
    monkeypatch.setattr(Lora, "scale", property(lambda lora: lora.alpha / lora.rank**0.5))
    (problem,) = verify(model, device, adapter).problems
    assert problem.startswith("Lockstep and PEFT read the adapter differently")
    assert "50.0% apart" in problem


@pytest.mark.parametrize(("targets", "block"), [(["q_proj"], "layers.1.self_attn"), (["experts"], "layers.0.mlp")])
def test_an_adapter_that_is_read_but_not_applied_fails(models, tmp_path, monkeypatch, targets, block):
    model = models("moe")
    adapter = make_adapter(tmp_path / "a", model, targets, strength=3)
    monkeypatch.setattr(LoraModule, "load_adapter", lambda self, tensors: None)
    assert verify(model, adapter=adapter).problems[0].startswith(f"{block} is the first block that departs")


def test_factors_that_peft_would_pass_over_fail(models, tmp_path):
    model = models("llama")
    adapter = make_adapter(tmp_path / "a", model, ["q_proj", "v_proj"], target_modules=["q_proj"])
    assert "layers.0.self_attn.v_proj.weight are 100.0% apart" in verify(model, adapter=adapter).problems[0]


@pytest.mark.parametrize("stored", ["adapter", "checkpoints/step-000002"])
def test_a_runs_adapter_and_its_checkpoint_pass(models, stored):
    adapter = Path(__file__).parents[1] / "run" / "format-1" / stored
    verdict = verify(models("llama"), adapter=adapter, other_base=True)
    assert verdict.problems == []
    assert list(verdict.measurements.update_gaps) == ["layers.1.self_attn.v_proj.weight"]


def test_an_adapter_of_another_base_is_refused(models, tmp_path):
    with pytest.raises(UserError, match="--other-base"):
        verify(models("llama", "awq"), adapter=make_adapter(tmp_path / "a", models("llama")))
