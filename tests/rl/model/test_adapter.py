import pytest
import torch
import transformers
from peft import PeftModel

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import write_adapter
from tests import peft_reference
from tests.models import model_spec, random_adapter, random_tokens


def test_all_linear_is_every_projection_and_nothing_of_vision_or_mtp(models):
    modules = model_spec(models("vision")).adapter.modules
    assert len(modules) == 3 * 5 + 4 + 4 * 3
    assert all(name.startswith("model.language_model.layers.") for name in modules)


def test_targets_are_ends_of_module_names(models):
    modules = model_spec(models("text"), ("v_proj", "layers.1.mlp.up_proj")).adapter.modules
    assert list(modules) == ["model.layers.1.mlp.up_proj", "model.layers.3.self_attn.v_proj"]


@pytest.mark.parametrize("target", ["qproj", "proj", "linear_fc1", "fc", "mtp.layers.0.mlp.up_proj", "lm_head"])
def test_a_target_that_matches_nothing_is_an_error(models, target):
    with pytest.raises(UserError, match=f"{target} matches no module"):
        model_spec(models("vision"), ("q_proj", target))


def test_a_fresh_adapter_changes_nothing_and_depends_only_on_the_seed(models):
    every = model_spec(models("text")).adapter
    few = model_spec(models("text"), ("v_proj",)).adapter
    assert all(tensor.any() == ("lora_A" in name) for name, tensor in every.fresh(0).items())
    assert all(torch.equal(every.fresh(0)[name], tensor) for name, tensor in few.fresh(0).items())
    assert not any(torch.equal(few.fresh(1)[name], t) for name, t in few.fresh(0).items() if "lora_A" in name)


@torch.no_grad()
def test_peft_applies_the_adapter_or_stops_but_never_ignores_it(models, tmp_path):
    folder = models("vision")
    spec = model_spec(folder, ("q_proj", "in_proj_a"))
    write_adapter(tmp_path, random_adapter(spec), spec.adapter, str(folder), Checkpoint(folder).geometry.family)
    model = peft_reference.load(folder, tmp_path, torch.float32)
    pair = (random_tokens(5), random_tokens(9))
    adapted = peft_reference.logprobs(model, *pair, 1.0)
    with model.disable_adapter():
        assert not torch.allclose(adapted, peft_reference.logprobs(model, *pair, 1.0), atol=1e-3)
    with pytest.raises(ValueError, match="not found"):
        PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(folder), tmp_path)


def test_the_shared_expert_is_in_all_linear_and_routed_experts_on_request(models):
    def adapted(*targets):
        modules = model_spec(models("moe-text"), targets).adapter.modules.items()
        return {name.partition(".0.mlp.")[2]: (lora.rank, lora.scale) for name, lora in modules if ".0.mlp." in name}

    assert adapted("all-linear") == {f"shared_expert.{x}_proj": (4, 2) for x in ("gate", "up", "down")}
    assert adapted("down_proj") == {"shared_expert.down_proj": (4, 2)}
    assert adapted("experts") == {"experts.gate_up_proj": (3, 2), "experts.down_proj": (3, 2)}
    assert adapted("experts.down_proj") == {"experts.down_proj": (3, 2)}
