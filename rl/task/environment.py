"""Multi-turn tasks: what answers the model between its turns."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_type_hints

from lockstep.rl.chat.tool_arguments import convert_argument
from lockstep.rl.chat.tool_calls import CallStyle, ToolCall, read_tool_calls
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import image_part, is_image_part, joined_content, payload_of, with_images_read
from lockstep.rl.samples import Messages, Sample

if TYPE_CHECKING:
    import PIL.Image

type Observation = str | Image | PIL.Image.Image | Sequence[Any] | None  # a list holds messages, or texts and images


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

        An image, or a list of texts and images, stands for a message too, here and as a tool's result.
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
            messages.append({"role": "tool", "content": _as_parts(result) or _as_text(result)})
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
    messages = [{"role": "user", "content": parts}] if (parts := _as_parts(observation)) else observation
    if isinstance(messages, list | tuple) and all(map(_is_message, messages)):
        read = with_images_read(messages, _read_image)
        return [{"role": message["role"], "content": joined_content(message["content"])} for message in read]
    raise TypeError(f"step returned {observation!r:.200}, not text, an image, a list of tool or user messages, or None")


def _as_parts(value: Any) -> list[Any]:
    """Return an image, or a list with images among other things, as a message's content. Anything else gives none."""
    items = value if isinstance(value, list | tuple) else [value]
    return list(map(_as_part, items)) if any(map(_holds_image, items)) else []


def _as_part(item: Any) -> Any:
    if _holds_image(item):
        return image_part(item)
    is_text_part = isinstance(item, Mapping) and item.get("type") == "text" and isinstance(item.get("text"), str)
    return item if is_text_part else _as_text(item)


def _holds_image(item: Any) -> bool:
    """Whether it is an image, or a part with one in it. A part that only names one may be a search's result."""
    if not is_image_part(item):
        return _is_image(item)
    payload = payload_of(item)
    is_only_part = item.get("type") is not None or len(item) == 1
    is_inline = isinstance(payload, bytes) or (isinstance(payload, str) and payload.startswith("data:image/"))
    return is_only_part and (is_inline or _is_image(payload))


def _as_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_spelled) if isinstance(value, dict | list) else str(value)


def _spelled(value: Any) -> str:
    if _is_image(value):
        raise TypeError("an image within a dict or an inner list cannot be shown. Return a list of texts and images")
    return str(value)


def _is_image(value: Any) -> bool:
    import PIL.Image  # `import lockstep` stays quick

    return isinstance(value, Image | PIL.Image.Image)


def _read_image(value: Any) -> Image:
    from lockstep.rl.images.reading import read_image  # it imports NumPy

    return read_image(value)


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    return value.get("role") in ("tool", "user") and isinstance(value.get("content"), str | list)
