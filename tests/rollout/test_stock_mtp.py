"""SGLang's own Qwen3.5 MTP model says how a real checkpoint's head is to be read."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from lockstep.launch.cli import main
from lockstep.rl.formats.weights import Weights
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.model.decoder import MtpHead
from lockstep.rl.model.projection import projections
from lockstep.rollout.actor import ENVIRONMENT
from tests.models import model_spec, random_adapter, random_tokens, with_mtp
from tests.rl.formats.export.support import saved_run
from tests.rl.kernels.support import noise, relative_error

CPU = torch.device("cpu")
TOKENS = torch.tensor(random_tokens(70))


def causal_attention(layer, q, k, v, batch):
    q, k, v = (x.unflatten(1, (-1, layer.head_dim)).transpose(0, 1) for x in (q, k, v))
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scaling, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def run_stock(folder, embedding, hidden):
    """Its modules and loader, in fp32 on their plain torch paths. Three GPU kernels have none and get stand-ins."""
    os.environ.update(ENVIRONMENT)
    from sglang.srt import distributed
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.dp_attention import initialize_dp_attention
    from sglang.srt.layers.rotary_embedding import base
    from sglang.srt.model_executor.forward_batch_info import ForwardMode
    from sglang.srt.models import qwen2_moe, qwen3_5, qwen3_5_mtp
    from sglang.srt.runtime_context import get_context
    from sglang.srt.server_args import ServerArgs

    arguments = ServerArgs(model_path="dummy", device="cpu")
    get_context().set_server_args(arguments)
    if not distributed.model_parallel_is_initialized():
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel()
    config = ModelConfig(str(folder), is_draft_model=True, enable_multimodal=False)
    initialize_dp_attention(arguments, config)
    base._is_cpu = True  # else it looks for vLLM's kernel
    qwen3_5.RadixAttention.forward = causal_attention
    qwen3_5.fused_sigmoid_mul = lambda x, gate, inplace: x * gate.sigmoid().view_as(x)
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, w, shared, out: out.add_(shared * (x @ w.view(-1, 1)).sigmoid())

    model = qwen3_5_mtp.Qwen3_5ForCausalLMMTP(config.hf_config)
    for module in model.modules():
        if hasattr(module, "_forward_method"):
            module._forward_method = module.forward_native
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan)  # so that one which is not loaded shows
        model.load_weights(load_file(folder / "model.safetensors").items())
        model.model.embed_tokens.weight[: len(embedding)] = embedding
    model.logits_processor.forward = lambda tokens, hidden, *_: hidden
    batch = SimpleNamespace(
        forward_mode=ForwardMode.EXTEND,
        spec_info=SimpleNamespace(hidden_states=hidden.float()),
        mm_input_embeds=None,
        attn_cp_metadata=None,
        contains_mm_inputs=lambda: False,
        input_ids=TOKENS,
    )
    return model(TOKENS, torch.arange(len(TOKENS)), batch)


@pytest.mark.parametrize(("config", "quant"), [("vision", None), ("moe", None), ("moe", "awq+mtp")])
@torch.no_grad()
def test_our_adapted_head_is_sglangs_on_the_merged_export(host, models, tmp_path, config, quant):
    spec = with_mtp(model_spec(models(config, quant)))
    merged = tmp_path / "merged"
    adapter = {name: 4 * factor for name, factor in random_adapter(spec).items()}  # so that every pair matters
    assert main(["export", str(saved_run(tmp_path / "run", spec, adapter)), str(merged), "--merge"]) == 0
    published = json.loads((merged / "config.json").read_text())
    published["text_config"] |= {"full_attention_interval": 2, "hidden_act": "silu"}
    (merged / "config.json").write_text(json.dumps(published))

    weights = Weights(spec, CPU)
    hidden = noise(CPU, len(TOKENS), 128)
    head = MtpHead(weights)
    embedding = weights.tensor("embedding.word_embeddings.weight")
    theirs = host.run(run_stock, merged, embedding, hidden)

    def error(tensors):
        for projection in projections(head):
            projection.load_adapter(tensors)
        return relative_error(head(embedding[TOKENS], hidden, Sequences.whole([len(TOKENS)], CPU)), theirs)

    without_each = [
        error({name: tensor * (not name.startswith(f"{module}.")) for name, tensor in adapter.items()})
        for module in spec.adapter.mtp.modules
    ]
    assert error(adapter) < 0.01 and min(without_each) > 5 * error(adapter)
