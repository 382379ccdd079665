"""What an adapter adds to each weight, as PEFT reads it and as Lockstep does."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, inject_adapter_in_model, load_peft_weights, set_peft_model_state_dict
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn

from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.model.names import factor_name, is_expert_stack
from lockstep.rl.verify.stored import PREFIX

ADAPTER_NAME = "default"
NUM_PROBES = 4


@dataclass(frozen=True)
class Update:
    """Adds `scale * b @ a` to a weight. For a stack of experts, both factors have the expert as their first axis."""

    b: Tensor
    a: Tensor
    scale: float

    def of_expert(self, expert: int) -> "Update":
        return Update(self.b[expert], self.a[expert], self.scale)

    def added_to(self, weight: Tensor) -> Tensor:
        """The adapted weight, in fp32."""
        return torch.addmm(weight.float(), self.b.to(weight.device), self.a.to(weight.device), alpha=self.scale)

    def probe(self) -> Tensor:
        """Its product with a few fixed random vectors, which tells updates apart without forming them."""
        vectors = torch.randn(self.a.shape[-1], NUM_PROBES, generator=torch.Generator().manual_seed(0))
        return self.scale * (self.b @ (self.a @ vectors))


type Updates = Mapping[str, Update]  # by the weight's name inside transformers' text model


def peft_updates(folder: Path, text_model: nn.Module) -> Updates:
    """Let PEFT load an adapter into a copy of a model on the meta device, and take the factors from its layers."""
    tensors = load_peft_weights(str(folder), device="cpu")
    inner = _without_storage(text_model)
    if any(".language_model." in name for name in tensors):
        inner = nn.ModuleDict({"language_model": inner})
    model = nn.ModuleDict({"model": inner})
    config = LoraConfig.from_pretrained(str(folder))
    config.init_lora_weights = True  # some other starts read the base weights
    config.lora_dropout = 0.0
    inject_adapter_in_model(config, model, ADAPTER_NAME)
    set_peft_model_state_dict(model, tensors, ADAPTER_NAME)
    model.requires_grad_(False)

    updates = {}
    for path, layer in model.named_modules():
        module = PREFIX.sub("", path).replace(".base_layer", "")
        if isinstance(layer, ParamWrapper):
            b, a, scale = layer.get_delta_factors(ADAPTER_NAME)
            updates[f"{module}.{layer.parameter_name}"] = Update(b, a, scale)
        elif isinstance(layer, LoraLayer) and ADAPTER_NAME in layer.lora_A:
            b = layer.lora_B.get_parameter(f"{ADAPTER_NAME}.weight")
            a = layer.lora_A.get_parameter(f"{ADAPTER_NAME}.weight")
            updates[f"{module}.weight"] = Update(b, a, layer.scaling[ADAPTER_NAME])
    return updates


def lockstep_updates(adapter: Adapter) -> Updates:
    """Take each weight's update from Lockstep's reading of an adapter."""
    updates = {}
    for module, lora in adapter.spec.modules.items():
        name = PREFIX.sub("", module if is_expert_stack(lora.weight) else f"{module}.weight")
        b = adapter.tensors[factor_name(module, "lora_B")]
        a = adapter.tensors[factor_name(module, "lora_A")]
        updates[name] = Update(b, a, lora.scale)
    return updates


def update_gaps(ours: Updates, theirs: Updates) -> dict[str, float]:
    """For each weight, the difference between two updates as a fraction of the larger one.

    A small update is lost in the rounding of a layer's output, so a wrong scale shows only here.
    """
    gaps = {}
    for name in {**theirs, **ours}:
        our_probe = ours[name].probe() if name in ours else torch.zeros(())
        their_probe = theirs[name].probe() if name in theirs else torch.zeros(())
        size = max(our_probe.norm().item(), their_probe.norm().item())
        gaps[name] = (our_probe - their_probe).norm().item() / size if size else 0.0
    return gaps


def _without_storage(model: nn.Module) -> nn.Module:
    """A copy whose weights are views of one zero on the CPU. PEFT puts its factors where the base weights are."""
    copy = deepcopy(model)
    empty = {name: torch.zeros(()).expand(weight.shape) for name, weight in copy.state_dict().items()}
    copy.load_state_dict(empty, assign=True)
    return copy
