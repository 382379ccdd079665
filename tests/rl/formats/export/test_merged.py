"""A merge keeps an update that is far smaller than the gap between two bf16 values."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from lockstep.launch.cli import main
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export import rounding
from lockstep.rl.formats.export.rounding import Tally, add_update
from tests import peft_reference
from tests.models import EVERYTHING, edited_copy, model_spec, random_adapter, random_tokens
from tests.rl.formats.export.support import saved_run


def merge(run, destination):
    assert main(["export", str(run), str(destination), "--merge"]) == 0
    return destination


def in_fp16(tensors):
    """With values that bf16 does not hold."""
    tensors.update({name: (tensor.float() * 1.003).half() for name, tensor in tensors.items()})


@pytest.mark.parametrize("kind", ["bf16", "fp16", "awq"])
def test_a_small_update_is_kept_and_the_printed_share_is_the_true_one(models, tmp_path, capsys, kind):
    folder = models("llama", "awq" if kind == "awq" else None)
    if kind == "fp16":
        folder = edited_copy(folder, tmp_path / "base", in_fp16, dtype="float16")
    spec = model_spec(folder)
    adapter = {name: t / 1000 if "lora_B" in name else t for name, t in random_adapter(spec).items()}
    merged = Checkpoint(merge(saved_run(tmp_path / "run", spec, adapter), tmp_path / "out"))

    base = Checkpoint(folder)
    added = []
    updates = []
    for module, lora in spec.adapter.modules.items():
        before = base.tensor(f"{module}.weight", "cpu").bfloat16()
        after = merged.tensor(f"{module}.weight", "cpu")
        assert after.dtype == torch.bfloat16
        added.append((after.double() - before.double()).flatten())
        update = lora.scale * adapter[f"{module}.lora_B.weight"] @ adapter[f"{module}.lora_A.weight"]
        updates.append(update.double().flatten())
    share = float(torch.cat(added) @ torch.cat(updates) / torch.cat(updates).square().sum())
    printed = re.search(r"keep ([\d.]+)% of the adapter's update", capsys.readouterr().out)
    assert 0.95 < share < 1.05
    assert float(printed[1]) == pytest.approx(100 * share, abs=0.3)


def test_the_logprob_gain_of_a_small_step_is_kept(models, tmp_path):
    spec = model_spec(models("llama"), rank=32)
    pair = (random_tokens(10), random_tokens(60))
    adapter = spec.adapter.fresh(0)
    fresh = saved_run(tmp_path / "fresh", spec, adapter)
    model = peft_reference.load(spec.folder, fresh / "adapter", torch.float32)
    before = peft_reference.logprobs(model, *pair, 1.0).mean()
    before.backward()
    for name, gradient in peft_reference.gradients(model).items():  # Adam's first step at the default rate
        adapter[name.removeprefix("base_model.model.")] += 1e-5 * gradient.sign()
    run = saved_run(tmp_path / "run", spec, adapter)

    with torch.no_grad():
        adapted = peft_reference.load(spec.folder, run / "adapter", torch.float32)
        merged = peft_reference.load_base(merge(run, tmp_path / "out"))
        gain, kept = (peft_reference.logprobs(m, *pair, 1.0).mean() - before for m in (adapted, merged))
    assert 0.9 < kept / gain < 1.1


def test_a_merge_repeats_to_the_byte_with_any_number_of_threads(models, tmp_path):
    spec = model_spec(models("moe"), EVERYTHING)
    run = saved_run(tmp_path / "run", spec, random_adapter(spec))
    first = merge(run, tmp_path / "first")
    num_threads = torch.get_num_threads()
    torch.set_num_threads(num_threads + 1)
    try:
        second = merge(run, tmp_path / "second")
    finally:
        torch.set_num_threads(num_threads)
    assert all(path.read_bytes() == (second / path.name).read_bytes() for path in first.iterdir())


def test_what_training_keeps_exact_of_an_fp16_base_stays_exact(models, tmp_path):
    spec = model_spec(edited_copy(models("text"), tmp_path / "base", in_fp16))
    base = load_file(spec.folder / "model.safetensors")
    merged = Checkpoint(merge(saved_run(tmp_path / "run", spec, random_adapter(spec)), tmp_path / "out"))
    for part in ("conv1d.weight", "A_log", "norm.weight"):
        name = f"model.layers.0.linear_attn.{part}"
        assert torch.equal(merged.tensor(name, "cpu").float(), base[name].float())


@given(value=st.sampled_from([-3.0, -1.0, -0.01, 0.0, 0.37, 1.0]), steps=st.integers(-40, 40), seed=st.integers(0, 99))
def test_each_weight_becomes_a_neighbour_of_its_sum_and_their_mean_is_the_sum(value, steps, seed):
    weight = torch.full((300, 301), value, dtype=torch.bfloat16)
    update = steps * 2.0**-13
    exact = float(weight[0, 0]) + update
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounding, "VALUES_AT_ONCE", 1 << 15)
        add_update(weight, torch.ones(1, 301).bfloat16(), torch.ones(300, 1).bfloat16(), update, seed, Tally())
    low = weight.min()
    high = weight.max()
    assert float(low) <= exact <= float(high) and high in (low, torch.nextafter(low, low + 1))
    assert abs(float(weight.double().mean()) - exact) <= float(high - low) / 100
