"""Makes a `Call` of a request's parameters, for a model's chat format."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from lockstep.rl.chat.checks import check_tool_calls
from lockstep.rl.chat.format import QUESTION, ChatFormat
from lockstep.rl.chat.pieces import opens_thinking
from lockstep.rl.chat.thinking import ThinkingOptions
from lockstep.rl.chat.tool_calls import Schemas
from lockstep.rl.config import TINY
from lockstep.rl.endpoint.backend import Call
from lockstep.rl.endpoint.errors import invalid, unsupported
from lockstep.rl.endpoint.images import RequestImages
from lockstep.rl.endpoint.limits import MAX_CHOICES
from lockstep.rl.endpoint.messages import normalized, with_results_in_order
from lockstep.rl.endpoint.parameters import ChatParameters, Parameters, TextParameters
from lockstep.rl.endpoint.tools import check_strict_schemas, check_tools, functions_of, opening_of_call

_call_style = lru_cache(maxsize=8)(check_tool_calls)


def text_call(parameters: TextParameters, chat: ChatFormat) -> Call:
    prompts = tuple(prompt if isinstance(prompt, str) else tuple(prompt) for prompt in parameters.prompt)
    if parameters.n * len(prompts) > MAX_CHOICES:
        raise invalid("n", f"times the number of prompts must be at most {MAX_CHOICES}.")
    return replace(_sampling(parameters, chat), prompts=prompts)


def chat_call(parameters: ChatParameters, chat: ChatFormat) -> Call:
    if chat.template is None:
        raise unsupported("messages", "the model has no chat template. Use /v1/completions.")
    images = RequestImages(chat)
    numbered = enumerate(parameters.messages)
    messages = tuple(normalized(message, f"messages[{index}]", images.read) for index, message in numbered)
    lengths = {parameters.max_tokens, parameters.max_completion_tokens} - {None}
    if len(lengths) > 1:
        raise invalid("max_tokens", "differs from max_completion_tokens. Give one of them.")

    check_tools(parameters.tools)
    tools = () if parameters.tool_choice == "none" else parameters.tools or chat.tools
    check_strict_schemas(tools)
    style = _call_style(chat) if tools else None
    is_forced = parameters.tool_choice not in ("none", "auto")
    prefill = ""
    if is_forced:
        name = _forced_name(parameters.tool_choice, tools)
        assert style is not None
        prefill = opening_of_call(chat, style, name)
    has_one_call = not parameters.parallel_tool_calls or isinstance(parameters.tool_choice, dict)
    return replace(
        _sampling(parameters, chat.with_options(_thinking(parameters, chat, is_forced), tools)),
        messages=with_results_in_order(messages),
        max_new_tokens=next(iter(lengths), None),
        prefill=prefill,
        call_style=style,
        max_tool_calls=1 if has_one_call else None,
    )


def _sampling(parameters: Parameters, chat: ChatFormat) -> Call:
    """A top_p of 0 keeps the likeliest token, and a top_k of -1 keeps all."""
    return Call(
        chat=chat,
        model=parameters.model,
        n=parameters.n,
        max_new_tokens=parameters.max_tokens,
        temperature=parameters.temperature,
        top_p=None if parameters.top_p is None else max(parameters.top_p, TINY),
        top_k=None if parameters.top_k is None else max(parameters.top_k, 0),
        seed=parameters.seed,
        stop=tuple(parameters.stop) or None,
    )


def _forced_name(choice: Any, tools: Schemas) -> str | None:
    """Return the tool that must be called, or None if any will do."""
    names = list(functions_of(tools))
    if choice == "required":
        if not names:
            raise invalid("tool_choice", "demands a call, and there are no tools.")
        return names[0] if len(names) == 1 else None
    function = choice.get("function") if isinstance(choice, dict) and choice.get("type") == "function" else None
    if not isinstance(function, dict):
        raise unsupported("tool_choice", 'it can be "auto", "none", "required" or one function.')
    if function.get("name") not in names:
        raise invalid("tool_choice", "names a function that is not among the tools.")
    return str(function["name"])


def _thinking(parameters: ChatParameters, chat: ChatFormat, is_forced: bool) -> ThinkingOptions:
    """Return the backend's options with the request's in their place."""
    assert chat.template is not None
    given = parameters.chat_template_kwargs
    asked = ThinkingOptions(None, given.reasoning_effort, given.preserve_thinking)
    if unread := asked.unread_by(chat.template.source):
        raise unsupported(f"chat_template_kwargs.{unread[0]}", "the model's chat template has no such variable.")
    asked = replace(asked, enable_thinking=_switch(parameters, chat, is_forced))

    effort = parameters.reasoning_effort
    if effort is not None and effort != "none" and "reasoning_effort" in chat.template.source:  # else only a switch
        if asked.reasoning_effort not in (None, effort):
            raise invalid("reasoning_effort", "differs from chat_template_kwargs.reasoning_effort. Give one of them.")
        asked = replace(asked, reasoning_effort=effort)
    return chat.thinking_options.overridden_by(asked)


def _switch(parameters: ChatParameters, chat: ChatFormat, is_forced: bool) -> bool | None:
    """Return the template's switch. A call that is forced starts the turn, so no thinking can come before it."""
    effort = parameters.reasoning_effort
    switches = {
        "chat_template_kwargs.enable_thinking": parameters.chat_template_kwargs.enable_thinking,
        "chat_template_kwargs.reasoning_effort": parameters.chat_template_kwargs.reasoning_effort,
        "enable_thinking": parameters.enable_thinking,
        "thinking": parameters.thinking and parameters.thinking.type == "enabled",
        "reasoning_effort": effort and effort != "none",
        "tool_choice": False if is_forced else None,
    }
    names = {bool(is_on): name for name, is_on in switches.items() if is_on is not None}
    if len(names) > 1:
        raise invalid(names[True], f"turns thinking on, and {names[False]} needs it off.")
    if not names:
        return None
    ((is_on, name),) = names.items()
    if chat.can_switch_thinking:
        return is_on
    if is_on != opens_thinking(chat.render(QUESTION)):
        raise unsupported(name, f"the model's chat template cannot turn thinking {'on' if is_on else 'off'}.")
    return None
