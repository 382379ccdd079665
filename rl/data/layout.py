"""Which columns make the prompt, the label and the tools."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lockstep.rl.data.columns import Key, find_key, fold, listed, no_such_column, value_at
from lockstep.rl.data.image_places import IMAGE_KEYS, TAG, place_images
from lockstep.rl.data.messages import checked_tools, decoded_prompt
from lockstep.rl.data.prompt_template import PromptTemplate
from lockstep.rl.data.question_parts import MEDIA, MOVING, SYSTEM, is_blank, is_within, question_parts
from lockstep.rl.data.records import BadRow, Record
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import text_of
from lockstep.rl.samples import Row

PROMPT_KEYS = ("prompt", "messages", "question", "problem")
LABEL_KEYS = ("label", "reward_model.ground_truth", "answer", "ground_truth")
QUESTION_KEYS = ("question", "problem", "query")  # beside a prompt column, which may then be a mere instruction
KNOWN_COLUMNS = ("tools", "metadata")
GSM8K_ENDING = re.compile(r"\n#### *(\S.*)\s*\Z")


@dataclass(frozen=True)
class Layout:
    prompt: Key  # empty only with a template
    label: Key  # empty if there is none
    tools: str
    template: PromptTemplate | None
    ends_like_gsm8k: bool  # the label may be a worked solution with the answer on its last line
    is_prompt_guessed: bool
    completion: Key  # empty except in supervised training
    image_key: str | None = None  # the user's, folded

    @classmethod
    def of(
        cls,
        first: Record,
        prompt_key: str | None,
        label_key: str | None,
        template: str | None,
        completion: Key,
        image_key: str | None = None,
    ) -> "Layout":
        """Work out a file's layout from its first record and the user's flags."""
        prompt = choose_key(first, prompt_key, PROMPT_KEYS, "--prompt-key")
        label = choose_key(first, label_key, LABEL_KEYS, "--label-key")
        if not prompt and template is None:
            raise BadRow(f"has no prompt column among {listed(first)}. Name it with --prompt-key or --prompt-template.")
        (tools,) = find_key(first, "tools") or ("tools",)
        image_key = fold(image_key) if image_key else None
        image_keys = (image_key, *IMAGE_KEYS) if image_key else IMAGE_KEYS
        return cls(
            prompt=prompt,
            label=label,
            tools=tools,
            template=None if template is None else PromptTemplate.parse(template, first, prompt, image_keys),
            ends_like_gsm8k=label_key is None and fold(".".join(label)) == "answer",
            is_prompt_guessed=prompt_key is None,
            completion=completion,
            image_key=image_key,
        )

    @property
    def prompt_key(self) -> str:
        """The prompt's column, or the template that makes the prompt."""
        return self.template.text if self.template else ".".join(self.prompt)

    @property
    def label_key(self) -> str | None:
        return ".".join(self.label) or None

    @cached_property
    def shown(self) -> frozenset[str]:
        """The columns that the prompt is made of."""
        keys = [field.key for field in self.template.fields] if self.template else [self.prompt]
        return frozenset(key[0] for key in keys)

    @cached_property
    def allows_placeholders(self) -> bool:
        """Whether the user has said to do without the pictures."""
        template = self.template
        return template is not None and (template.is_one_column or any(map(MEDIA.fullmatch, template.omitted)))

    def image_column(self, names: Collection[str]) -> str | None:
        """Return the column among `names` whose images the model is shown."""
        placed = [field.key[0] for field in self.template.fields if field.is_image] if self.template else []
        named = [name for name in names if name in placed] + [name for name in names if fold(name) == self.image_key]
        usual = [name for key in IMAGE_KEYS for name in names if fold(name) == key and self._is_unmentioned(name)]
        return next(iter(named + usual), None)

    def how_to_omit(self, column: str) -> str:
        if self.template:
            return f"add {{{column}:omit}} to --prompt-template"
        return f"pass --prompt-template '{{prompt}}{{{column}:omit}}'"

    def system_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns among `names` that become the system message."""
        return [name for name in names if SYSTEM.fullmatch(fold(name)) and self._is_unmentioned(name)]

    def unshown_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns among `names` that may be part of the question, and that no setting speaks of."""
        parts = question_parts(names)
        unused = [name for name in names if name != self.image_column(names) and self._is_unmentioned(name)]
        return [name for name in unused if name in parts or self._may_be_the_question(name)]

    def metadata_only(self, names: Collection[str]) -> list[str]:
        """Return the columns among `names` that the model is not shown, apart from the label's."""
        used = {*self.shown, *self.label[:1], *self.completion[:1], self.tools, *self.system_columns(names)}
        return [name for name in names if name not in used and name != self.image_column(names)]

    def read(self, record: Record, images: Sequence[Image] = ()) -> tuple[Any, Any, list[Record] | None]:
        """Return the prompt, the label and the tools, with JSON text decoded. `describe_prompt` checks the prompt."""
        if not self.label and not record.keys().isdisjoint(LABEL_KEYS):
            stray = next(key for key in LABEL_KEYS if key in record)
            raise BadRow(f"has {stray!r}, which the first row lacks. Give every row a label, or none.")
        prompt = self.template.fill(record) if self.template else decoded_prompt(value_at(record, self.prompt))
        label = value_at(record, self.label) if self.label else None
        if self.template:
            self.template.check_label(record, label)
        tools = record.get(self.tools)
        return place_images(prompt, images) if images else prompt, label, checked_tools(tools) if tools else None

    def label_of(self, record: Record) -> Any:
        """Return the label as a reward gets it."""
        return self._final_answer(value_at(record, self.label)) if self.label else None

    def check_images_kept(self, record: Record) -> None:
        """Refuse a row whose text has a tag for an image that a template of one column leaves out in passing."""
        if self.template is None or not self.template.is_one_column:
            return
        for name, cell in record.items():
            if fold(name) in IMAGE_KEYS and name not in self.shown and not is_blank(cell):
                raise BadRow(
                    f"has {TAG} in its prompt, and a --prompt-template of one column leaves {name!r} out. Pass "
                    f"--image-key {name} to show the images, or {self.how_to_omit(name)} to train without them."
                )

    def check_nothing_lost(self, record: Record, unshown: Sequence[str], texts: Sequence[str]) -> None:
        """Refuse a row that has, in one of the `unshown` columns, something that its prompt does not say."""
        if not any(self._is_lost(name, record.get(name), texts) for name in unshown):
            return
        filled = [name for name in unshown if not is_blank(record.get(name))]
        media = [name for name in filled if MEDIA.fullmatch(fold(name))]
        words = [name for name in filled if name not in media]
        problem = f"has {', '.join(map(repr, filled))}, which would not reach the model."
        if any(MOVING.search(fold(name)) for name in media):
            problem += " Video and audio are not trained."
        elif media:
            problem += f" If {media[0]!r} holds all the row's images, pass --image-key {media[0]}."
        omissions = "".join(f"{{{name}:omit}}" for name in media)
        if self.template:
            showing = f"Add {{{words[0]}}} to --prompt-template to show it, or" if words else "Add"
            raise BadRow(f"{problem} {showing} {{{(words or media)[0]}:omit}} to the template to leave it out.")
        own = f"{{{'.'.join(self.prompt)}}}"
        if words:
            pieces = sorted([own, *(f"{{{name}}}" for name in words)], key=lambda piece: not _goes_first(piece))
            suggestion = "\\n\\n".join(pieces) + omissions
            problem += f" To show the text, pass --prompt-template '{suggestion}'."
        if self.image_column(record):  # which a template of one column would leave out too
            own += "".join(f"{{{name}:omit}}" for name in filled)
        raise BadRow(f"{problem} To leave it out, pass --prompt-template '{own}'.")

    def without_padding(self, record: Record) -> Record:
        """Drop the nulls that Parquet pads messages and tools with."""
        return {
            name: without_nulls(value) if isinstance(value, list) and name in (*self.shown, self.tools) else value
            for name, value in record.items()
        }

    def row(self, record: Record, source: str, column_names: Sequence[str], images: Sequence[Image] = ()) -> Row:
        """Build the `Row` of a checked record. Its `columns` have None for those of `column_names` that it lacks."""
        prompt, label, tools = self.read(record, images)
        prompt = with_system(prompt, record, self.system_columns(record))
        if not isinstance(prompt, str):
            prompt = [_with_content(message) for message in prompt]
        label = self._final_answer(label)
        taken = [self.label, (self.tools,)] if self.template else [self.prompt, self.label, (self.tools,)]
        metadata = {
            fold(key) if fold(key) in KNOWN_COLUMNS and fold(key) not in record else key: value
            for key, value in record.items()
            if (key,) not in taken
        }
        columns = dict.fromkeys(column_names) | record
        return Row(prompt, label, metadata | {"tools": tools} if tools else metadata, source, columns)

    def _final_answer(self, label: Any) -> Any:
        if self.ends_like_gsm8k and isinstance(label, str):
            ending = GSM8K_ENDING.search(label)
            return ending[1].rstrip() if ending else label
        return label

    def _is_unmentioned(self, name: str) -> bool:
        """Whether the column `name` is neither used nor left out on purpose."""
        if name in self.shown or (name,) in (self.label[:1], self.completion[:1]):
            return False
        return self.template is None or not (self.template.is_one_column or fold(name) in self.template.omitted)

    def _may_be_the_question(self, name: str) -> bool:
        """Whether `name` is a `question` beside a guessed prompt column, or the prompt that a template forgot."""
        if (name,) == self.prompt[:1]:
            return not any(fold(shown) in (*PROMPT_KEYS, "instruction", "query") for shown in self.shown)
        return self.is_prompt_guessed and fold(name) in QUESTION_KEYS

    def _is_lost(self, name: str, value: Any, texts: Sequence[str]) -> bool:
        """Whether a cell holds something that the prompt's `texts` do not say."""
        if MEDIA.fullmatch(fold(name)):
            return not is_blank(value)
        if fold(name) in QUESTION_KEYS and (name,) != self.prompt[:1] and not _is_sentence(value):
            return False
        if fold(name) == "text" and isinstance(value, str) and is_within(texts[-1], [value]):
            return False  # the whole example, as Alpaca has it for supervised training
        return not is_within(value, texts)


