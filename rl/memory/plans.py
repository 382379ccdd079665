"""What a memory plan is made for, and what it tells each engine. None of it changes a logprob."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.rl.errors import WorkerLost

USUAL_TOKENS_PER_BATCH = 10240
ROOMY_TOKENS_PER_BATCH = 20480  # with fewer, a fast GPU waits for a slow host to launch its kernels


@dataclass(frozen=True)
class DeviceInfo:
    """What a plan needs to know of a device. The defaults are a Hopper GPU's, whose backward pass needs the least."""

    available: float = math.inf  # the bytes that a run could take
    has_fla: bool = True  # or else the delta rule is differentiated in plain torch
    flash_processors: int = 0  # the GPU's multiprocessors, if attention is differentiated by torch's FlashAttention

    @classmethod
    def worst(cls, devices: Sequence["DeviceInfo"]) -> "DeviceInfo":
        return cls(
            available=min(device.available for device in devices),
            has_fla=all(device.has_fla for device in devices),
            flash_processors=max(device.flash_processors for device in devices),
        )


@dataclass(frozen=True)
class SamplerPlan:
    context: int  # the longest prompt and response together
    max_batch: int  # each running request has one recurrent state
    num_tokens: int  # in the key-value cache
    prefill_chunk: int
    num_prompt_states: int  # recurrent states for the prompts that requests share
    num_turn_states: int  # and for episodes between two turns
    limit: float = math.inf  # the most bytes that a rank may hold beside the base weights
    takes_turns: bool = False  # it gives its caches back while the trainer works


@dataclass(frozen=True)
class TrainerPlan:
    tokens_per_batch: int
    room: float = math.inf  # the bytes for the activations of a pass
    limit: float = math.inf  # the most bytes that a rank may hold beside the base weights
    takes_turns: bool = False  # it gives the room back after each call
    tokens_per_tree: int = 0  # a micro-batch may grow to this size where that saves repeating a long prefix


class OutOfMemory(WorkerLost):
    """A worker ran out of memory, and cannot go on. Its replacement should follow this smaller plan."""

    def __init__(self, message: str, plan: SamplerPlan | TrainerPlan) -> None:
        super().__init__(message, plan)
        self.plan = plan

    def __str__(self) -> str:
        return str(self.args[0])
