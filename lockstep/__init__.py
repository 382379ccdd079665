"""Lockstep's public names: the entry points that do what the commands do, `Policy`, and what a task is written with.

Reward workers import this, so it imports nothing heavy until it is used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lockstep.api import Run, check, evaluate, sft, train, verify
from lockstep.launch.settings.keywords import Settings
from lockstep.rl.agent.task import AgentTask
from lockstep.rl.chat.tool_calls import ToolCall, read_tool_calls
from lockstep.rl.errors import ExactnessError, RunError, UserError
from lockstep.rl.images.image import Image
from lockstep.rl.rewards.miles import MilesSample
from lockstep.rl.rewards.text import final_text
from lockstep.rl.samples import Sample
from lockstep.rl.task.environment import Environment, ToolError, tool

if TYPE_CHECKING:
    from lockstep.launch.policy import Policy, Response
    from lockstep.rl.datum import Datum, DatumTensors
    from lockstep.rl.run.callbacks import Event

__all__ = [
    "AgentTask",
    "Datum",
    "DatumTensors",
    "Environment",
    "Event",
    "ExactnessError",
    "Image",
    "MilesSample",
    "Policy",
    "Response",
    "Run",
    "RunError",
    "Sample",
    "Settings",
    "ToolCall",
    "ToolError",
    "UserError",
    "check",
    "evaluate",
    "final_text",
    "read_tool_calls",
    "sft",
    "tool",
    "train",
    "verify",
]

# The names that need torch, and their modules.
_LAZY = {
    "Datum": "lockstep.rl.datum",
    "DatumTensors": "lockstep.rl.datum",
    "Event": "lockstep.rl.run.callbacks",
    "Policy": "lockstep.launch.policy",
    "Response": "lockstep.launch.policy",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
