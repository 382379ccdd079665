"""Unhooked SGLang, with its own model, kernels and LoRA manager, serves an exported adapter."""

import os

import numpy as np
import pytest
import torch

from lockstep.launch.cli import main
from lockstep.rl.datum import Datum
from lockstep.rl.model.geometry import layer_types
from lockstep.rollout.actor import ENVIRONMENT
from tests.hosts import Host, make_trainer
from tests.models import CONFIGS, VISION, make_model, model_spec, random_adapter, random_tokens
from tests.rl.formats.export.support import saved_run

PROMPTS = [random_tokens(length) for length in (20, 70, 130)]
TARGETS = "q_proj k_proj v_proj o_proj in_proj_qkv in_proj_z out_proj gate_proj up_proj down_proj".split()
# SGLang's kernels are written for the real head sizes.
SIZES = dict(
    hidden_size=1024,
    vocab_size=1024,
    num_attention_heads=8,
    head_dim=256,
    dtype="bfloat16",
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_hidden_layers=4,
    layer_types=layer_types(4, 4),
    full_attention_interval=4,
    attn_output_gate=True,
    intermediate_size=512,
    num_experts=8,
    num_experts_per_tok=2,
    eos_token_id=None,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=1e7,
        partial_rotary_factor=0.25,
        mrope_section=[11, 11, 10],
        mrope_interleaved=True,
    ),
)
TOWER = VISION | dict(hidden_size=128, intermediate_size=128, out_hidden_size=1024, deepstack_visual_indexes=[])


def serve(model, adapter, store):
    os.environ.update(ENVIRONMENT, SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{store}")
    import sglang

    engine = sglang.Engine(
        model_path=str(model),
        enable_lora=True,
        lora_paths={"ours": str(adapter)},
        max_loras_per_batch=2,
        host="127.0.0.1",
        skip_tokenizer_init=True,
        enable_multimodal=False,
        grammar_backend="none",
        attention_backend="triton",
        mm_attention_backend="sdpa",
        sampling_backend="pytorch",
        disable_cuda_graph=True,
        disable_radix_cache=True,
        max_running_requests=4,
        max_total_tokens=2048,
        context_length=512,
        mem_fraction_static=0.95,
        dtype="bfloat16",
        log_level="warning",
    )
    outputs = engine.generate(
        input_ids=list(map(list, PROMPTS)),
        sampling_params={"max_new_tokens": 40, "ignore_eos": True},
        return_logprob=True,
        lora_path=["ours"] * len(PROMPTS),
    )
    return [output["meta_info"]["output_token_logprobs"] for output in outputs]


@pytest.mark.parametrize(
    "device", [pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)], indirect=True, ids=["cuda"]
)
@pytest.mark.parametrize("family", ["vision", "moe"])
def test_its_logprobs_are_near_ours_and_far_from_the_bases(trainer_host, device, tmp_path, family):
    sizes = {key: value for key, value in SIZES.items() if key != "num_experts" or family == "moe"}
    config = CONFIGS[family] | {"text_config": CONFIGS[family]["text_config"] | sizes, "vision_config": TOWER}
    spec = model_spec(make_model(tmp_path / "model", config), TARGETS, rank=12)
    host = Host()
    adapter = random_adapter(spec)
    run = saved_run(tmp_path / "run", spec, adapter)
    assert main(["export", str(run), str(tmp_path / "export"), "--sglang"]) == 0
    try:
        served = host.run(serve, spec.folder, tmp_path / "export", tmp_path / "store")
    finally:
        host.close()

    theirs = torch.tensor([step[0] for steps in served for step in steps])
    data = [Datum(prompt, [step[1] for step in steps]) for prompt, steps in zip(PROMPTS, served, strict=True)]

    def gap(tensors):
        ours = make_trainer(trainer_host, spec, device, tensors).logprobs(data, temperature=1.0)
        return float((torch.from_numpy(np.concatenate(ours)) - theirs).abs().mean())

    near = gap(adapter)
    far = gap(spec.adapter.fresh(0))
    without_delta_net = gap({name: tensor * ("in_proj" not in name) for name, tensor in adapter.items()})
    print(f"mean logprob gap: {near:.4f} to ours, {far:.4f} to the base, {without_delta_net:.4f} without in_proj")
    assert near < 0.05 and far > 20 * near and without_delta_net > 3 * near