def with_system(prompt: Any, record: Record, columns: Sequence[str]) -> Any:
    """Return a checked prompt with the text of the row's system column as its first message."""
    for name in columns:
        system = record.get(name)
        if is_blank(system):
            continue
        fix = f"To leave the column out, pass --prompt-template '{{prompt}}{{{name}:omit}}'."
        if not isinstance(system, str):
            raise BadRow(f"has a {name!r} that is not text. {fix}")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if text_of(messages[0].get("content")).startswith(system.strip() + "\n"):
            continue  # the prompt was built from it
        if messages[0]["role"] != "system":
            prompt = [{"role": "system", "content": system}, *messages]
        elif text_of(messages[0].get("content")).strip() != system.strip():
            raise BadRow(f"has a system message, and other text in {name!r}. Keep one. {fix}")
    return prompt


def is_usable_label(label: Any) -> bool:
    """Whether a built-in reward can compare with `label`. Numbers that are not finite were read as None."""
    if isinstance(label, str):
        return bool(label.strip())
    if isinstance(label, list):
        return bool(label) and all(not isinstance(item, list) and is_usable_label(item) for item in label)
    return type(label) in (int, float)


def _is_sentence(value: Any) -> bool:
    """Whether a `question` cell holds one, rather than its number or its name."""
    return isinstance(value, str) and not re.fullmatch(r"[\w./:-]*", value.strip(), re.ASCII)


def _goes_first(field: str) -> bool:
    return re.search("context|passage|paragraph|article|document|story|body|table|history", fold(field)) is not None


def choose_key(record: Record, given: str | None, usual: Sequence[str], flag: str) -> Key:
    """Return the key that `flag` gave, or else the first of the `usual` ones that the record has."""
    for name in usual if given is None else [given]:
        if key := find_key(record, name):
            return key
    if given is not None:
        raise BadRow(no_such_column(record, given, flag))
    return ()


def _with_content(message: Record) -> Record:
    """Return a message without its null fields, and with a content, if only an empty one."""
    return {"content": ""} | {key: value for key, value in message.items() if value is not None}


def without_nulls(value: Any) -> Any:
    """Drop the null fields of every object in `value`, but for a message's content."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None or key == "content"}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
