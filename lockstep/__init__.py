"""The Python entry points, which do what the commands of the same names do, and what a task is written with.

Reward workers import this, so it imports nothing heavy until a function is called.
"""

from lockstep.api import Run, check, evaluate, train, verify
from lockstep.rl.chat.tool_calls import ToolCall, read_tool_calls
from lockstep.rl.errors import ExactnessError, RunError, UserError
from lockstep.rl.samples import Sample
from lockstep.rl.task.environment import Environment, ToolError, tool

__all__ = [
    "Environment",
    "ExactnessError",
    "Run",
    "RunError",
    "Sample",
    "ToolCall",
    "ToolError",
    "UserError",
    "check",
    "evaluate",
    "read_tool_calls",
    "tool",
    "train",
    "verify",
]
