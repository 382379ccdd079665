"""Tokenizes a conversation's turns, and joins them into as few sequences as keep each turn's context."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.chat.quoting import is_quoted
from lockstep.rl.chat.turns import Turn
from lockstep.rl.errors import UserError
from lockstep.rl.samples import Tokens

TRAINED_START = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}"
TRAINED_END = "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"


@dataclass(frozen=True)
class TrainingSequence:
    """One or more turns of the assistant. The response runs from the first one's start to the last one's stop token."""

    prompt_tokens: Tokens
    response_tokens: Tokens
    mask: tuple[bool, ...]  # for each token of the response, whether it is the assistant's and is trained

    @property
    def num_tokens(self) -> int:
        return len(self.prompt_tokens) + len(self.response_tokens)

    @property
    def num_trained_tokens(self) -> int:
        return self.mask.count(True)


class SequenceBuilder:
    """Tokenizes each prompt as the sampler gets it, and each response on its own, so no token spans the two."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        codec = chat.codec
        self._adds_space = codec.decode(codec.encode("a")) != "a"  # at the start of any text, as SentencePiece does

        # A tokenizer splits at added tokens first, so the messages that a conversation's prompts share, and a system
        # message that all rows share, need tokenizing only once.
        stops = [token for id_, token in codec.backend.get_added_tokens_decoder().items() if id_ in chat.stop_tokens]
        clean_stops = [token.content for token in stops if not (token.rstrip or token.single_word or token.normalized)]
        self._piece_end = re.compile("|".join(map(re.escape, clean_stops)) or "(?!)")

    def build(self, conversations: Sequence[Sequence[Turn]]) -> list[tuple[TrainingSequence, ...]]:
        """Return the sequences of each conversation. Many at once are tokenized on all cores."""
        turns = list(chain.from_iterable(conversations))
        prompts = iter(self._encode_prompts([turn.prompt for turn in turns]))
        responses = iter(self._encode_responses([turn.response for turn in turns]))
        return [
            _joined((next(prompts), (*next(responses), turn.stop_token)) for turn in conversation)
            for conversation in conversations
        ]

    def show(self, sequence: TrainingSequence) -> str:
        """Return a sequence as text, with brackets around the trained parts."""
        decode = self._chat.decode_context
        texts = [decode(sequence.prompt_tokens)]
        masked = zip(sequence.response_tokens, sequence.mask, strict=True)
        for is_trained, run in groupby(masked, key=lambda pair: pair[1]):
            text = decode([token for token, _ in run])
            texts.append(f"{TRAINED_START}{text}{TRAINED_END}" if is_trained else text)
        return "".join(texts)

    def _encode_prompts(self, texts: Sequence[str]) -> list[Tokens]:
        if self._adds_space or self._chat.template is None:
            return list(map(self._chat.encode, texts))
        pieces = list(map(self._pieces, texts))
        tokens = self._encode_distinct(chain.from_iterable(pieces))
        return [tuple(chain.from_iterable(map(tokens.__getitem__, own))) for own in pieces]

    def _encode_responses(self, texts: Sequence[str]) -> list[Tokens]:
        """Tokenize texts that go on from others. A line break before each takes the space that a tokenizer adds."""
        lead = "\n" if self._adds_space else ""
        lead_tokens = self._chat.codec.encode(lead)
        tokens = self._encode_distinct(lead + text for text in texts)
        if any(own[: len(lead_tokens)] != lead_tokens for own in tokens.values()):
            raise UserError("The tokenizer joins an answer's start to the text before it, so the two cannot be split.")
        return [tokens[lead + text][len(lead_tokens) :] for text in texts]

    def _pieces(self, text: str) -> list[str]:
        ends = [found.end() for found in self._piece_end.finditer(text)]
        return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]

    def _encode_distinct(self, texts: Iterable[str]) -> dict[str, Tokens]:
        distinct = dict.fromkeys(texts)
        plain = [text for text in distinct if not is_quoted(text)]
        tokens = dict(zip(plain, self._chat.codec.encode_batch(plain), strict=True))
        return tokens | {text: self._chat.encode(text) for text in distinct if text not in tokens}


def _joined(turns: Iterable[tuple[Tokens, Tokens]]) -> tuple[TrainingSequence, ...]:
    """Add each prompt and response to the last sequence if the prompt begins with all of it, or else start another."""
    sequences: list[TrainingSequence] = []
    previous: Tokens = ()
    for prompt, response in turns:
        trained = (True,) * len(response)
        if previous and prompt[: len(previous)] == previous:
            last = sequences.pop()
            between = prompt[len(previous) :]
            mask = last.mask + (False,) * len(between) + trained
            sequences.append(TrainingSequence(last.prompt_tokens, last.response_tokens + between + response, mask))
        else:
            sequences.append(TrainingSequence(prompt, response, trained))
        previous = prompt + response
    return tuple(sequences)
