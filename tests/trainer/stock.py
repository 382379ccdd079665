"""Qwen3.5 from Megatron's own modules, with an MTP block: the authority on Megatron's keys and layouts."""

from functools import partial
from unittest import mock

import torch


class Norm(torch.nn.Module):
    """Megatron's own needs TransformerEngine."""

    def __init__(self, config, hidden_size, eps):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x):
        return x


def layer_spec(g, is_attention):
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.ssm import gated_delta_net as gdn
    from megatron.core.tensor_parallel import ColumnParallelLinear as Column
    from megatron.core.tensor_parallel import RowParallelLinear as Row
    from megatron.core.transformer import ModuleSpec, attention, mlp, transformer_layer
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.moe import experts, moe_layer, shared_experts

    slots = attention.SelfAttentionSubmodules(Column, DotProductAttention, Row, q_layernorm=Norm, k_layernorm=Norm)
    mixer = ModuleSpec(attention.SelfAttention, {"attn_mask_type": AttnMaskType.causal}, slots)
    if not is_attention:
        mixer = ModuleSpec(
            gdn.GatedDeltaNet, {}, gdn.GatedDeltaNetSubmodules(in_proj=Column, out_norm=Norm, out_proj=Row)
        )
    linears = {"submodules": mlp.MLPSubmodules(linear_fc1=Column, linear_fc2=Row)}
    feed_forward = partial(mlp.MLP.as_mlp_submodule, **linears)
    if g.experts:
        parts = {"experts": experts.SequentialMLP, "shared_experts": shared_experts.SharedExpertMLP}
        slots = moe_layer.MoESubmodules(**{name: partial(part, **linears) for name, part in parts.items()})
        feed_forward = partial(moe_layer.MoELayer, submodules=slots)
    slots = transformer_layer.TransformerLayerSubmodules(
        **dict(input_layernorm=Norm, self_attention=mixer, self_attn_bda=get_bias_dropout_add),
        **dict(pre_mlp_layernorm=Norm, mlp=feed_forward, mlp_bda=get_bias_dropout_add),
    )
    return ModuleSpec(transformer_layer.TransformerLayer, submodules=slots)


def build(g):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.tensor_parallel import ColumnParallelLinear
    from megatron.core.transformer import ModuleSpec, TransformerConfig
    from megatron.core.transformer import multi_token_prediction as mtp
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    d = g.delta
    e = g.experts
    moe = e and dict(num_moe_experts=e.count, moe_router_topk=e.top_k, moe_ffn_hidden_size=e.size)
    moe = moe and moe | dict(moe_shared_expert_intermediate_size=g.mlp_size, moe_shared_expert_gate=True)
    config = TransformerConfig(
        **dict(num_layers=g.num_layers, hidden_size=g.hidden_size, ffn_hidden_size=g.mlp_size, mtp_num_layers=1),
        **dict(num_attention_heads=g.heads.num_groups * g.heads.per_group, num_query_groups=g.heads.num_groups),
        **dict(kv_channels=g.heads.dim, qk_layernorm=True, attention_output_gate=True, normalization="RMSNorm"),
        **dict(gated_linear_unit=True, activation_func=torch.nn.functional.silu, add_bias_linear=False),
        **dict(transformer_impl="local", use_cpu_initialization=True, deterministic_mode=True),
        **dict(experimental_attention_variant="gdn", gdn_kernel_backend="torch"),
        **dict(linear_attention_freq=g.attention_interval, linear_conv_kernel_dim=d.conv_width),
        **dict(linear_num_key_heads=d.num_key_heads, linear_num_value_heads=d.num_value_heads),
        **dict(linear_key_head_dim=d.key_dim, linear_value_head_dim=d.value_dim),
        **(moe or {}),
    )
    block = TransformerBlockSubmodules([layer_spec(g, g.is_attention(i)) for i in range(g.num_layers)], Norm)
    slots = mtp.MultiTokenPredictionLayerSubmodules(
        enorm=Norm, hnorm=Norm, layer_norm=Norm, eh_proj=ColumnParallelLinear, mtp_model_layer=layer_spec(g, True)
    )
    head = mtp.MultiTokenPredictionBlockSubmodules([ModuleSpec(mtp.MultiTokenPredictionLayer, submodules=slots)])
    with (
        mock.patch("megatron.core.ssm.gated_delta_net.common.HAVE_FLA", True),
        mock.patch.object(mtp, "is_inference_column_parallel_linear", lambda module: False),
    ):
        return GPTModel(config, block, g.vocab_size, 64, position_embedding_type="none", mtp_block_spec=head)


@torch.no_grad()
def through_stock_model(g, tensors):
    """The model's state dict once it has loaded `tensors`, and the MTP layer's query, key, value and gate weights."""
    from lockstep.rl.config import TrainerConfig
    from lockstep.trainer.distributed import initialize

    initialize(torch.device("cpu"), TrainerConfig())
    model = build(g)
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    assert not unexpected and all(key.endswith("_extra_state") for key in missing), (missing, unexpected)
    attention = model.mtp.layers[0].mtp_model_layer.self_attention
    heads = attention.get_query_key_value_tensors(torch.eye(g.hidden_size)[:, None], output_gate=True)
    return dict(model.state_dict()), [head[:, 0].clone() for head in heads]
