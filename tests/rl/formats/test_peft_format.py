"""Adapters that PEFT itself made and saved."""

import json
import re

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from lockstep.rl.errors import UserError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import read_adapter, write_adapter
from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.kernels import ops
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import Decoder
from lockstep.rl.model.geometry import read_geometry, read_json
from lockstep.rl.model.names import FACTORS, NameTable, factor_name
from lockstep.rl.model.projection import projections
from tests import peft_reference
from tests.models import CONFIGS, make_model, random_tokens
from tests.rl.formats.test_real_listings import imagined

CPU = torch.device("cpu")
PROMPT = random_tokens(10)
RESPONSE = random_tokens(40)
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def made_by_peft(base, folder, safe_serialization=True, **settings):
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(**{"r": 4, "lora_alpha": 8} | settings))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.04)
    model.save_pretrained(folder, safe_serialization=safe_serialization)
    return model


@torch.no_grad()
def our_logprobs(folder, adapter):
    decoder = Decoder(Weights(ModelSpec(folder, adapter.spec), CPU))
    tokens = torch.tensor(PROMPT + RESPONSE)
    for projection in projections(decoder):
        projection.load_adapter(adapter.tensors)
    hidden = decoder(tokens[:-1], Sequences.whole([len(tokens) - 1], CPU))
    return ops.token_logprobs(hidden[len(PROMPT) - 1 :], decoder.head, tokens[len(PROMPT) :], 1.0)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("vision", dict(target_modules="all-linear")),
        ("vision", dict(target_modules=r".*language_model.*\.(in_proj_[qz]\w*|up_proj)", use_rslora=True)),
        (
            "text",
            dict(
                target_modules=["v_proj", "down_proj"],
                rank_pattern={r"[12]\.mlp\.down_proj": 7},
                alpha_pattern={"v_proj": 30},
            ),
        ),
        ("text", dict(target_modules=["down_proj"], layers_to_transform=[1, 2], safe_serialization=False)),
        ("moe", dict(target_modules="all-linear")),
        ("moe", dict(target_modules=["o_proj"], target_parameters=STACKS, rank_pattern={"experts.gate_up_proj": 2})),
        ("moe-text", dict(target_modules=[], target_parameters=STACKS[1:])),
        ("moe-text", dict(target_modules=["gate_proj", "up_proj", "down_proj"])),
    ],
)
@torch.no_grad()
def test_an_adapter_means_what_it_means_to_peft_and_goes_back_unchanged(models, tmp_path, config, settings):
    folder = models(config)
    model = made_by_peft(peft_reference.load_base(folder), tmp_path / "in", **settings)
    checkpoint = Checkpoint(folder)
    adapter = read_adapter(tmp_path / "in", checkpoint)
    wanted = peft_reference.logprobs(model, PROMPT, RESPONSE, 1.0)
    with model.disable_adapter():
        effect = (peft_reference.logprobs(model, PROMPT, RESPONSE, 1.0) - wanted).abs().median()
    assert (our_logprobs(folder, adapter) - wanted).abs().median() < effect / 5

    write_adapter(tmp_path, adapter.tensors, adapter.spec, str(folder), checkpoint.geometry.family)
    again = peft_reference.logprobs(peft_reference.load(folder, tmp_path, torch.float32), PROMPT, RESPONSE, 1.0)
    assert torch.allclose(again, wanted, atol=1e-4)
    assert read_adapter(tmp_path, checkpoint).spec == adapter.spec


