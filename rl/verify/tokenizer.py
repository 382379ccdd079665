"""Checks that the token ids which Lockstep gives a model are those of the checkpoint's own tokenizer."""

from pathlib import Path

from tokenizers import Tokenizer

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.verify.perplexity import TEXT

# Text on which the rules for splitting differ between tokenizers.
VARIED = "It's 12345.678 km.\tA naïve café,   你好, नमस्ते, x² ≤ 10 🙂\r\n\n  I'LL END "


def tokenizer_problem(chat: ChatFormat, folder: Path, vocab_size: int) -> str | None:
    """The first way in which the tokenizer does not fit the model or is misread, or None."""
    if len(chat.tokenizer) > vocab_size:
        sizes = f"{len(chat.tokenizer):,} tokens, and the model only {vocab_size:,}"
        return f"The tokenizer has {sizes}. Copy the original model's tokenizer files to {folder}."
    path = folder / "tokenizer.json"
    if path.exists():
        tokenizer = Tokenizer.from_file(str(path))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        for text in (TEXT, VARIED):
            expected = tokenizer.encode(text, add_special_tokens=False).ids
            if _without_special(chat, text) != expected:
                return f"Lockstep's token ids for {text[:24]!r}... are not those that {path} gives."
    decoded = chat.decode(_without_special(chat, TEXT))
    if decoded.removeprefix(" ") != TEXT:  # SentencePiece begins a text with a space
        return f"The tokenizer in {folder} does not give the built-in text back. It decodes to {decoded[:40]!r}..."
    return None


def _without_special(chat: ChatFormat, text: str) -> list[int]:
    """The text's own ids. Without a chat template, the tokenizer may put special tokens around them."""
    added = set(chat.encode(""))
    return [token for token in chat.encode(text) if token not in added]
