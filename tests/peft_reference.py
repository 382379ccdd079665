"""The same model and adapter in transformers + PEFT, on the CPU."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from tests.models import edited_copy
from tests.rl.kernels.support import relative_error

SCALES = (".scales", ".weight_scale", ".weight_scale_inv")
SHIFTS = torch.arange(0, 32, 4)
MAX_TIE_GAP = 0.1  # between a random router's logits, whose standard deviation is about 1


def expand_awq(module):
    from sglang.kernels.ops.quantization.awq_triton import awq_dequantize_decomposition

    return awq_dequantize_decomposition(module["qweight"], module["scales"].double(), module["qzeros"]).T


def expand_gptq(module):
    codes = (module["qweight"][:, None] >> SHIFTS[:, None] & 15).flatten(0, 1)
    zeros = (module["qzeros"][..., None] >> SHIFTS & 15).flatten(1) + 1
    return ((codes - zeros[module["g_idx"]]) * module["scales"].double()[module["g_idx"]]).T


def expand_compressed(module, **arguments):
    from compressed_tensors.compressors.pack_quantized.base import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    return PackedQuantizationCompressor.decompress(module | {"weight_scale": module["weight_scale"].float()}, scheme)[
        "weight"
    ]


def expand_fp8(module, **arguments):
    """By transformers or, given the arguments of its weights, by the compressed-tensors library."""
    from compressed_tensors.compressors.naive_quantized.base import FloatQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    if not arguments:
        return Fp8Dequantize(None)._dequantize_one(module["weight"], module["weight_scale_inv"], torch.float32)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    in_fp32 = module | {"weight_scale": module["weight_scale"].float()}
    return FloatQuantizationCompressor.decompress(in_fp32, scheme)["weight"]


def dense_copy(folder, destination):
    """A bf16 copy of a checkpoint, unpacked by the libraries that serve its format, or by GPTQ's formula."""
    config = json.loads((folder / "config.json").read_text())
    declared = config.pop("quantization_config", {})
    weights = declared.get("config_groups", {}).get("group_0", {}).get("weights", {})
    readers = {"awq": expand_awq, "gptq": expand_gptq, "compressed-tensors": partial(expand_compressed, **weights)}
    is_fp8 = declared.get("quant_method") == "fp8" or weights.get("type") == "float"
    read = partial(expand_fp8, **weights) if is_fp8 else readers.get(declared.get("quant_method"))

    def expand(tensors):
        for stem in [name.rpartition(".")[0] + "." for name in tensors if name.endswith(SCALES)]:
            names = [name for name in tensors if name.startswith(stem) and not name.endswith(".bias")]
            module = {name.removeprefix(stem): tensors.pop(name) for name in names}
            tensors[stem + "weight"] = read(module).bfloat16().contiguous()

    (edited_copy(folder, destination, expand) / "config.json").write_text(json.dumps(config))
    return destination


def load_base(folder, dtype=torch.float32):
    """Fails unless transformers fills every weight from the checkpoint."""
    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    gpu_only = dict.fromkeys(["FusedRMSNormGated", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
    with mock.patch.multiple(modeling_qwen3_5, **gpu_only), mock.patch.multiple(modeling_qwen3_5_moe, **gpu_only):
        base, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return base


def load(model_folder, adapter_folder, dtype):
    """Fails unless PEFT uses every key of the adapter."""
    base = load_base(model_folder, dtype)
    model = PeftModel.from_pretrained(base, adapter_folder, is_trainable=True, torch_device="cpu")
    stored = load_file(adapter_folder / "adapter_model.safetensors")
    used = get_peft_model_state_dict(model)
    assert stored.keys() == used.keys()
    assert all(torch.equal(used[name].to(dtype), tensor.to(dtype)) for name, tensor in stored.items())
    return model


def logprobs(model, prompt, response, temperature):
    logits = model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).gather(1, torch.tensor(response)[:, None])[:, 0]


@contextmanager
def breaking_ties_as(model, choices):
    """Have the routers choose these experts for the first rows. Fails unless they are the best, or tie with those."""

    def choose(experts, router, inputs, outputs):
        logits, _, own = outputs
        chosen = torch.cat([torch.tensor(experts), own[len(experts) :]])
        chosen_logits = logits.float().gather(1, chosen)
        assert (logits.float().gather(1, own).sum(1) - chosen_logits.sum(1)).max() < MAX_TIE_GAP
        return logits, chosen_logits.softmax(1).to(logits.dtype), chosen

    routers = [module for module in model.modules() if type(module).__name__.endswith("TopKRouter")]
    with ExitStack() as hooks:
        for router, experts in zip(routers, choices, strict=True):
            hooks.enter_context(router.register_forward_hook(partial(choose, experts)))
        yield


def gradients(model):
    """By the names in the adapter's file."""
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {name.replace(".default", ""): g for name, g in trained.items()}


def check_gradients(our_gradients, wanted_gradients, bf16_gradients):
    """Ours must be about as close to PEFT's fp32 gradients as its own are in bf16."""
    assert our_gradients.keys() == wanted_gradients.keys()
    errors, yardsticks = (
        torch.tensor([relative_error(found[name], gradient) for name, gradient in wanted_gradients.items()])
        for found in (our_gradients, bf16_gradients)
    )
    assert errors.mean() < 1.25 * yardsticks.mean()
    assert errors.max() < 1.5 * yardsticks.max() < 0.1
