"""Text to tokens and back: the tokenizer, the chat template and the tokens that end a turn."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rl.errors import UserError
from rl.model.geometry import read_json
from rl.samples import Messages


def content_texts(content: Any) -> list[Any]:
    """The text of each part of a message's content. A part without text, such as an image, gives None."""
    parts = content if isinstance(content, list) else [content]
    return [part.get("text") if isinstance(part, dict) else part or "" for part in parts]


def _as_text(content: Any) -> str:
    """Few templates know content that comes in parts, and some would print the list itself."""
    return "".join(content_texts(content))


class ChatFormat:
    def __init__(self, folder: Path, system_prompt: str | None = None, thinking: bool | None = None) -> None:
        from transformers import AutoTokenizer

        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise UserError(f"{folder} has no tokenizer.json. Copy the base model's tokenizer files there.")
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}") from None
        template = self.tokenizer.chat_template or ""
        if system_prompt is not None and not template:
            raise UserError(f"--system-prompt needs a chat template, and {folder} has none.")
        if thinking is not None and "enable_thinking" not in str(template):
            raise UserError(f"--thinking has no effect: the chat template in {folder} has no such switch.")
        self.system_prompt = system_prompt
        self.options = {} if thinking is None else {"enable_thinking": thinking}
        self.stop_tokens = tuple(sorted(self._declared_stops(folder) | self._end_of_turn()))

    def render(self, prompt: str | Messages, tools: Any = None) -> str:
        """The whole conversation at once: a template is not a function of single messages."""
        if not self.tokenizer.chat_template:
            if not isinstance(prompt, str):
                raise UserError("The model has no chat template, so prompts must be text, not messages.")
            return prompt
        given: Messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [{**message, "content": _as_text(message["content"])} for message in given]
        if self.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return self._apply(messages, add_generation_prompt=True)

    def encode(self, rendered: str) -> tuple[int, ...]:
        return tuple(self.tokenizer.encode(rendered, add_special_tokens=not self.tokenizer.chat_template))

    def decode(self, response: Sequence[int]) -> str:
        """Without the stop token. The logits are wider than the tokenizer; the ids in between have no text."""
        kept = response[:-1] if response and response[-1] in self.stop_tokens else response
        return self.tokenizer.backend_tokenizer.decode(list(kept), skip_special_tokens=False)

    def _apply(self, messages: Messages, add_generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **self.options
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
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "THE ANSWER"}]
        after = self._apply(turns, add_generation_prompt=False).partition("THE ANSWER")[2].lstrip()
        special = {id_ for id_, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        return set(self.encode(after)[:1]) & special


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
