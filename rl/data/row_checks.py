"""Checks every row as a file is read, and notes what can be judged only once the model is known."""

import pickle
import string
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from lockstep.rl.backslashes import lost_backslash, strings_in
from lockstep.rl.chat.markup import clues
from lockstep.rl.data.image_places import TAG, count_empty_parts
from lockstep.rl.data.layout import Layout, with_system
from lockstep.rl.data.messages import describe_prompt
from lockstep.rl.data.question_parts import check_placeholders
from lockstep.rl.data.records import BadRow, FileRow, Record
from lockstep.rl.errors import UserError
from lockstep.rl.images.image import Image

PRINTABLE_ASCII = (string.ascii_letters + string.digits + string.punctuation + " \n").encode()


@dataclass(frozen=True, slots=True)
class CheckedRow:
    pickled: bytes  # the arguments of its `Row`: half the memory of the objects, and each reader gets its own copy
    prompt_hash: int  # the hashes hold within one process only
    shape_hash: int  # of the order of roles, and whether there are tools
    num_characters: int
    images: tuple[Image, ...]


class RowChecker:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.characters = set(PRINTABLE_ASCII.decode())  # with every other one that a row shows the model
        self.markup_clues: set[str] = set()
        self.column_names: dict[str, None] = {}  # of any row, in the order in which they appear
        self._has_column_images = False
        self._first_unfilled: str | None = None  # the source of a row with a tag for an image, and none in its column
        self._image_column = lru_cache(layout.image_column)
        self._system_columns = lru_cache(layout.system_columns)
        self._unshown_columns = lru_cache(layout.unshown_columns)

    def check(self, row: FileRow) -> CheckedRow:
        """Return the row as it is kept, or raise `BadRow`."""
        record = self.layout.without_padding(row.record) if row.is_padded else row.record
        names = tuple(record)
        prompt, label, tools = self.layout.read(record, row.column_images)
        texts, roles = describe_prompt(prompt)
        if system := self._system_columns(names):
            texts, roles = describe_prompt(with_system(prompt, record, system))
        if "images" in "".join(roles):
            check_images_given(prompt)
        if unshown := self._unshown_columns(names):
            self.layout.check_nothing_lost(record, unshown, texts)
        for text in texts:
            check_backslashes("prompt", text)
            if "<" in text:
                self._check_tags(row, text)
        if row.column_images:
            self._has_column_images = True
        check_backslashes("label", label)
        check_backslashes("tool", tools)

        shown = " ".join([*texts, *strings_in(tools)] if tools else texts)
        self.characters.update(shown.encode().translate(None, PRINTABLE_ASCII).decode())
        self.markup_clues |= clues(shown)
        self.column_names.update(dict.fromkeys(names))
        return CheckedRow(
            pickled=pickle.dumps((record, row.source, row.column_images)),
            prompt_hash=hash((*texts, roles, row.images)),
            shape_hash=hash((roles, not tools)),
            num_characters=sum(map(len, texts)),
            images=row.images,
        )

    def check_all_filled(self) -> None:
        """Refuse a tag without an image, wherever in a text it stands, if any row has images in a column."""
        if self._has_column_images and self._first_unfilled:
            raise UserError(
                f"{self._first_unfilled} has {TAG} in its prompt and no image, while other rows have theirs. "
                "Give it one for each tag, or remove the row."
            )

    def _check_tags(self, row: FileRow, text: str) -> None:
        if TAG in text and "</image>" not in text and not row.column_images:
            self.layout.check_images_kept(row.record)
            self._first_unfilled = self._first_unfilled or row.source
        if not self.layout.allows_placeholders:
            check_placeholders(text, len(row.images), self._image_column(tuple(row.record)))


def check_images_given(messages: list[Record]) -> None:
    if count_empty_parts(messages):
        raise BadRow("has an empty image part, and no image for it. Name their column with --image-key.")


def check_backslashes(what: str, value: Any) -> None:
    """Refuse a row in whose `what` a LaTeX command has lost its backslash."""
    if value is None or (isinstance(value, str) and value.isprintable()):  # most values, and quick to tell
        return
    for text in strings_in(value):
        if problem := lost_backslash(text):
            raise BadRow(f"has a {what} that {problem}")
