r"""`--prompt-template`: a prompt as text over a row's columns. Nothing in it is evaluated.

`{name}` is a column, except where the braces belong to LaTeX, as in `\boxed{}` and `\frac{a}{b}`. Doubled braces are
single ones, as in Python, and `\n` is a line break unless it begins a LaTeX command.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

from lockstep.rl.chat.quoting import MARK
from lockstep.rl.data.cell_text import as_choices, cell_text
from lockstep.rl.data.columns import Key, find_key, fold, no_such_column, value_at
from lockstep.rl.data.image_places import TAG, items_of
from lockstep.rl.data.messages import decoded_prompt, describe_prompt
from lockstep.rl.data.question_parts import CHOICES, MEDIA, TEXT
from lockstep.rl.data.records import BadRow, Record
from lockstep.rl.errors import UserError
from lockstep.rl.images.parts import as_parts, is_image_part, text_of, text_part

FLAG = "--prompt-template"
OMIT = "omit"
STYLE = re.compile(rf"(.+):(A|0|1|{OMIT})")
NAME = re.compile(r"[^\W\d][\w .-]*")
PYTHON_FIELD = re.compile(r"([^\W\d][\w.]*)\s*[!:\[(|]")
LATEX_COMMAND = re.compile(r"\\[A-Za-z]+\*?(\[[^\[\]]*\])?\Z")
COMMANDS_WITH_N = "nabla ne neg neq newcommand newline nexists ngeq ni nleq nmid noindent nonumber not notin nu".split()
LINE_BREAK = re.compile(rf"\\\\|\\(?!(?:{'|'.join(COMMANDS_WITH_N)})(?![A-Za-z]))(n)")


@dataclass(frozen=True)
class Field:
    """A `{column}` in the template."""

    key: Key
    style: str  # A, 0 or 1 to mark a list's items from; empty for the default
    is_image: bool = False  # it marks where the row's images go

    @cached_property
    def is_optional(self) -> bool:
        """Whether a row may lack it, as rows of JSON do that have no context to give."""
        return self.is_image or _is_optional(self.key[0])

    def value(self, record: Record) -> Any:
        return None if self.is_optional and self.key[0] not in record else value_at(record, self.key)

    @cached_property
    def first_mark(self) -> str:
        """The mark of a list's first item. Choices are lettered by default, and other lists are not marked."""
        return self.style or ("A" if CHOICES.fullmatch(fold(self.key[-1])) else "")


@dataclass(frozen=True)
class PromptTemplate:
    text: str
    parts: tuple[str | Field, ...]
    fields: tuple[Field, ...]  # those of `parts`
    omitted: frozenset[str]  # the folded names of the columns that it leaves out on purpose
    prompt: Key  # the file's own prompt column, if it has one

    @classmethod
    def parse(cls, text: str, first: Record, prompt: Key, image_keys: Collection[str]) -> "PromptTemplate":
        """Resolve the template's names against a file's first record. `{prompt}` stands for the column `prompt`."""
        parser = _Parser(first, prompt, image_keys)
        with_breaks = LINE_BREAK.sub(lambda found: "\n" if found[1] else found[0], text)
        parts = tuple(part for part in parser.parts(with_breaks) if part != "")
        fields = tuple(part for part in parts if isinstance(part, Field))
        if not fields:
            raise UserError(f"{FLAG} names no column, so every prompt would be the same. Add one, as in {{prompt}}.")
        return cls(text, parts, fields, frozenset(parser.omitted), prompt)

    @property
    def is_one_column(self) -> bool:
        """Such a template can only mean that the other columns are left out."""
        return len(self.parts) == 1 and not self.omitted

    def fill(self, record: Record) -> Any:
        """Return the row's prompt. If a column holds messages, the template rewrites the user's last one."""
        texts = []
        messages: list[Record] = []
        image_parts: list[Record] = []  # of the message that is rewritten. Each stands in the text as a mark
        has_content = False
        for part in self.parts:
            if isinstance(part, str):
                texts.append(part)
                continue
            cell = part.value(record)
            value: Any = TAG * len(items_of(cell)) if part.is_image else decoded_prompt(cell)
            if part.key == self.prompt and not isinstance(value, int | float):
                describe_prompt(value)
            if _is_conversation(value):
                describe_prompt(value)
                if self.is_one_column:
                    return value
                if messages and value != messages:
                    raise BadRow(f"has messages in two columns that {FLAG} names. It can rewrite only one.")
                messages = value
                question = as_parts(messages[_last_question(messages)].get("content"))
                image_parts = list(filter(is_image_part, question))
                value = "".join(MARK if is_image_part(piece) else text_of([piece]) for piece in question)
            texts.append(cell_text(value, part.first_mark))
            has_content = has_content or bool(texts[-1].strip())
        text = "".join(texts) if has_content else ""
        if not messages:
            return text
        last = _last_question(messages)
        rewritten = messages[last] | {"content": _with_parts(text, image_parts) if image_parts else text}
        return [*messages[:last], rewritten, *messages[last + 1 :]]

    def check_label(self, record: Record, label: Any) -> None:
        """Refuse a label that counts the choices while the prompt would letter them, unless the template says so."""
        if isinstance(label, bool) or not re.fullmatch(r"[0-9]{1,3}(\.0)?", str(label)):
            return
        for field in self.fields:
            if field.style or not field.first_mark:
                continue
            choices = as_choices(field.value(record))
            if isinstance(choices, list) and float(label) <= len(choices) and str(label) not in map(str, choices):
                name = ".".join(field.key)
                raise BadRow(
                    f"has the label {label!r}, and {{{name}}} would mark the choices A, B and so on. Number them as "
                    f"the labels do, with {{{name}:0}} or {{{name}:1}}, or write {{{name}:A}} if the reward translates."
                )


