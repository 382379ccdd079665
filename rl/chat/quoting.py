"""Keeps a token's name in users' text from becoming that token.

Before the chat template runs, `quote` swaps each such name for a placeholder. Every name left in the template's output
is then the template's own. `encode` gives those their tokens, and spells the quoted ones out like any other text.
"""

import re
import uuid
from collections.abc import Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any

from tokenizers import AddedToken, Tokenizer

# No text holds it, and it passes unchanged through a template's filters. It never reaches a prompt.
MARK = uuid.uuid4().hex
PLACEHOLDER = re.compile(rf"{MARK}q(\d+)q")


class Quoter:
    def __init__(self, backend: Tokenizer, ids: Mapping[str, int]) -> None:
        """`ids` holds every added token that may be quoted, by its name."""
        self._backend = backend
        self._ids = ids
        self._names = {id_: name for name, id_ in ids.items()}

    def quote(self, value: Any, names: frozenset[str]) -> Any:
        """Return a copy of text, or of a value of JSON's types, with a placeholder for each of `names`."""
        if isinstance(value, str):
            return _any_of(names).sub(lambda found: f"{MARK}q{self._ids[found[0]]}q", value)
        if isinstance(value, Mapping):
            return {self.quote(key, names): self.quote(item, names) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item, names) for item in value]
        return value

    def unquote(self, text: str) -> str:
        return PLACEHOLDER.sub(lambda found: self._names[int(found[1])], text)

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenize text that holds placeholders, in one piece, so that merges and spaces are as in any other text."""
        twin, original_ids = self._twin
        aliased = _any_of(frozenset(self._ids)).sub(lambda found: _alias(self._ids[found[0]]), text)
        tokens = []
        for id_ in twin.encode(self.unquote(aliased), add_special_tokens=False).ids:
            if id_ in original_ids:
                tokens.append(original_ids[id_])
            elif id_ in self._names:  # the vocabulary itself has the name as a piece
                tokens += [piece.id for character in self._names[id_] for piece in twin.model.tokenize(character)]
            else:
                tokens.append(id_)
        return tuple(tokens)

    @cached_property
    def _twin(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows the quotable tokens only by an alias, and the true ids of its added tokens."""
        twin = Tokenizer(self._backend.model)
        twin.normalizer = self._backend.normalizer
        twin.pre_tokenizer = self._backend.pre_tokenizer
        original_ids = {}
        added = self._backend.get_added_tokens_decoder()
        renamed = {id_: _renamed(token, id_) if id_ in self._names else token for id_, token in added.items()}
        twin.add_tokens(list(renamed.values()))
        for id_, token in renamed.items():
            original_ids[twin.token_to_id(token.content)] = id_
        return twin, original_ids


def is_quoted(text: str) -> bool:
    return MARK in text


def _alias(id_: int) -> str:
    return f"<{MARK}:{id_}>"


def _renamed(token: AddedToken, id_: int) -> AddedToken:
    return AddedToken(_alias(id_), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)


@lru_cache(maxsize=16)
def _any_of(names: Collection[str]) -> re.Pattern[str]:
    """Return a pattern that matches the longest of `names`, as the tokenizer does."""
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
