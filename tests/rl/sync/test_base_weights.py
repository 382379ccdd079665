import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.errors import SyncError
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.names import FACTORS, NameTable, factor_name
from tests.megatron_state_dict import to_megatron, to_serving
from tests.models import CONFIGS
from tests.trainer import stock


def random_weights(names, single_experts=False):
    shapes = {}
    for entry in names.entries.values():
        singles = entry.single_experts() if entry.is_experts and single_experts else []
        shapes |= {f"{m}.weight": shape for expert in singles for m, shape in expert.items()} or entry.tensors()
    return {name: torch.randn(shape) for name, shape in shapes.items()}


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(second[name], t) for name, t in first.items())


@st.composite
def tables(draw):
    config = CONFIGS[draw(st.sampled_from(list(CONFIGS)))]
    groups = draw(st.integers(1, 3))
    small = st.integers(1, 3)
    sizes = dict(
        hidden_size=8,
        vocab_size=8,
        intermediate_size=4,
        moe_intermediate_size=draw(small),
        num_key_value_heads=groups,
        num_attention_heads=groups * draw(small),
        head_dim=8 * draw(small),
        num_experts=draw(small),
        num_experts_per_tok=1,
        mtp_num_hidden_layers=draw(st.integers(0, 1)),
    )
    config = config | ({"text_config": config["text_config"] | sizes} if "text_config" in config else sizes)
    return NameTable(parse_geometry(config | {"tie_word_embeddings": draw(st.booleans())}))


@given(
    names=tables(),
    single_experts=st.booleans(),
    prefix=st.sampled_from(["", "module.", "language_model.", "module.module.language_model."]),
    layer=st.sampled_from(["mtp_model_layer", "transformer_layer"]),
)
def test_serving_to_megatron_and_back_is_the_identity(names, single_experts, prefix, layer):
    def spelled(key):
        return prefix + key.replace("mtp_model_layer", layer)

    weights = random_weights(names, single_experts)
    state_dict = {spelled(key): tensor for key, tensor in to_megatron(names, weights).items()}
    assert same(to_serving(names, state_dict, single_experts), weights)
    modules = [module for entry in names.entries.values() if entry.is_projection for module in entry.parts]
    factors = [factor_name(module, factor) for module in modules for factor in FACTORS]
    assert [names.to_serving(spelled(names.to_megatron(name))) for name in factors] == factors


@pytest.mark.parametrize("device", [torch.device("cpu")], indirect=True, ids=["cpu"])
@pytest.mark.parametrize("config", ["vision", "moe"])
def test_stock_megatron_with_mtp_takes_every_key_and_gives_the_weights_back(trainer_host, config):
    geometry = parse_geometry(CONFIGS[config] | {"tie_word_embeddings": False})
    names = NameTable(geometry)
    weights = random_weights(names)
    state_dict, heads = trainer_host.run(stock.through_stock_model, geometry, to_megatron(names, weights))
    assert any(key.startswith("mtp.layers.0.mtp_model_layer.") for key in state_dict)
    assert same(to_serving(names, state_dict), weights)
    # Megatron's own split of its fused weight gives the serving modules' rows.
    q, k, v = (
        weights[f"mtp.layers.0.self_attn.{x}_proj.weight"].T.unflatten(1, (-1, geometry.heads.dim)) for x in "qkv"
    )
    assert all(map(torch.equal, heads, (q[:, 0::2], k, v, q[:, 1::2])))


def test_an_unknown_or_lone_tensor_is_named():
    names = NameTable(parse_geometry(CONFIGS["moe"]))
    with pytest.raises(SyncError, match=r"'decoder\.layers\.0\.mlp\.linear_fc1\.weight' has no serving name"):
        to_serving(names, {"decoder.layers.0.mlp.linear_fc1.weight": torch.zeros(1)})
    with pytest.raises(SyncError, match=r"'mtp\.head\.weight' has no Megatron key"):
        to_megatron(names, {"mtp.head.weight": torch.zeros(1)})
    with pytest.raises(SyncError, match=r"self_attn\.k_proj\.weight is missing"):
        to_megatron(names, {"mtp.layers.0.self_attn.q_proj.weight": torch.zeros(1)})
