"""Opens a policy's model and chooses its adapter. That takes no data and no reward."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from lockstep.rl.chat.checks import check_adapters_template
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.stop_strings import check_stop_strings
from lockstep.rl.chat.template import parse_date
from lockstep.rl.chat.tool_calls import Schemas
from lockstep.rl.config import PolicyConfig, SamplingConfig
from lockstep.rl.encoding.towers import Towers
from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import check_adapter_folder, load_adapter
from lockstep.rl.formats.base_check import check_base
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.hub import open_model
from lockstep.rl.formats.peft_format import MTP_FOLDER, Adapter
from lockstep.rl.layouts import check_layout
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.task.teacher import Teacher, open_teacher
from lockstep.rl.task.tool_schemas import read_tools

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PolicyModel:
    """A base model, and the adapter that a policy starts with."""

    checkpoint: Checkpoint
    adapter: AdapterSpec
    given: Mapping[str, Tensor]  # the tensors of --adapter
    teacher: Teacher | None = None
    max_image_pixels: int = PolicyConfig.max_image_pixels

    def first_adapter(self, seed: int) -> dict[str, Tensor]:
        """The LoRA factors of --adapter, and fresh ones for every other adapted module."""
        return self.adapter.fresh(seed) | dict(self.given)

    def towers(self) -> Towers:
        """Open the vision towers that images need, or raise a `UserError` that says why there are none."""
        return self._towers

    @cached_property
    def _towers(self) -> Towers:
        teachers = self.teacher.checkpoint if self.teacher and not self.teacher.shares_base else None
        return Towers.open(self.checkpoint, teachers, self.max_image_pixels)


def open_model_and_chat(
    config: PolicyConfig,
    is_trained: bool,
    with_weights: bool = True,
    *,
    is_resumed: bool = False,
    more_tools: Schemas = (),
) -> tuple[PolicyModel, ChatFormat]:
    """Open the model, which may be a download, after checking what its chat template will be given."""
    parse_date(config.date)
    tools = [*(read_tools(Path(config.tools)) if config.tools else ()), *more_tools]
    model = open_policy_model(config, is_trained, with_weights, is_resumed=is_resumed)
    chat = ChatFormat(
        model.checkpoint.folder,
        system_prompt=config.system_prompt,
        thinking=config.thinking,
        reasoning_effort=config.reasoning_effort,
        preserve_thinking=config.preserve_thinking,
        tools=tools,
        date=config.date,
        max_image_pixels=config.max_image_pixels,
    )
    return model, chat


def open_policy_model(
    config: PolicyConfig, is_trained: bool, with_weights: bool = True, *, is_resumed: bool = False
) -> PolicyModel:
    """Open --model, and check that the adapter and the parallel layout suit it. Only training opens a teacher.

    A run that `is_resumed` has accepted its --adapter before, so that adapter's base is not checked again.
    """
    assert config.model is not None
    check_stop_strings(config.stop)
    if config.adapter:  # before the model, which may be a download
        check_adapter_folder(Path(config.adapter))
    checkpoint = open_model(config.model, with_weights, config.revision)
    if config.adapter and not is_resumed:
        check_base(Path(config.adapter), checkpoint, config.other_base)
        if not config.other_base:
            check_adapters_template(Path(config.adapter), checkpoint.folder)
    adapter = _choose_adapter(config, checkpoint, is_trained)
    teacher = open_teacher(config, checkpoint, adapter, with_weights) if is_trained else None
    teacher_geometry = teacher.checkpoint.geometry if teacher else None
    check_layout(config, checkpoint.geometry, adapter.spec.policy, is_trained, teacher_geometry)
    return PolicyModel(checkpoint, adapter.spec, adapter.tensors, teacher, config.max_image_pixels)


def longest_prompt(config: SamplingConfig, checkpoint: Checkpoint, chat: ChatFormat) -> int:
    """The most tokens that a prompt may have, so that the longest response fits in the model's positions."""
    geometry = checkpoint.geometry
    if len(chat.tokenizer) > geometry.vocab_size:
        raise UserError(
            f"The tokenizer in {checkpoint.folder} has {len(chat.tokenizer)} tokens, "
            f"and the model only {geometry.vocab_size}. They do not belong together."
        )
    if config.max_new_tokens >= geometry.max_positions:
        raise UserError(
            f"--max-new-tokens {config.max_new_tokens} leaves no room "
            f"in the model's {geometry.max_positions} positions."
        )
    return min(config.max_prompt_tokens, geometry.max_positions - config.max_new_tokens)


def _choose_adapter(config: PolicyConfig, checkpoint: Checkpoint, is_trained: bool) -> Adapter:
    """Read --adapter, or else lay out one from the lora settings. Only a given adapter has tensors.

    In training the MTP head is adapted only with --mtp.train. An evaluation drafts with the factors that it is given.
    """
    trains_mtp = is_trained and config.mtp.train
    speculates = config.rollout.speculate > 0
    lora = config.lora
    if trains_mtp or speculates:
        checkpoint.require_mtp("--mtp.train" if trains_mtp else "--rollout.speculate")
    if config.adapter:
        with_mtp = trains_mtp if is_trained else speculates
        adapter = load_adapter(Path(config.adapter), checkpoint, with_mtp=with_mtp)
        if speculates and not with_mtp and Path(config.adapter, MTP_FOLDER).is_dir():
            log.warning("Without --mtp.train the drafts come from the bare MTP head, not from that of --adapter.")
    else:
        spec = AdapterSpec.for_targets(
            checkpoint.names, lora.targets, lora.rank, lora.alpha, lora.expert_rank, checkpoint.format
        )
        adapter = Adapter(spec, {})
    if trains_mtp and not adapter.spec.mtp.modules:
        mtp_spec = AdapterSpec.for_mtp(checkpoint.names, lora.rank, lora.alpha)
        return Adapter(adapter.spec | mtp_spec, adapter.tensors)
    return adapter
