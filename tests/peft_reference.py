"""The same model and adapter in transformers + PEFT, on the CPU."""

import json
from unittest import mock

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers.models.qwen3_5 import modeling_qwen3_5

from tests.models import edited_copy

AWQ_COLUMN_SHIFTS = torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])


def without_awq(folder, destination):
    """A bf16 copy of an AWQ checkpoint, unpacked without the project's reader."""

    def unpack(words):
        return (words[..., None] >> AWQ_COLUMN_SHIFTS & 15).flatten(1)

    def expand(tensors):
        for stem in [name.removesuffix("qweight") for name in tensors if name.endswith("qweight")]:
            codes, zeros, scales = (
                unpack(tensors.pop(stem + "qweight")),
                unpack(tensors.pop(stem + "qzeros")),
                tensors.pop(stem + "scales"),
            )
            groups = (codes.unflatten(0, (len(scales), -1)) - zeros[:, None]) * scales[:, None].double()
            tensors[stem + "weight"] = groups.flatten(0, 1).T.bfloat16().contiguous()

    path = edited_copy(folder, destination, expand) / "config.json"
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "quantization_config"}))
    return destination


def load(model_folder, adapter_folder, dtype):
    """Fails unless transformers fills every weight from the checkpoint, and PEFT uses every key of the adapter."""
    model_class = getattr(transformers, json.loads((model_folder / "config.json").read_text())["architectures"][0])
    gpu_only = dict.fromkeys(["FusedRMSNormGated", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"])
    with mock.patch.multiple(modeling_qwen3_5, **gpu_only):
        base, report = model_class.from_pretrained(model_folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    model = PeftModel.from_pretrained(base, adapter_folder, is_trainable=True, torch_device="cpu")
    stored, used = load_file(adapter_folder / "adapter_model.safetensors"), get_peft_model_state_dict(model)
    assert stored.keys() == used.keys()
    assert all(torch.equal(used[name].to(dtype), tensor.to(dtype)) for name, tensor in stored.items())
    return model


def logprobs(model, prompt, response, temperature):
    logits = model(input_ids=torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).gather(1, torch.tensor(response)[:, None])[:, 0]


def gradients(model):
    """By serving name."""
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    return {name.removeprefix("base_model.model.").replace(".default", ""): g for name, g in trained.items()}
