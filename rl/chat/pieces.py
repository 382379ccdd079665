"""Reads a response while it is being drawn. Whatever its pieces, each reader's results add up to the same text."""

import codecs
from collections.abc import Sequence

from lockstep.rl.chat.tokenizer import Codec

OPEN_THINKING = "<think>"
CLOSE_THINKING = "</think>"


def opens_thinking(prompt: str) -> bool:
    """Whether a rendered prompt leaves the model inside its thinking."""
    return prompt.rstrip().endswith(OPEN_THINKING)


def closes_thinking(prompt: str) -> bool:
    """Whether a rendered prompt has ended the thinking for the model."""
    return prompt.rstrip().endswith(CLOSE_THINKING)


class TextDecoder:
    """Turns tokens into text, and holds the first bytes of a character back until the rest has come."""

    def __init__(self, codec: Codec) -> None:
        self._token_bytes = codec.token_bytes
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, tokens: Sequence[int], is_last: bool) -> str:
        return self._utf8.decode(b"".join(map(self._token_bytes, tokens)), is_last)


class Cutter:
    """Passes on the text before the first of some markers, and holds back an ending that may be the start of one."""

    def __init__(self, markers: Sequence[str], trims: bool = False) -> None:
        """With `trims`, the white space before a marker is cut off with it."""
        self.held = ""  # once it has cut, all that follows the cut
        self.has_cut = False
        self._markers = markers
        self._trims = trims

    def add(self, text: str, is_last: bool) -> str:
        self.held += text
        if self.has_cut:
            return ""
        text = self.held
        starts = [text.index(marker) for marker in self._markers if marker in text]
        self.has_cut = bool(starts)
        if self.has_cut or not is_last:
            starts = starts or [_start_of_unfinished(marker, text) for marker in self._markers]
            text = text[: min(starts, default=len(text))]
            text = text.rstrip() if self._trims else text
        self.held = self.held[len(text) :]
        return text


class ReasoningSplitter:
    """Divides a turn into its thinking and its answer, without the tags and the white space around them."""

    def __init__(self, in_thinking: bool) -> None:
        """Unless the prompt has opened the thinking, only the turn's first words can."""
        self._opening = None if in_thinking else ""  # the turn's start, until it shows whether it opens the thinking
        self._in_thinking = in_thinking
        self._skips_space = in_thinking
        self._closing = Cutter([CLOSE_THINKING], trims=True)

    def add(self, text: str, is_last: bool) -> tuple[str, str]:
        if self._opening is not None:
            text = self._read_opening(self._opening + text, is_last)
        reasoning = ""
        if self._in_thinking:
            reasoning = self._closing.add(self._without_leading_space(text), is_last)
            if not self._closing.has_cut:
                return reasoning, ""
            text = self._closing.held.partition(CLOSE_THINKING)[2]
            self._in_thinking = False
            self._skips_space = True
        return reasoning, self._without_leading_space(text)

    def _read_opening(self, opening: str, is_last: bool) -> str:
        """Return the text that can be passed on."""
        start = opening.lstrip()
        self._opening = None
        if start.startswith(OPEN_THINKING):
            self._in_thinking = True
            self._skips_space = True
            return start.removeprefix(OPEN_THINKING)
        if is_last or not OPEN_THINKING.startswith(start):
            return opening
        self._opening = opening
        return ""

    def _without_leading_space(self, text: str) -> str:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        return text


def _start_of_unfinished(marker: str, text: str) -> int:
    """Return where the longest ending of `text` starts that is the start of `marker`."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) if start < 0 else start
