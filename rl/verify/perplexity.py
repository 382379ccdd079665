"""A built-in text, and what a model's logprobs on it say about whether the model was read correctly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.rl.chat.format import ChatFormat

TEXT = '''\
The library in our town opens at nine in the morning and closes at six in the evening. It is a small brick building \
next to the river, and it has been there for more than a hundred years. Children come after school to do their \
homework, and older people come to read the newspaper or to get out of the rain. The librarian, Marta Okonski, knows \
most of them by name.

Last spring the river rose so high that water came in under the door. Marta Okonski and her neighbors worked all \
night to carry the books up to the second floor. When the sun came up, they were tired and wet, but not a single book \
had been lost.

Afterwards the town bought new shelves. There are 6 shelves, and each shelf holds 40 books, so together they hold \
6 * 40 = 240 books. If 15 of those books are on loan, then 240 - 15 = 225 books are left on the shelves.

A student wrote a short Python function to do the counting:

```python
def count_books(shelves):
    """Return the total number of books on all shelves."""
    total = 0
    for shelf in shelves:
        total += len(shelf)
    return total
```

The function starts with a total of zero, adds the number of books on each shelf, and returns the result.

The local newspaper printed the whole story a week later. It began with these words: "The library in our town opens at \
nine in the morning and closes at six in the evening. It is a small brick building next to the river, and it has been \
there for more than a hundred years."
'''

MAX_BITS_PER_BYTE = 1.3  # benchmarks/README.md has the measurements on both sides of it
MIN_JUDGED_BYTES = 200  # any model is unsure of a text's first words


@dataclass(frozen=True)
class Perplexity:
    """How well a model predicts the text, or the start of it."""

    nats: float  # the sum of the negative logprobs
    num_tokens: int
    num_bytes: int  # of the text that those tokens stand for

    @property
    def per_token(self) -> float:
        """The usual perplexity. It cannot be compared between tokenizers."""
        try:
            return math.exp(self.nats / self.num_tokens)
        except OverflowError:
            return math.inf

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.num_bytes

    @property
    def problem(self) -> str | None:
        """Why a trained model cannot have scored this, or None if it can."""
        if not math.isfinite(self.nats):
            return "The model's logprobs on the built-in text are not finite."
        if self.num_bytes < MIN_JUDGED_BYTES or self.bits_per_byte <= MAX_BITS_PER_BYTE:
            return None
        return (
            f"The model needs {self.bits_per_byte:.2f} bits per byte for plain English, "
            f"and a working language model needs at most {MAX_BITS_PER_BYTE}."
        )

    def __str__(self) -> str:
        return f"{self.per_token:,.2f} on {self.num_tokens} tokens, or {self.bits_per_byte:.3f} bits per byte"


def text_tokens(chat: ChatFormat, max_length: int) -> tuple[int, ...]:
    """The first `max_length` tokens of the text, as a plain document without the chat template."""
    tokens = chat.encode(TEXT)
    start = chat.tokenizer.bos_token_id
    if start is not None and tokens[:1] != (start,):
        tokens = (start, *tokens)
    return tokens[:max_length]


def measure_perplexity(chat: ChatFormat, tokens: Sequence[int], logprobs: Sequence[float]) -> Perplexity:
    """The perplexity of `tokens`, from the logprob at temperature 1 of each token after the first."""
    assert len(logprobs) == len(tokens) - 1 > 0
    num_bytes = len(chat.decode(tokens).encode()) - len(chat.decode(tokens[:1]).encode())
    return Perplexity(nats=-sum(logprobs), num_tokens=len(logprobs), num_bytes=max(num_bytes, 1))
