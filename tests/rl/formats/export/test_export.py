import json
import os
import resource
import shutil
import stat
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from lockstep.launch.cli import main
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.run import export_obstacles
from lockstep.rl.formats.peft_format import read_adapter
from lockstep.rl.formats.safetensors_files import read_headers
from tests import peft_reference
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, random_tokens, targets_for
from tests.rl.formats.export.support import saved_run

PAIR = random_tokens(10), random_tokens(40)


def export(run, destination, *flags):
    return main(["export", str(run), str(destination), *map(str, flags)])


def test_the_peft_export_is_the_runs_adapter_and_records_its_base(models, tmp_path):
    spec = model_spec(models("moe", "awq"), EVERYTHING)
    adapter = random_adapter(spec)
    run = saved_run(tmp_path / "run", spec, adapter)
    assert export(run, tmp_path / "out") == 0
    found = read_adapter(tmp_path / "out", Checkpoint(spec.folder))
    assert found.spec == spec.adapter and all(torch.equal(found.tensors[name], t) for name, t in adapter.items())
    config, origin = (
        json.loads((tmp_path / "out" / name).read_text()) for name in ("adapter_config.json", "lockstep.json")
    )
    assert config["base_model_name_or_path"] == origin["base_model"] == str(spec.folder)
    assert (origin["base_fingerprint"], origin["step"]) == (Checkpoint(spec.folder).fingerprint(), 3)


@pytest.mark.parametrize("config", ["vision", "moe"])
def test_merging_a_zero_adapter_keeps_every_name_and_byte(models, tmp_path, config):
    base = edited_copy(models(config), tmp_path / "base", lambda tensors: [t[0].mul_(-0.0) for t in tensors.values()])
    spec = model_spec(base, EVERYTHING if config == "moe" else ("all-linear",))
    assert export(saved_run(tmp_path / "run", spec, spec.adapter.fresh(0)), tmp_path / "out", "--merge") == 0
    names = load_file(tmp_path / "out/model.safetensors")
    assert any(name.startswith("mtp.") for name in names) and any(name.startswith("model.visual.") for name in names)
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json", "preprocessor_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (base / name).read_bytes()


@pytest.mark.parametrize(
    ("config", "quant"),
    [
        *[("vision", "awq"), ("moe", None), ("moe", "compressed-tensors"), ("moe-text", "gptq")],
        *[("moe", "fp8+mtp"), ("qwen2-yarn", "fp8-dynamic"), ("qwen2", "gptq"), ("qwen3", "fp8"), ("qwen3-moe", None)],
    ],
)
@torch.no_grad()
def test_transformers_loads_the_merged_model_as_the_adapted_one(models, tmp_path, config, quant):
    spec = model_spec(models(config, quant), targets_for(config))
    run = saved_run(tmp_path / "run", spec, random_adapter(spec))
    assert export(run, tmp_path / "out", "--merge") == 0
    assert Checkpoint(tmp_path / "out").format is None
    adapted = peft_reference.load(
        peft_reference.dense_copy(spec.folder, tmp_path / "dense"), run / "adapter", torch.float32
    )
    merged, wanted = (
        peft_reference.logprobs(m, *PAIR, 1.0) for m in (peft_reference.load_base(tmp_path / "out"), adapted)
    )
    with adapted.disable_adapter():
        assert (merged - wanted).abs().median() < (
            peft_reference.logprobs(adapted, *PAIR, 1.0) - wanted
        ).abs().median() / 20


