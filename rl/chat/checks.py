"""Start-up guards: that the model is shown what a conversation says, and that its tool calls read back."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from lockstep.rl.backslashes import strings_in
from lockstep.rl.chat.format import ANSWER, EXCHANGE, ChatFormat
from lockstep.rl.chat.markup import Markup
from lockstep.rl.chat.template import PROBE_TOOL
from lockstep.rl.chat.tool_arguments import convert_argument
from lockstep.rl.chat.tool_calls import CallStyle, Schemas, read_tool_calls
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Messages

PROBE_ARGUMENTS: dict[str, tuple[Any, Any]] = {  # each one's annotation and value
    "text": (str, '\n007 "a" <b>\\ é\n'),
    "number": (float, -1.5),
    "flag": (bool, True),
    "nothing": (int | None, None),
    "nested": (dict[str, Any], {"list": [1, "2", False, None]}),
}
REPLACE_TEMPLATE = (
    "Lockstep reads Qwen3.5's <function=...> form, JSON inside <tool_call>, and Llama 3's bare JSON. Give the model a "
    "chat_template.jinja that writes one of those, or one without tools, for which Lockstep spells them out."
)


def check_settings(chat: ChatFormat) -> None:
    """Refuse a system prompt or tools that would not reach the model as they are."""
    system_prompt = chat.system_prompt or ""
    lost = chat.codec.lost_characters("".join(strings_in([system_prompt, chat.tools])))
    try:
        check_text(system_prompt, chat.tools, chat.markups, lost)
    except UserError as error:
        raise UserError(f"--system-prompt or a tool's schema: {error}") from None


def check_adapters_template(adapter: Path, model: Path) -> None:
    """Refuse an adapter that was saved with a chat template which shows a conversation otherwise than the model's."""
    conversation = [{"role": "system", "content": "!"}, *EXCHANGE, {"role": "user", "content": "?"}]
    try:
        adapter_chat = ChatFormat(adapter)
        model_chat = ChatFormat(model)
        adapter_text = adapter_chat.template and adapter_chat.render(conversation)
        model_text = model_chat.template and model_chat.render(conversation)
    except UserError:  # the adapter has no tokenizer, or one of the two knows no such conversation
        return
    if adapter_text and adapter_text != model_text:
        raise UserError(
            f"The adapter {adapter} was saved with another chat template than the model's, so it would be shown other "
            "prompts than it was trained on. Copy its template into the model's folder, or add --other-base."
        )


def check_text(prompt: str | Messages, tools: Schemas | None, markups: Sequence[Markup], lost: Collection[str]) -> None:
    """Refuse a prompt that is in one of `markups` already, or that has one of the `lost` characters."""
    messages: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    written = [message["content"] for message in messages if message["role"] in ("system", "developer", "user")]
    for text in strings_in(written):
        if any(markup.matches(text) for markup in markups):
            raise UserError(
                f"The text holds chat markup already ({text[:50]!r}), and the chat template would wrap it again. "
                "Give the bare text, or a list of messages, as it was before `apply_chat_template`."
            )
    for text in strings_in([messages, tools]) if lost else ():
        if found := sorted(character for character in lost if character in text):
            raise UserError(f"The model's tokenizer has no token for {found[0]!r}, so it would be lost. Remove it.")


def check_shown(chat: ChatFormat, prompt: str | Messages) -> None:
    """Refuse a conversation of which the template leaves out a message or a call, as some do a system message."""
    if chat.template is None:
        return
    marked = []
    wanted: dict[str, str] = {}
    for index, message in enumerate(chat.messages(prompt)):
        content = f"message_{index}_text"
        num_calls = len(message.get("tool_calls") or ())
        names = [f"message_{index}_call_{call}_name" for call in range(num_calls)]
        marked.append({"role": message["role"], "content": content})
        if names:  # templates may drop the words beside a call
            marked[-1]["tool_calls"] = [{"name": name, "arguments": {"a": 1}} for name in names]
            wanted |= dict.fromkeys(names, f"a tool call of the {message['role']} message")
        else:
            wanted[content] = f"the {message['role']} message"
    rendered = chat.render(marked)
    for mark, what in wanted.items():
        if mark not in rendered:
            raise UserError(f"The chat template leaves out {what}. Move it into a message that the template shows.")


def check_turns(chat: ChatFormat) -> None:
    """Refuse a template under which the model could not be answered."""
    if chat.template is None:
        raise UserError("--environment needs a chat template, and the model has none.")
    for role in ("user", "tool"):
        tokens = chat.observation([{"role": role, "content": "the_observation"}], after=-1)
        if chat.codec.decode(tokens).count("the_observation") != 1:
            raise UserError(f"The chat template does not show a {role} message once after the model's turn.")


def check_tool_calls(chat: ChatFormat) -> CallStyle:
    """Refuse a template whose tool calls do not read back as the same calls. Return how it writes them."""
    assert chat.template is not None
    given = {name: value for name, (_, value) in PROBE_ARGUMENTS.items()}
    try:
        turn = written_call(chat, "probe_tool", given)
    except UserError as error:
        raise UserError(f"The chat template cannot write a tool call. {error} {REPLACE_TEMPLATE}") from None
    if "probe_tool" not in turn and "<tool_call>" in chat.template.apply(EXCHANGE[:1], [PROBE_TOOL]):
        return CallStyle(is_bare=False)  # it teaches the tags, and takes earlier calls as the message's text
    calls = read_tool_calls(turn, tools=["probe_tool"])
    if len(calls) == 1 and calls[0].name == "probe_tool" and calls[0].arguments.keys() == given.keys():
        call = calls[0]
        words = ("True", "False", "None") if call.arguments["nothing"] == "None" else ("true", "false", "null")
        style = CallStyle(is_bare="<tool_call>" not in turn, words=words)
        try:
            found = {name: convert_argument(call, name, hint, style) for name, (hint, _) in PROBE_ARGUMENTS.items()}
        except ValueError:
            found = {}
        if found == given:
            return style
    raise UserError(
        f"The chat template writes a tool call as {turn!r:.300}, which does not read back as that call. "
        + REPLACE_TEMPLATE
    )


def written_call(chat: ChatFormat, name: str, arguments: dict[str, Any]) -> str:
    """Return the assistant's turn as the template writes it for one call, without its header and its stop token."""
    assert chat.template is not None
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    calling: Messages = [EXCHANGE[0], {"role": "assistant", "content": "", "tool_calls": [call]}]
    with_call = chat.template.apply(calling, [PROBE_TOOL], add_generation_prompt=False)
    header = chat.template.apply(EXCHANGE, [PROBE_TOOL], add_generation_prompt=False).partition(ANSWER)[0]
    shared = os.path.commonprefix([header, with_call])  # noqa: RUF071 (these are not paths)
    if shared.rfind("<") > shared.rfind(">"):  # <think> and <tool_call> begin alike
        shared = shared[: shared.rfind("<")]
    turn = with_call.removeprefix(shared).rstrip()
    for token in chat.stop_tokens:
        turn = turn.removesuffix(chat.codec.decode([token]))
    return turn
