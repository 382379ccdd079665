"""Lets a reward written for Miles or slime, `async def reward(args, sample)`, run unchanged."""

import json
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lockstep.rl.samples import Messages, Sample

SETTINGS = {  # Miles' name: ours
    "hf_checkpoint": "model",
    "prompt_data": "data",
    "input_key": "prompt_key",
    "label_key": "label_key",
    "custom_rm_path": "reward",
    "save": "out",
    "num_rollout": "steps",
    "rollout_seed": "seed",
    "rollout_batch_size": "prompts_per_step",
    "n_samples_per_prompt": "samples_per_prompt",
    "n_samples_per_eval_prompt": "eval_samples_per_prompt",
    "rollout_max_prompt_len": "max_prompt_tokens",
    "rollout_max_response_len": "max_new_tokens",
    "rollout_temperature": "temperature",
}
FIXED = {"apply_chat_template": True, "group_rm": False, "rm_type": None, "rm_url": None, "reward_key": None}


@dataclass
class MilesSample:
    """A sample in the shape that Miles and slime give a reward.

    It is not frozen, since rewards written for Miles assign to it. What they assign stays in the worker.
    """

    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    prompt: str
    response: str
    label: Any
    metadata: dict[str, Any]
    tokens: list[int]  # the prompt's, then the response's
    response_length: int
    loss_mask: list[int]
    rollout_log_probs: list[float]
    weight_versions: list[str]
    status: Status
    turns: Messages
    reward: None = None
    index: None = None
    group_index: None = None
    multimodal_inputs: dict[str, Any] | None = None  # "images" holds PIL images

    @property
    def effective_response_length(self) -> int:
        return sum(self.loss_mask)


def miles_sample(sample: Sample) -> MilesSample:
    return MilesSample(
        prompt=sample.rendered_prompt,
        response=sample.response,
        label=sample.label,
        metadata=miles_metadata(sample.metadata),
        tokens=[*sample.prompt_tokens, *sample.response_tokens],
        response_length=len(sample.response_tokens),
        loss_mask=list(sample.loss_mask) or [1] * len(sample.response_tokens),
        rollout_log_probs=list(sample.logprobs),
        weight_versions=[str(version) for version in sample.weight_versions],
        status=MilesSample.Status.TRUNCATED if sample.truncated else MilesSample.Status.COMPLETED,
        turns=sample.turns,
        multimodal_inputs={"images": [image.to_pil() for image in sample.images]} if sample.images else None,
    )


def miles_metadata(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The row's `metadata` column, which a CSV holds as JSON, or without one all its other columns."""
    column = columns.get("metadata", columns) or {}
    if isinstance(column, str):
        with suppress(ValueError):
            column = json.loads(column)
    return dict(column if isinstance(column, Mapping) else columns)


def miles_args(settings: Mapping[str, Any]) -> Namespace:
    """Every setting under Miles' name where it has one, and under ours, with `lora.rank` as `lora_rank`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}_{name}": setting for name, setting in value.items()}
        else:
            flat[key] = value
    renamed = {theirs: flat.get(ours) for theirs, ours in SETTINGS.items()}
    return Namespace(**(FIXED | renamed | flat))
