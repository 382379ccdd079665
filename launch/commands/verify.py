"""`lockstep verify`: does a checkpoint load as the model that it is? It starts no Ray, Megatron or SGLang."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lockstep.launch.cluster.requirements import require_usable_gpus
from lockstep.launch.console import printable
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import ClusterConfig, ModelConfig, PolicyConfig
from lockstep.rl.errors import RunError, UserError
from lockstep.rl.formats.adapter_folder import check_adapter_folder, is_checkpoint, load_adapter
from lockstep.rl.formats.base_check import check_base
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.hub import open_model
from lockstep.rl.formats.peft_format import Adapter, write_adapter
from lockstep.rl.formats.weights import ModelSpec, Weights
from lockstep.rl.layouts import split_of
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.verify.local_model import LocalModel
from lockstep.rl.verify.measurements import measure
from lockstep.rl.verify.reference import CannotCompare, Reference
from lockstep.rl.verify.tokenizer import tokenizer_problem
from lockstep.rl.verify.verdict import Verdict


def print_verdict(config: PolicyConfig) -> None:
    """Print the verdict, and fail if it has problems."""
    verdict = run_verification(config)
    print(printable(str(verdict)))
    if verdict.problems:
        raise RunError("\n".join(verdict.problems))


def run_verification(config: PolicyConfig) -> Verdict:
    """Run --model, with --adapter if there is one, on the built-in text and beside transformers."""
    assert config.model is not None
    device = _choose_device(config)
    adapter_folder = Path(config.adapter) if config.adapter else None
    if adapter_folder:
        check_adapter_folder(adapter_folder)
    model = open_model(config.model, revision=config.revision)
    adapter = Adapter(AdapterSpec({}), {})
    if adapter_folder:
        check_base(adapter_folder, model, config.other_base)
        adapter = load_adapter(adapter_folder, model)
    title = _title(config, model, device)

    try:
        chat = ChatFormat(model.folder)
    except UserError as error:
        return Verdict(title, None, [str(error)])
    if problem := tokenizer_problem(chat, model.folder, model.geometry.vocab_size):
        return Verdict(title, None, [problem])

    spec = ModelSpec(model.folder, adapter.spec, config.weights, split_of(config, with_trainer=False))
    policy = LocalModel(Weights(spec, device), adapter)
    try:
        with _in_peft_format(adapter_folder, adapter, model) as peft_folder:
            reference = Reference(model.folder, peft_folder, device)
        measurements = measure(policy, reference, chat)
    except CannotCompare as error:
        return Verdict(title, None, [str(error)])
    return Verdict(title, measurements, measurements.problems())


def _choose_device(config: ClusterConfig) -> torch.device:
    if config.device == "cpu":
        return torch.device("cpu")
    require_usable_gpus()
    if torch.cuda.is_available():
        return torch.device("cuda")
    if config.device == "cuda":
        raise UserError("--device cuda, but this machine has no GPU. Leave it out to verify on the CPU.")
    return torch.device("cpu")


def _title(config: ModelConfig, model: Checkpoint, device: torch.device) -> str:
    geometry = model.geometry
    with_adapter = f" with {config.adapter}" if config.adapter else ""
    return f"{config.model}{with_adapter}: {geometry.family.architecture}, {geometry.num_layers} layers, on {device}"


@contextmanager
def _in_peft_format(folder: Path | None, adapter: Adapter, model: Checkpoint) -> Iterator[Path | None]:
    """The adapter's own folder or, for a run's checkpoint, which PEFT cannot read, a temporary export of it."""
    if folder is None or not is_checkpoint(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_adapter(Path(scratch), adapter.tensors, adapter.spec, str(model.folder), model.geometry.family)
        yield Path(scratch)
