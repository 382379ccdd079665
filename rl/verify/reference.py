"""The checkpoint in transformers' own config, modules and rotary embedding, loaded one layer at a time."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, MODEL_MAPPING

from lockstep.rl.verify.stored import StoredTensors
from lockstep.rl.verify.updates import Updates, peft_updates

type Rotary = tuple[Tensor, Tensor]  # cosines and sines, [batch, tokens, rotated channels]

CPU = torch.device("cpu")
HEAD_ROWS_AT_ONCE = 8192
# With these values in its module, Gated DeltaNet is plain torch on any device, whatever is installed.
WITHOUT_KERNELS = {
    "FusedRMSNormGated": None,
    "causal_conv1d_fn": None,
    "chunk_gated_delta_rule": None,
    "is_fast_path_available": True,  # or it advises installing them
}


class CannotCompare(Exception):
    """transformers or PEFT refuses what Lockstep has read."""


@contextmanager
def refusal_as(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # both libraries raise errors of many kinds for a file that they refuse
        reason = " ".join(str(error).split())
        raise CannotCompare(f"{problem}: {reason:.300}") from error


class Reference:
    """Hidden states are [batch, tokens, hidden]. An adapter is merged into the weights in fp32."""

    def __init__(self, folder: Path, adapter_folder: Path | None, device: torch.device) -> None:
        self.device = device
        declared = json.loads((folder / "config.json").read_bytes())
        with refusal_as("transformers cannot build the model from its config.json"):
            config_class = CONFIG_MAPPING[declared["model_type"]]
            self.config = config_class.sub_configs.get("text_config", config_class).from_pretrained(folder)
            self.model = meta_model(self.config)
        with refusal_as("The safetensors library cannot read the weights"):
            self.stored = StoredTensors(folder)
        self.updates: Updates = {}
        if adapter_folder is not None:
            with refusal_as("PEFT cannot load the adapter"):
                self.updates = peft_updates(adapter_folder, self.model)

    def embed(self, tokens: Tensor) -> Tensor:
        table = self.stored.read("embed_tokens.weight", CPU)
        return table[tokens.cpu()].to(self.device, torch.float32)

    def rotary(self, positions: Tensor, theta_factor: float = 1.0) -> Rotary:
        """The rotary embedding of one sequence, with the config's `rope_theta` multiplied by `theta_factor`.

        `positions` is [tokens] or, with an image, [3, tokens].
        """
        config = deepcopy(self.config)
        config.rope_parameters["rope_theta"] *= theta_factor
        embedding = type(self.model.rotary_emb)(config).to(self.device)
        return embedding(torch.zeros((), device=self.device), positions.unsqueeze(-2).to(self.device))

    def load(self, path: str, dtype: torch.dtype = torch.float32) -> nn.Module:
        """The module of the text model at this path, such as `layers.3` or `norm`, with its weights."""
        module = deepcopy(self.model.get_submodule(path))
        for name, expected in list(module.named_parameters()):
            owner_path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(owner_path)
            delattr(owner, attribute)
            if owner_path.endswith("experts"):
                setattr(owner, attribute, _ExpertStack(self, f"{path}.{name}", dtype))
            else:
                setattr(owner, attribute, self.weight(f"{path}.{name}", expected.shape).to(dtype))
        return module

    def run_layer(self, layer: nn.Module, hidden: Tensor, rotary: Rotary) -> Tensor:
        mask = _causal_mask(hidden) if hasattr(layer, "self_attn") else None
        return layer(hidden, position_embeddings=rotary, attention_mask=mask)

    def run_block(self, block: nn.Module, name: str, hidden: Tensor, rotary: Rotary) -> Tensor:
        """The output of one of a layer's norms, its attention or its MLP."""
        if name != "self_attn":
            return block(hidden)
        cosines, sines = rotary
        rounded = (cosines.to(hidden.dtype), sines.to(hidden.dtype))
        return block(hidden, position_embeddings=rounded, attention_mask=_causal_mask(hidden))[0]

    def logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """The logprob of each position's target, from hidden states after the final norm."""
        head = self.stored.read("lm_head.weight" if "lm_head.weight" in self.stored else "embed_tokens.weight", CPU)
        target_rows = head[targets.cpu()].to(self.device, torch.float32)
        normalizers = []
        for rows in head.split(HEAD_ROWS_AT_ONCE):
            logits = hidden @ rows.to(self.device, torch.float32).T
            normalizers.append(logits.logsumexp(-1))
        return (hidden * target_rows).sum(-1) - torch.stack(normalizers).logsumexp(0)

    def weight(self, name: str, shape: torch.Size) -> Tensor:
        """A tensor of this shape, with the adapter's update."""
        if name not in self.stored:
            raise CannotCompare(f"transformers needs {name}, which the checkpoint lacks.")
        weight = self.stored.read(name, self.device)
        if weight.shape != shape:
            raise CannotCompare(f"transformers takes {name} to be {list(shape)}, but it is {list(weight.shape)}.")
        return self.updates[name].added_to(weight) if name in self.updates else weight


class _ExpertStack:
    """Stands in for a stack of experts' weights, which transformers indexes by expert, and expands one at a time.

    One layer of the 122B model's experts would take 9 GiB in fp32.
    """

    def __init__(self, reference: Reference, name: str, dtype: torch.dtype) -> None:
        self.stored = reference.stored
        self.device = reference.device
        self.dtype = dtype
        self.update = reference.updates.get(name)
        self.stack = self.stored.read(name, self.device) if name in self.stored else None
        self.parent, _, stack_name = name.rpartition(".")
        self.modules = ["gate_proj", "up_proj"] if stack_name == "gate_up_proj" else [stack_name]

    def __getitem__(self, index: Tensor) -> Tensor:
        expert = int(index)
        if self.stack is not None:
            weight = self.stack[expert]
        else:
            names = [f"{self.parent}.{expert}.{module}.weight" for module in self.modules]
            weight = torch.cat([self.stored.read(name, self.device) for name in names])
        if self.update is not None:
            weight = self.update.of_expert(expert).added_to(weight)
        return weight.to(self.dtype)


def meta_model(config: Any) -> Any:
    """The model without weights, built to use nothing but plain torch."""
    config._attn_implementation = "eager"
    config._experts_implementation = "eager"
    model_class = MODEL_MAPPING[type(config)]
    source = import_module(model_class.__module__)
    with ExitStack() as patches, torch.device("meta"):
        for name, value in WITHOUT_KERNELS.items():
            if hasattr(source, name):
                patches.enter_context(mock.patch.object(source, name, value))
        return model_class(config).eval()


def _causal_mask(hidden: Tensor) -> Tensor:
    length = hidden.shape[1]
    return hidden.new_full((1, 1, length, length), -torch.inf).triu(1)
