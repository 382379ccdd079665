"""Text to tokens and back: the tokenizer, the chat template and the tokens that end a turn."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rl.errors import UserError
from rl.model.geometry import read_json
from rl.samples import Messages, Tokens
from rl.tool_calls import Schemas, plain_call, spelled_out

ANSWER = "THE ANSWER"
EXCHANGE = ({"role": "user", "content": "?"}, {"role": "assistant", "content": ANSWER})
HIDDEN = "\0"  # stands in for text while the template is applied


def content_texts(content: Any) -> list[Any]:
    """The text of each part of a message's content. A part without text, such as an image, gives None."""
    parts = content if isinstance(content, list) else [content]
    return [part.get("text") if isinstance(part, dict) else part or "" for part in parts]


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    """Few templates know content that comes in parts, and some would print the list itself."""
    try:
        calls = [{"type": "function", "function": plain_call(call)} for call in message.get("tool_calls") or ()]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError("A message's tool_calls must be a list of calls, each with a name and arguments.") from None
    return {**message, "content": "".join(content_texts(message["content"]))} | ({"tool_calls": calls} if calls else {})


class ChatFormat:
    def __init__(
        self, folder: Path, system_prompt: str | None = None, thinking: bool | None = None, tools: Schemas = ()
    ) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise UserError(f"{folder} has no tokenizer.json. Copy the base model's tokenizer files there.")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}") from None
        template = self.tokenizer.chat_template or ""
        if (system_prompt is not None or tools) and not template:
            raise UserError(f"A system prompt and tools need a chat template, and {folder} has none.")
        if thinking is not None and "enable_thinking" not in str(template):
            raise UserError(f"--thinking has no effect: the chat template in {folder} has no such switch.")
        self.system_prompt, self.tools, self.knows_tools = system_prompt, tools, "tools" in str(template)
        self.special = {t.content: id_ for id_, t in self.tokenizer.added_tokens_decoder.items() if t.special}
        self.options = {} if thinking is None else {"enable_thinking": thinking}
        self.stop_tokens = tuple(sorted(self._declared_stops(folder) | self._end_of_turn()))

    def render(self, prompt: str | Messages, tools: Schemas | None = None) -> str:
        """The whole conversation at once: a template is not a function of single messages."""
        if not self.tokenizer.chat_template:
            if tools or not isinstance(prompt, str):
                raise UserError("The model has no chat template, so prompts must be text, without messages or tools.")
            return prompt
        given: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = list(map(_normalized, given))
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return self._apply(messages, tools or self.tools, add_generation_prompt=True)

    def observation(self, messages: Messages, after: int) -> Tokens:
        """All that lies between a turn that stopped on the token `after` and the model's next one.

        A special token's name in a message stays text, or a tool that echoes the model could open turns for it.
        """
        names = re.compile("|".join(map(re.escape, [HIDDEN, *sorted(self.special, key=len, reverse=True)])))
        texts = [text for message in messages for text in names.findall(message["content"])]
        hidden = [{**message, "content": names.sub(HIDDEN, _encodable(message["content"]))} for message in messages]
        _, found, rendered = self._apply([*EXCHANGE, *hidden], (), add_generation_prompt=True).partition(ANSWER)
        if not found or rendered.count(HIDDEN) != len(texts):
            raise UserError(
                "The chat template does not show a turn and its observation once each, one after the other."
            )
        first, *pieces = rendered.split(HIDDEN)
        tokens = self.encode(first)
        for text, piece in zip(texts, pieces, strict=True):
            tokens += (
                *self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True),
                *self.encode(piece),
            )
        return tokens[1:] if tokens[:1] == (after,) else tokens

    def check_turns(self) -> None:
        """That the model can be answered, before a run depends on it."""
        if not self.tokenizer.chat_template:
            raise UserError("--environment needs a chat template, and the model has none.")
        for role in ("user", "tool"):
            self.observation([{"role": role, "content": "!"}], after=-1)

    def encode(self, rendered: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(rendered, add_special_tokens=not self.tokenizer.chat_template))

    def decode(self, response: Sequence[int]) -> str:
        """Without the stop token. The logits are wider than the tokenizer; the ids in between have no text."""
        kept = response[:-1] if response and response[-1] in self.stop_tokens else response
        return self.tokenizer.backend_tokenizer.decode(list(kept), skip_special_tokens=False)

    def _apply(self, messages: Messages, tools: Schemas, add_generation_prompt: bool) -> str:
        if not self.knows_tools:
            messages, tools = spelled_out(messages, tools), ()
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self.options,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(f"The chat template refuses the conversation: {error}") from None

    def _declared_stops(self, folder: Path) -> set[int]:
        """The files disagree: Qwen3.5's config names only the end of a document."""
        declared = [self.tokenizer.eos_token_id]
        for path in (folder / "config.json", folder / "generation_config.json"):
            content = read_json(path) if path.exists() else {}
            for section in (content, content.get("text_config", {})):
                ids = section.get("eos_token_id")
                declared += ids if isinstance(ids, list) else [ids]
        return {token for token in declared if token is not None}

    def _end_of_turn(self) -> set[int]:
        """The special token that the template puts right after an answer."""
        if not self.tokenizer.chat_template:
            return set()
        after = self._apply(EXCHANGE, (), add_generation_prompt=False).partition(ANSWER)[2].lstrip()
        return set(self.encode(after)[:1]) & set(self.special.values())


def _encodable(text: str) -> str:
    """Without halves of surrogate pairs, which no tokenizer can read."""
    return text.encode(errors="replace").decode()


SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
BYTE_VOCAB_SIZE = 256 + len(SPECIAL_TOKENS)
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_byte_tokenizer(folder: Path, vocab_size: int, template: str = CHATML) -> None:
    """A tokenizer with one token per byte, for models that come without one."""
    if vocab_size < BYTE_VOCAB_SIZE:
        raise UserError(f"Without a tokenizer of its own, a model needs a vocab_size of at least {BYTE_VOCAB_SIZE}.")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: id_ for id_, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}, indent=2) + "\n")
