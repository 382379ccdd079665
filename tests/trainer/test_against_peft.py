"""Agreement is not correctness: the trainer against transformers + PEFT in fp32.

The yardstick is how far transformers + PEFT moves from its own fp32 result when it runs in bf16. All three break
a router's ties alike, since one token with another expert would outweigh all rounding.
"""

import pytest
import torch
from safetensors.torch import load_file

from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import write_adapter
from tests import peft_reference
from tests.models import model_spec, random_adapter, random_tokens, targets_for
from tests.trainer.inside import expert_choices, gradients

PAIRS = [(random_tokens(n), random_tokens(30, seed=n)) for n in (1, 63, 64, 65, 130)]
PAIRS += [(random_tokens(100), random_tokens(30, seed)) for seed in range(2)]  # a group, whose prompt is trained once
ADVANTAGES = [1.0, -0.5, 0.25, -1.5, 0.75, 1.0, -0.5]
OTHER_FORMS = [
    *[("qwen2", None), ("qwen2", "gptq"), ("qwen2", "fp8-dynamic"), ("qwen3", "compressed-tensors")],
    *[("qwen3", "fp8"), ("qwen3-moe", "awq"), ("qwen3-moe", "fp8"), ("qwen3-moe", "fp8-dynamic")],
]


def peft_results(model_folder, adapter_folder, dtype, choices):
    model = peft_reference.load(model_folder, adapter_folder, dtype)
    logprobs = []
    for (prompt, response), experts in zip(PAIRS, choices, strict=True):
        with peft_reference.breaking_ties_as(model, experts):
            logprobs.append(peft_reference.logprobs(model, prompt, response, 0.7))
    (-sum(a * lp.mean() for a, lp in zip(ADVANTAGES, logprobs, strict=True)) / len(PAIRS)).backward()
    return torch.cat(logprobs).detach(), peft_reference.gradients(model)


@pytest.mark.parametrize(
    ("config", "quant"),
    [
        *[("vision", "awq"), ("text", None), ("real-heads", None), ("llama", "awq")],
        *[("moe", "awq"), ("moe", None), ("moe-text", "compressed-tensors"), ("moe-text", "gptq")],
        *[("qwen2-yarn", "awq"), ("qwen3", None), ("qwen3-moe", None), ("text-yarn", None)],
        *[("moe", "fp8"), ("text", "fp8-dynamic")],
        *[pytest.param(*case, marks=pytest.mark.slow) for case in OTHER_FORMS],
    ],
)
def test_logprobs_and_gradients_are_as_close_as_bf16_allows(build, models, tmp_path, config, quant):
    folder = models(config, quant)
    spec = model_spec(folder, targets_for(config), storage="packed")
    checkpoint = Checkpoint(folder)
    adapter = random_adapter(spec)
    policy = build(spec, tokens_per_batch=200, share_prefixes=True, max_grad_norm=0.0)
    data = policy.on_policy(PAIRS, ADVANTAGES)
    policy.train(data, 0.0)
    ours = torch.cat([torch.tensor(datum.sampled_logprobs) for datum in data])
    by_serving_name = policy.trainer.apply(gradients).renamed(checkpoint.names.to_serving).tensors()
    write_adapter(tmp_path, by_serving_name, spec.adapter, str(folder), checkpoint.geometry.family)
    our_gradients = load_file(tmp_path / "adapter_model.safetensors")

    write_adapter(tmp_path, adapter, spec.adapter, str(folder), checkpoint.geometry.family)
    dense = peft_reference.dense_copy(folder, tmp_path / "dense")
    choices = [policy.trainer.apply(expert_choices, datum) for datum in data]
    wanted, wanted_gradients = peft_results(dense, tmp_path, torch.float32, choices)
    bf16, bf16_gradients = peft_results(dense, tmp_path, torch.bfloat16, choices)
    assert (ours - wanted).abs().mean() < 1.25 * (bf16 - wanted).abs().mean() < 0.1
    peft_reference.check_gradients(our_gradients, wanted_gradients, bf16_gradients)