def test_the_sglang_export_keeps_each_product_and_completes_fused_projections(models, tmp_path):
    spec = model_spec(models("vision"), ("in_proj_qkv", "v_proj"))
    layers = "model.language_model.layers."
    adapter = random_adapter(spec)
    assert export(saved_run(tmp_path / "run", spec, adapter), tmp_path / "out", "--sglang") == 0
    tensors = load_file(tmp_path / "out/adapter_model.safetensors")
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())

    def update(source, stem, scale):
        return scale * source[f"{stem}.lora_B.weight"] @ source[f"{stem}.lora_A.weight"]

    def served(*modules):
        return torch.cat(
            [update(tensors, f"base_model.model.{layers}{m}", config["lora_alpha"] / config["r"]) for m in modules]
        )

    assert config["target_modules"] == ["in_proj_qkvz", "k_proj", "q_proj", "v_proj"]
    assert torch.allclose(
        served(*(f"0.linear_attn.in_proj_{x}" for x in "qkv")), update(adapter, layers + "0.linear_attn.in_proj_qkv", 2)
    )
    assert torch.allclose(served("3.self_attn.v_proj"), update(adapter, layers + "3.self_attn.v_proj", 2))
    assert not served("0.linear_attn.in_proj_z", "3.self_attn.q_proj", "3.self_attn.k_proj").any()


def test_the_sglang_export_loses_modules_only_when_told_to(models, tmp_path, capsys):
    spec = model_spec(models("moe"), EVERYTHING)
    run = saved_run(tmp_path / "run", spec, random_adapter(spec))
    assert export(run, tmp_path / "out", "--sglang") == 2 and not (tmp_path / "out").exists()
    assert "cannot carry in_proj_b, in_proj_a, shared_expert_gate, routed experts" in capsys.readouterr().err
    assert export(run, tmp_path / "out", "--sglang", "--lossy") == 0
    assert "Left out in_proj_b, in_proj_a, shared_expert_gate, routed experts (8 of 21" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("config", "quant", "others"),
    [
        ("qwen2", "fp8", ["down_proj", "gate_proj", "up_proj"]),
        ("qwen3-moe", "fp8", []),
        ("moe", "fp8", ["down_proj", "gate_proj", "up_proj", "in_proj_qkvz", "out_proj"]),
        ("moe", "fp8-dynamic", ["in_proj_qkvz", "out_proj"]),  # SGLang has no LoRA around such experts
    ],
)
def test_the_default_targets_of_an_fp8_base_are_exported_for_sglang(models, tmp_path, config, quant, others):
    spec = model_spec(models(config, quant), ("auto",))
    run = saved_run(tmp_path / "run", spec, random_adapter(spec))
    assert export(run, tmp_path / "out", "--sglang") == 0
    exported = json.loads((tmp_path / "out/adapter_config.json").read_text())["target_modules"]
    assert exported == sorted(["q_proj", "k_proj", "v_proj", "o_proj", *others])
    assert export(run, tmp_path / "other", "--sglang", "--model", models(config)) == 2  # its bf16 twin is another base


def test_export_needs_the_runs_own_base_and_an_empty_destination(models, tmp_path, capsys):
    spec = model_spec(shutil.copytree(models("text"), tmp_path / "base"))
    run = saved_run(tmp_path / "run", spec, random_adapter(spec))
    spec.folder.rename(tmp_path / "moved")
    assert export(run, tmp_path / "out") == export(run, tmp_path / "out", "--model", models("text", "awq")) == 2
    assert "is not the model that" in capsys.readouterr().err
    assert export(run / "checkpoints/step-000003", tmp_path / "out", "--model", tmp_path / "moved") == 0
    assert export(run, tmp_path / "out", "--model", tmp_path / "moved") == 2
    assert "already exists" in capsys.readouterr().err


def test_the_shared_expert_of_an_awq_base_is_not_exported_for_sglang(models, tmp_path, capsys):
    spec = model_spec(models("moe", "awq"), ("q_proj", "down_proj"))
    assert export(saved_run(tmp_path / "run", spec, random_adapter(spec)), tmp_path / "out", "--sglang") == 2
    assert "cannot carry the shared expert" in capsys.readouterr().err


def test_an_mtp_head_in_an_unlisted_file_is_merged_too(models, tmp_path):
    head = {name: t for name, t in load_file(models("vision") / "model.safetensors").items() if name.startswith("mtp.")}
    base = edited_copy(models("vision"), tmp_path / "base", lambda tensors: [tensors.pop(name) for name in head])
    save_file(head, base / "model-mtp.safetensors")
    spec = model_spec(base)
    assert export(saved_run(tmp_path / "run", spec, random_adapter(spec)), tmp_path / "out", "--merge") == 0
    merged = load_file(tmp_path / "out/model.safetensors")
    assert len(head) == 15 and all(torch.equal(merged[name], tensor) for name, tensor in head.items())


