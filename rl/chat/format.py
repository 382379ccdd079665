"""Conversations to tokens and back: the tokenizer, the chat template and the tokens that end a turn."""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import xxhash

from lockstep.rl.chat.images import PAD, ImageFormat, count_images, with_pads
from lockstep.rl.chat.markup import WELL_KNOWN, Markup, own_markup
from lockstep.rl.chat.pieces import closes_thinking, opens_thinking
from lockstep.rl.chat.quoting import Quoter, is_quoted
from lockstep.rl.chat.template import ChatTemplate, parse_date
from lockstep.rl.chat.thinking import ThinkingOptions
from lockstep.rl.chat.tokenizer import Codec
from lockstep.rl.chat.tool_calls import Schemas, plain_call
from lockstep.rl.config import Config, ReasoningEffort, flag
from lockstep.rl.errors import UserError
from lockstep.rl.images.parts import SEEING_ROLES, images_in, is_image_part, joined_content, text_part, with_images_read
from lockstep.rl.images.placed import PlacedImage
from lockstep.rl.images.reading import read_image
from lockstep.rl.model.geometry import read_json
from lockstep.rl.samples import Messages, Tokens
from lockstep.rl.vision.records import is_image_token

# A conversation to probe a template with.
QUESTION = "THE QUESTION"
ANSWER = "THE ANSWER"
EXCHANGE = ({"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER})
TAG = re.compile(r"<.+>|\[.+\]")
# The model writes these within its turn, so its earlier turns keep them as tokens even where they are special.
ASSISTANT_TAGS = frozenset({"<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"})


class ChatFormat:
    """What the model is shown for a conversation, and what its tokens say.

    Only the template makes control tokens: the special ones, and any other that it puts between turns. In a message
    or a schema their names stay text. Other added tokens, such as Qwen3.5's `<think>`, are vocabulary that a prompt may
    name on purpose, except in a tool's result, which nobody has vetted.
    """

    def __init__(
        self,
        folder: Path,
        system_prompt: str | None = None,
        thinking: bool | None = None,
        tools: Schemas = (),
        date: str = Config.date,
        max_image_pixels: int = Config.max_image_pixels,
        reasoning_effort: ReasoningEffort | None = None,
        preserve_thinking: bool | None = None,
    ) -> None:
        self.codec = Codec(folder)
        self.tokenizer = self.codec.tokenizer
        self.system_prompt = system_prompt
        self.thinking_options = ThinkingOptions(thinking, reasoning_effort, preserve_thinking)
        self.tools = tools
        source = self.tokenizer.chat_template
        if (system_prompt is not None or tools) and not source:
            raise UserError(f"A system prompt and tools need a chat template, and {folder} has none.")
        self.knows_thinking = "think>" in str(source)
        self.can_switch_thinking = "enable_thinking" in str(source)
        _check_thinking(self.thinking_options, str(source), folder)
        self.template = ChatTemplate(self.tokenizer, self.thinking_options, parse_date(date)) if source else None

        added = self.tokenizer.added_tokens_decoder
        added_ids = {token.content: id_ for id_, token in added.items()}
        special = {token.content for token in added.values() if token.special}
        tags = {name for name in added_ids if TAG.fullmatch(name)}
        between_turns = self._between_turns()
        framing = {name for name in tags - ASSISTANT_TAGS if name in between_turns}
        self._control = frozenset(special | framing)  # the tokens whose names stay text in any message
        in_template = {name for name in tags if name in ASSISTANT_TAGS or name in str(source)}
        in_results = self._control | in_template  # in a tool's result, the template's other tags stay text too
        self._quoted_in = {"assistant": self._control - ASSISTANT_TAGS, "tool": in_results, "ipython": in_results}
        self._quoter = Quoter(self.codec.backend, {name: added_ids[name] for name in in_results})
        self.images = ImageFormat(folder, max_image_pixels, {name: added_ids[name] for name in self._control})

        control_ids = {added_ids[name] for name in self._control}
        end_of_turn = control_ids.intersection(self.codec.encode(self._after_answer())[:1])
        self.stop_tokens = tuple(sorted(self._declared_stops(folder) | end_of_turn))

    @property
    def thinking(self) -> bool | None:
        return self.thinking_options.enable_thinking

    def with_options(self, thinking: ThinkingOptions, tools: Schemas) -> Self:
        """Return this format with another thinking mode and other tools. It shares the tokenizer, so that is quick."""
        other = copy.copy(self)
        other.thinking_options = thinking
        other.tools = tools
        other.template = self.template and self.template.with_thinking(thinking)
        return other

    def render(self, prompt: str | Messages, tools: Schemas | None = None) -> str:
        """Return the text that the model is shown. Its tokens come from `render_quoted`."""
        return self.unquote(self.render_quoted(prompt, tools))

    def render_quoted(
        self, prompt: str | Messages, tools: Schemas | None = None, add_generation_prompt: bool = True
    ) -> str:
        """Return the text for `encode`, in which the names of tokens that must stay text are placeholders."""
        if self.template is None:
            if tools or not isinstance(prompt, str):
                raise UserError(
                    "The model has no chat template, so prompts must be text: no messages, images, tools or system "
                    "column."
                )
            return prompt
        messages = self.messages(prompt)
        quoted_tools = self._quoter.quote(tools or self.tools, self._control)
        rendered = self.template.apply(list(map(self.quoted, messages)), quoted_tools, add_generation_prompt)
        _check_images_shown(messages, rendered)
        return rendered

    def encode_with_images(
        self, prompt: str | Messages, tools: Schemas | None = None
    ) -> tuple[Tokens, tuple[PlacedImage, ...]]:
        """Return the tokens and the images of a program's prompt, whose images may be in any spelling."""
        read = prompt if isinstance(prompt, str) else with_images_read(prompt, read_image)
        return self.encode(self.render_quoted(read, tools)), self.place_images(read)

    def place_images(self, prompt: str | Messages) -> tuple[PlacedImage, ...]:
        """Return what the engines need beside the tokens of these messages."""
        return self.images.place(images_in(prompt))

    def unquote(self, quoted: str) -> str:
        """Put the names of tokens back in place of their placeholders."""
        return self._quoter.unquote(with_pads(quoted))

    def messages(self, prompt: str | Messages) -> list[dict[str, Any]]:
        """Return the conversation as the template gets it, with the system prompt."""
        given: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [_normalized(message) for message in given]
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return messages

    def observation(self, messages: Messages, after: int) -> Tokens:
        """Return all that lies between a turn that stopped on the token `after` and the model's next one."""
        assert self.template is not None
        readable = [_with_text_changed(message, self._readable) for message in messages]
        rendered = self.template.apply([*EXCHANGE, *map(self.quoted, readable)])
        _, found, rest = rendered.partition(ANSWER)
        if not found:
            raise UserError("The chat template does not show a turn and then its observation.")
        _check_images_shown(messages, rest)
        tokens = self.encode(rest)
        stripped = self.encode(rest.lstrip()) if rest[:1].isspace() else tokens
        return stripped[1:] if stripped[:1] == (after,) else tokens

    def encode(self, rendered: str) -> Tokens:
        """Tokenize a template's output, or a raw prompt. A token's name becomes that token unless it is quoted."""
        if is_quoted(rendered) and count_images(rendered):
            return self.images.encode(rendered, self.encode)
        if is_quoted(rendered):
            return self._quoter.encode(rendered)
        return self.codec.encode(rendered, add_special_tokens=self.template is None)

    def decode(self, response: Sequence[int]) -> str:
        """Return a response's text without its stop token. Ids that only pad the logits have no text."""
        kept = response[:-1] if response and response[-1] in self.stop_tokens else response
        return self.codec.decode(kept)

    def decode_context(self, tokens: Sequence[int]) -> str:
        """Return the text of tokens among which there may be images. Each is written as in `render`."""
        runs = groupby(tokens, is_image_token)
        return "".join(PAD if is_image else self.codec.decode(list(run)) for is_image, run in runs)

    def preamble(self) -> str:
        """Return the template's own text before a conversation's first message, such as an instruction to think."""
        assert self.template is not None
        return self.template.apply(EXCHANGE[:1]).partition(QUESTION)[0]

    def thinks_after(self, rendered: str) -> bool:
        """Whether the model answers this prompt by thinking first. Qwen3 opens its thinking itself."""
        may_think = self.can_switch_thinking and self.thinking is not False
        return opens_thinking(rendered) or (may_think and not closes_thinking(rendered))

    @cached_property
    def markups(self) -> tuple[Markup, ...]:
        """The kinds of chat markup that a prompt may not be in already. Without a template, any is welcome."""
        if self.template is None:
            return ()
        before, _, after = self.template.apply(EXCHANGE[:1]).partition(QUESTION)
        own = own_markup(before, after)
        return (*WELL_KNOWN, own) if own else WELL_KNOWN

    def tokenizer_digest(self) -> str:
        """Hash all that decides the ids of a text, and where a turn stops."""
        return xxhash.xxh3_64_hexdigest(repr((self.codec.digest(), self.stop_tokens)).encode())

    def quoted(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Return a message with placeholders for the token names that stay text in its role, and for its images."""
        quoted = self._quoter.quote({**message, "content": ""}, self._control)
        names = self._quoted_in.get(message["role"], self._control)
        if isinstance(message["content"], str):
            return quoted | {"content": self._quoter.quote(message["content"], names)}
        if message["role"] not in SEEING_ROLES:
            raise UserError(f"The {message['role']} message has an image. Only a user's or a tool's can.")
        pieces = [
            self.images.markup(part["image"]) if is_image_part(part) else self._quoter.quote(part["text"], names)
            for part in message["content"]
        ]
        return quoted | {"content": "".join(pieces)}

    def _readable(self, text: str) -> str:
        """Put a question mark for what the tokenizer cannot hold, since an observation is too late to refuse."""
        whole = text.encode(errors="replace").decode()  # without halves of surrogate pairs
        return whole.translate({ord(character): "?" for character in self.codec.lost_characters(whole)})

    def _between_turns(self) -> str:
        """Return the template's text from the end of one user message to the start of the next."""
        if self.template is None:
            return ""
        pieces = self.template.apply([*EXCHANGE, EXCHANGE[0]]).split(QUESTION)
        return pieces[1] if len(pieces) > 2 else ""

    def _after_answer(self) -> str:
        """Return the template's text that follows the assistant's last message."""
        if self.template is None:
            return ""
        return self.template.apply(EXCHANGE, add_generation_prompt=False).partition(ANSWER)[2].lstrip()

    def _declared_stops(self, folder: Path) -> set[int]:
        """Collect the end tokens of every file. They disagree: Qwen3.5's config names only the end of a document."""
        declared = [self.tokenizer.eos_token_id]
        for path in (folder / "config.json", folder / "generation_config.json"):
            content = read_json(path) if path.exists() else {}
            for section in (content, content.get("text_config", {})):
                ids = section.get("eos_token_id")
                declared += ids if isinstance(ids, list) else [ids]
        return {token for token in declared if token is not None}


def _check_thinking(options: ThinkingOptions, template: str, folder: Path) -> None:
    if unread := options.unread_by(template):
        setting = flag(unread[0].removeprefix("enable_"))
        raise UserError(f"{setting} has no effect: the chat template in {folder} has no such switch.")
    if options.reasoning_effort and options.enable_thinking is False:
        raise UserError(
            "--reasoning-effort has no effect while thinking is off. Pass --thinking true, or --reasoning-effort None."
        )


def _check_images_shown(messages: Messages, rendered: str) -> None:
    if (images := images_in(messages)) and count_images(rendered) != len(images):
        raise UserError("The chat template leaves out or repeats a message that has an image.")


def _with_text_changed(message: Mapping[str, Any], change: Callable[[str], str]) -> dict[str, Any]:
    content = joined_content(message["content"])
    if isinstance(content, str):
        return {**message, "content": change(content)}
    return {
        **message,
        "content": [part if is_image_part(part) else text_part(change(part["text"])) for part in content],
    }


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """Join content that comes in parts, which few templates know, and give tool calls the form that they all read."""
    normalized = {**message, "content": joined_content(message["content"])}
    try:
        calls = [{"type": "function", "function": plain_call(call)} for call in message.get("tool_calls") or ()]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError("A message's tool_calls must be a list of calls, each with a name and arguments.") from None
    if calls:
        normalized["tool_calls"] = calls
    return normalized