def names_in(template: str) -> list[str]:
    """Return all that may be a column's name in a template, for finding a table's header."""
    return [name.partition(":")[0] for name in re.findall(r"\{([^{}]+)\}", template)]


def _with_parts(text: str, image_parts: list[Record]) -> list[Record]:
    """Put the image parts back in place of their marks. A template may repeat the question."""
    first, *others = text.split(MARK)
    parts = [text_part(first)]
    for part, after in zip(cycle(image_parts), others):
        parts += [part, text_part(after)]
    return [part for part in parts if part != text_part("")]


def _is_optional(name: str) -> bool:
    return bool(TEXT.fullmatch(fold(name)) or CHOICES.fullmatch(fold(name)))


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict) and "role" in value[0]


def _last_question(messages: list[Record]) -> int:
    """Return the index of the user's last message."""
    indexes = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not indexes:
        raise BadRow(f"has no user message for {FLAG} to rewrite.")
    return indexes[-1]


class _Parser:
    def __init__(self, first: Record, prompt: Key, image_keys: Collection[str]) -> None:
        self.image_keys = image_keys
        self.first = first
        self.prompt = prompt
        self.omitted: set[str] = set()

    def parts(self, text: str) -> Iterator[str | Field]:
        """Yield the literal text and the fields of `text`, in order."""
        position = 0
        follows_latex = False  # the last braces were a command's argument
        while "{" in text[position:]:
            start = text.index("{", position)
            end = _closing_brace(text, start)
            if end is None:
                yield text[position : start + 1]
                position = start + 1
                continue
            before = text[position:start]
            follows_latex = LATEX_COMMAND.search(before) is not None or (follows_latex and not before)
            yield before
            yield from self._group(text[start + 1 : end], follows_latex, is_index=before.endswith(("^", "_")))
            position = end + 1
        yield text[position:]

    def _group(self, inside: str, is_argument: bool, is_index: bool) -> Iterator[str | Field]:
        """Yield what one pair of braces stands for."""
        name = inside.strip()
        styled = STYLE.fullmatch(name)
        if inside.startswith("{") and _closing_brace(inside, 0) == len(inside) - 1:
            inside = inside[1:-1]
            name = inside.strip()
            if self._key(name):
                raise UserError(
                    f"{FLAG} has {{{{{inside}}}}}. Write {{{name}}} for that column, or {{{{{{{name}}}}}}} for the "
                    "column between braces. After a LaTeX command, single braces stay as they are."
                )
        elif is_argument:
            pass
        elif self._key(name):
            yield self._field(name, "")
            return
        elif styled and styled[2] == OMIT:
            key = self._key(styled[1])
            self.omitted.add(fold(key[0] if key else styled[1]))
            return
        elif styled and self._key(styled[1]):
            yield self._field(styled[1], styled[2])
            return
        elif not is_index:
            self._refuse_near_miss(styled[1] if styled else name)
        yield "{"
        yield from self.parts(inside)
        yield "}"

    def _refuse_near_miss(self, name: str) -> None:
        """Refuse braces that look like a misspelt column, or like one of Python's format fields."""
        if NAME.fullmatch(name):
            raise BadRow(f"{no_such_column(self.first, name, FLAG)} For the braces themselves, write {{{{{name}}}}}.")
        field = PYTHON_FIELD.match(name)
        if field and self._key(field[1]):
            raise UserError(f"{FLAG} has {{{name}}}. A column's name may be followed only by :A, :0, :1 or :{OMIT}.")

    def _key(self, name: str) -> Key:
        if name == "prompt" and self.prompt:
            return self.prompt
        key = find_key(self.first, name) if name else ()
        return (name,) if not key and _is_optional(name) else key

    def _field(self, name: str, style: str) -> Field:
        key = self._key(name)
        if len(key) == 1 and fold(key[0]) in self.image_keys:
            return Field(key, style, is_image=True)
        if MEDIA.fullmatch(fold(key[0])):
            raise UserError(
                f"{FLAG} names {name!r}, which is not the images' column. If it holds images, name it with "
                "--image-key; if it holds text, rename it."
            )
        return Field(key, style)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 0
    for index in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return index
    return None