@pytest.mark.parametrize(
    ("config", "quant", "left_out"),
    [
        ("llama", None, ()),
        ("vision", "awq", ("in_proj_a", "in_proj_b")),
        ("moe", None, ("in_proj_a", "in_proj_b")),
        ("moe", "compressed-tensors", ("in_proj_a", "in_proj_b")),
        ("moe", "awq", ("in_proj_a", "in_proj_b", "shared_expert")),
        ("moe-text", "gptq", ("in_proj_a", "in_proj_b", "shared_expert")),
    ],
)
def test_auto_is_all_of_all_linear_that_the_sglang_export_carries(models, tmp_path, config, quant, left_out):
    spec = model_spec(models(config, quant), ("auto",))
    all_linear = model_spec(spec.folder, ("all-linear",)).adapter.modules
    assert list(spec.adapter.modules) == [name for name in all_linear if not set(left_out) & set(name.split("."))]
    assert export(saved_run(tmp_path / "run", spec, random_adapter(spec)), tmp_path / "out", "--sglang") == 0


def test_the_exports_that_will_fail_are_known_from_the_headers(models, tmp_path):
    def obstacles(folder, *targets):
        listed = Checkpoint(folder, read_headers(folder))
        found = export_obstacles(model_spec(folder, targets).adapter, listed)
        assert list(found) == ["peft", "sglang", "merged"]
        return {form: reason for form, reason in found.items() if reason}

    assert obstacles(models("vision"), "auto") == obstacles(models("llama"), "all-linear") == {}
    assert "cannot carry in_proj_a (3 of" in obstacles(models("vision"), "auto", "in_proj_a")["sglang"]
    assert "text-only Qwen3.5" in obstacles(models("text"), "auto")["sglang"]
    headless = edited_copy(models("vision"), tmp_path / "m", lambda tensors: tensors.pop("mtp.fc.weight"))
    assert "lacks mtp.fc.weight" in obstacles(headless, "auto")["merged"]


@pytest.fixture
def llama_run(models, tmp_path):
    spec = model_spec(models("llama"))
    return saved_run(tmp_path / "run", spec, random_adapter(spec))


@pytest.mark.parametrize("flags", [[], ["--sglang"], ["--merge"]], ids=["peft", "sglang", "merged"])
def test_an_export_has_the_tokenizer_and_the_modes_of_the_umask(models, tmp_path, flags):
    spec = model_spec(models("llama"))
    before = os.umask(0o027)
    try:
        run = saved_run(tmp_path / "run", spec, random_adapter(spec))
        assert export(run, tmp_path / "out", *flags) == 0
    finally:
        os.umask(before)
    files = [*(tmp_path / "out").iterdir(), *run.rglob("*.safetensors")]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "out", spec.folder))
    assert ours.chat_template == theirs.chat_template and ours.get_vocab() == theirs.get_vocab()


@contextmanager
def disk_of(num_bytes):
    """Writing past this size fails in the kernel, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (num_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("command", ["export", "export --sglang", "export --merge", "synth"])
def test_a_full_disk_is_named_and_leaves_nothing_behind(models, llama_run, tmp_path, capsys, command):
    name, *flags = command.split()
    source = models("llama") if name == "synth" else llama_run
    with disk_of(30_000):
        status = main([name, str(source), str(tmp_path / "new/out"), *flags])
    assert status == 1 and "new/out could not be written" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [llama_run]


def test_a_run_whose_checkpoints_were_deleted_is_exported_from_its_adapter(llama_run, tmp_path):
    assert export(llama_run, tmp_path / "before", "--merge") == 0
    shutil.rmtree(llama_run / "checkpoints")
    assert export(llama_run, tmp_path / "after", "--merge") == 0
    before, after = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after"))
    assert before == after
