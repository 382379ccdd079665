"""Multi-turn tasks: what answers the model between its turns."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, get_type_hints

from lockstep.rl.chat.tool_arguments import convert_argument
from lockstep.rl.chat.tool_calls import CallStyle, ToolCall, read_tool_calls
from lockstep.rl.samples import Messages, Sample

type Observation = str | Messages | None


class ToolError(Exception):
    """A mistake of the model's. Raised in a tool, its text becomes the observation and the episode goes on."""


def tool[F: Callable[..., Any]](method: F) -> F:
    """Offers a method of an `Environment` to the model, described by its annotations and its docstring."""
    method.is_tool = True  # type: ignore[attr-defined]
    return method


class Environment:
    """Answers the model between its turns, by running its tool calls or by a `step` of your own.

    Every episode starts from a copy of one instance and keeps its attributes from turn to turn. Methods run in worker
    processes under --reward-timeout, so the attributes must be picklable. Any method may be async. A subclass that
    defines `reward(self, sample)` scores its finished episodes itself.
    """

    _call_style = CallStyle()  # a run sets it to that of the model's chat template

    def step(self, sample: Sample) -> Observation | Awaitable[Observation]:
        """Answer the turn in `sample.response` with the user's text or with messages, or end the episode with None.

        By default the turn's tool calls are run, and a turn without any is the last.
        """
        in_thinking = sample.rendered_prompt.rstrip().endswith("<think>")
        calls = read_tool_calls(sample.response, self.tools(), in_thinking, self._call_style.is_bare)
        return self._answer(calls) if calls else None

    def tools(self) -> dict[str, Callable[..., Any]]:
        """Return the methods that are marked `@tool`, by name."""
        names = [name for name, member in inspect.getmembers(type(self)) if getattr(member, "is_tool", False)]
        return {name: getattr(self, name) for name in names}

    async def _answer(self, calls: list[ToolCall]) -> Messages:
        messages = []
        for call in calls:
            try:
                result = self._call(call)
                if inspect.isawaitable(result):
                    result = await result
            except ToolError as error:
                result = f"Error: {error}"
            if isinstance(result, dict | list):
                result = json.dumps(result, ensure_ascii=False, default=str)
            messages.append({"role": "tool", "content": str(result)})
        return messages

    def _call(self, call: ToolCall) -> Any:
        tools = self.tools()
        if call.name not in tools:
            raise ToolError(call.problem or f"there is no tool {call.name}; there is {', '.join(tools) or 'none'}")
        try:
            inspect.signature(tools[call.name]).bind(**call.arguments)
        except TypeError as error:
            raise ToolError(error) from None
        hints = get_type_hints(tools[call.name])
        arguments = {}
        for name in call.arguments:
            try:
                arguments[name] = convert_argument(call, name, hints.get(name, Any), self._call_style)
            except ValueError as error:
                raise ToolError(error) from None
        return tools[call.name](**arguments)


def use_call_style(environment: Environment, style: CallStyle) -> None:
    """Tell the environment how the model's chat template writes calls."""
    vars(environment)["_call_style"] = style


def take_step(environment: Environment, sample: Sample) -> Any:
    """Run one step in a worker. Return the environment after it, and the observation as messages."""
    observation = environment.step(sample)

    async def awaited(pending: Awaitable[Observation]) -> tuple[Environment, Messages]:
        return environment, _as_messages(await pending)

    if inspect.isawaitable(observation):
        return awaited(observation)
    return environment, _as_messages(observation)


def _as_messages(observation: Any) -> Messages:
    if observation is None:
        return []
    if isinstance(observation, str):
        return [{"role": "user", "content": observation}]
    if isinstance(observation, list | tuple) and all(map(_is_message, observation)):
        return [{"role": message["role"], "content": message["content"]} for message in observation]
    raise TypeError(f"step returned {observation!r:.200}, not text, a list of tool or user messages, or None")


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return value.get("role") in ("tool", "user") and isinstance(value.get("content"), str)