def write_single_experts(folder, base, targets, **settings):
    """Write an adapter as PEFT did with transformers 4, and add its update to `base`."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, stack in base.named_parameters():
        parent, _, kind = name.rpartition(".")
        if not parent.endswith(".experts"):
            continue
        modules = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, fused in enumerate(stack.data):
            for module, weight in zip(modules, fused.chunk(len(modules)), strict=True):
                if module in targets:
                    a = torch.randn(4, weight.shape[1], generator=generator) * 0.1
                    b = torch.randn(weight.shape[0], 4, generator=generator) * 0.1
                    weight.add_(8 / 4 * b @ a)
                    stem = f"base_model.model.{parent}.{expert}.{module}"
                    tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = dict(peft_type="LORA", r=4, lora_alpha=8, target_modules=targets) | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("targets", [["gate_proj", "up_proj", "down_proj"], ["up_proj"], ["gate_proj"]], ids="+".join)
def test_factors_of_single_experts_give_the_same_update_as_a_stack(models, tmp_path, targets):
    folder = models("qwen3-moe")
    before = peft_reference.load_base(folder).state_dict()
    updated = peft_reference.load_base(folder)
    write_single_experts(tmp_path, updated, targets)
    adapter = read_adapter(tmp_path, Checkpoint(folder))
    changed = {name: new for name, new in updated.state_dict().items() if not torch.equal(new, before[name])}
    assert changed and adapter.spec.modules.keys() == changed.keys()
    for name, lora in adapter.spec.modules.items():
        a, b = (adapter.tensors[factor_name(name, factor)] for factor in FACTORS)
        assert torch.allclose(before[name] + lora.scale * b @ a, changed[name], atol=1e-6)

    write_adapter(tmp_path, adapter.tensors, adapter.spec, str(folder), Checkpoint(folder).geometry.family)
    assert read_adapter(tmp_path, Checkpoint(folder)).digest() == adapter.digest()


def test_single_experts_that_are_adapted_unlike_one_another_are_refused(models, tmp_path):
    folder = models("qwen3-moe")
    settings = dict(alpha_pattern={"experts.1.up_proj": 3})
    write_single_experts(tmp_path, peft_reference.load_base(folder), ["up_proj"], **settings)
    with pytest.raises(UserError, match=r"experts\.gate_up_proj must be adapted alike"):
        read_adapter(tmp_path, Checkpoint(folder))


def test_either_prefix_fits_either_class(models, tmp_path):
    text_class = transformers.AutoModelForCausalLM.from_pretrained(models("vision"))
    made_by_peft(text_class, tmp_path / "text", target_modules=r"model\.layers\.3\.self_attn\.q_proj")
    made_by_peft(peft_reference.load_base(models("vision")), tmp_path / "vision", target_modules=["q_proj"])
    assert list(read_adapter(tmp_path / "text", Checkpoint(models("vision"))).spec.modules) == [
        "model.language_model.layers.3.self_attn.q_proj"
    ]
    assert list(read_adapter(tmp_path / "vision", Checkpoint(models("text"))).spec.modules) == [
        "model.layers.3.self_attn.q_proj"
    ]


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(use_dora=True), "DoRA"),
        (dict(modules_to_save=["lm_head"]), r"whole saved modules \(modules_to_save = \['lm_head'\]"),
        (dict(init_lora_weights="pissa"), "'pissa' changes the base"),
        (dict(target_modules=["q_proj", "lm_head"]), r"holds base_model\.model\.lm_head\."),
        (dict(target_modules=["q_proj", "conv1d"]), r"holds .*conv1d"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(models, tmp_path, settings, message):
    made_by_peft(
        peft_reference.load_base(models("text")),
        tmp_path,
        **{"target_modules": ["q_proj"], "r": 384} | settings | ({} if "conv1d" in message else {"r": 4}),
    )
    with pytest.raises(UserError, match=message):
        read_adapter(tmp_path, Checkpoint(models("text")))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"intermediate_size": 64},
            r"adapter_model\.safetensors: .*layers\.0\.mlp\.up_proj\.lora_B\.weight is \[256, 4\]",
        ),
        (
            {"num_hidden_layers": 8, "layer_types": None},
            r"adapter_model\.safetensors lacks model\.layers\.4\.mlp\.up_proj",
        ),
        (
            {"num_hidden_layers": 2, "layer_types": None, "full_attention_interval": 2},
            r"safetensors holds .*layers\.2\.mlp",
        ),
    ],
)
def test_an_adapter_for_another_model_names_the_file_and_the_tensor(models, tmp_path, change, message):
    made_by_peft(peft_reference.load_base(models("text")), tmp_path / "adapter", target_modules=["up_proj"])
    with pytest.raises(UserError, match=message):
        read_adapter(tmp_path / "adapter", Checkpoint(make_model(tmp_path / "other", CONFIGS["text"] | change)))


def test_a_damaged_adapter_is_refused(models, tmp_path):
    made_by_peft(peft_reference.load_base(models("text")), tmp_path, target_modules=["q_proj"])
    path = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor * torch.nan for name, tensor in load_file(path).items()}, path)
    with pytest.raises(UserError, match=r"q_proj\.lora_A\.weight holds values that are not finite"):
        read_adapter(tmp_path, Checkpoint(models("text")))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UserError, match=r"cut short, from .*q_proj\.lora_B"):
        read_adapter(tmp_path, Checkpoint(models("text")))


@pytest.mark.parametrize(
    ("name", "prefix"), [("0.8B-all-linear", "model."), ("4B-unsloth-regex", "model.language_model.")]
)
def test_published_adapter_configs_are_honoured(real, tmp_path, name, prefix):
    folder = real / f"configs/Qwen3.5-{name.split('-')[0]}"
    config = read_json(real / f"adapters/Qwen3.5-{name}/adapter_config.json")
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    modules = NameTable(read_geometry(folder)).projections()
    tensors = {}
    for module, (outputs, inputs) in modules.items():
        stem = "base_model.model." + re.sub(r"^model\.language_model\.", prefix, module)
        tensors |= {
            f"{stem}.lora_A.weight": torch.zeros(config["r"], inputs),
            f"{stem}.lora_B.weight": torch.zeros(outputs, config["r"]),
        }
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    loras = read_adapter(tmp_path, Checkpoint(folder, imagined(folder))).spec.modules
    assert loras.keys() == modules.keys() and {lora.scale for lora in loras.values()} == {
        config["lora_alpha"] / config["r"]
    }


def test_expert_factors_from_before_peft_0_19_mean_the_same_update(models, tmp_path):
    """Of the two stacks here, down_proj is square, so only the version tells."""
    made_by_peft(peft_reference.load_base(models("moe-text")), tmp_path, target_modules=[], target_parameters=STACKS)
    checkpoint = Checkpoint(models("moe-text"))
    path = tmp_path / "adapter_model.safetensors"
    new = read_adapter(tmp_path, checkpoint)
    stored = load_file(path)
    count = checkpoint.geometry.experts.count
    for name in [name for name in stored if "lora_A" in name]:
        a = stored[name].unflatten(0, (count, -1))
        b = stored[name.replace("_A", "_B")].unflatten(1, (-1, count))
        stored[name], stored[name.replace("_A", "_B")] = b.permute(2, 1, 0).flatten(0, 1), a.permute(2, 1, 0).flatten(1)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(read_json(config) | {"peft_version": "0.18.1"}))
    assert all(
        torch.equal(tensor, new.tensors[name]) for name, tensor in read_adapter(tmp_path, checkpoint).tensors.items()
    )
