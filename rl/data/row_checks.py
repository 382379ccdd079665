"""Checks every row as a file is read, and notes what can be judged only once the model is known."""

import string
from array import array
from itertools import chain
from typing import Any

from lockstep.rl.backslashes import lost_backslash, strings_in
from lockstep.rl.chat.markup import clues
from lockstep.rl.data.blocks import BadRow, Block, Record
from lockstep.rl.data.layout import Layout, is_usable_label, with_system
from lockstep.rl.data.messages import describe_prompt
from lockstep.rl.data.question_parts import check_placeholders

# `shape` stands for the order of roles and whether there are tools. The hashes hold within one process only.
FACTS = ("prompt_hash", "shape", "num_characters", "has_label")
PRINTABLE_ASCII = (string.ascii_letters + string.digits + string.punctuation + " \n").encode()


class RowChecker:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.facts = array("q")  # each row's FACTS, one after the other
        self.characters = set(PRINTABLE_ASCII.decode())
        self.markup_clues: set[str] = set()
        self.unseen = set(layout.shown)  # the prompt's columns that no row has had so far

    def check(self, block: Block) -> None:
        """Add the block's rows, or raise the error of its first bad one."""
        records = list(block.scan(self.layout.is_checked))
        names = dict.fromkeys(chain.from_iterable(records))
        self.unseen.difference_update(names)
        system = self.layout.system_columns(names)
        unshown = self.layout.unshown_columns(names)
        shown: list[str] = []
        for index, record in enumerate(records):
            try:
                shown += self._check_row(record, system, unshown)
            except BadRow as problem:
                raise block.error(index, problem) from None
        text = " ".join(shown)
        self.characters.update(text.encode().translate(None, PRINTABLE_ASCII).decode())
        self.markup_clues |= clues(text)

    def _check_row(self, record: Record, system: list[str], unshown: list[str]) -> list[str]:
        """Return the pieces of text that the row shows the model."""
        prompt, label, tools = self.layout.read(record, exact=False)
        texts, roles = describe_prompt(prompt)
        if system:
            texts, roles = describe_prompt(with_system(prompt, record, system))
        if unshown:
            self.layout.check_nothing_lost(record, unshown, texts)
        num_characters = 0
        for text in texts:
            num_characters += len(text)
            if not text.isprintable():
                _check_backslashes("prompt", text)
            if "<" in text and not self.layout.allows_placeholders:
                check_placeholders(text)
        if not (isinstance(label, str) and label.isprintable()):
            _check_backslashes("label", label)
        self.facts.fromlist([hash((*texts, roles)), hash((roles, not tools)), num_characters, is_usable_label(label)])
        if not tools:
            return texts
        _check_backslashes("tool", tools)
        return [*texts, *strings_in(tools)]


def _check_backslashes(what: str, value: Any) -> None:
    for text in strings_in(value):
        if problem := lost_backslash(text):
            raise BadRow(f"has a {what} that {problem}")
