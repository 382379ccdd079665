"""The columns that data sets commonly use for a part of the question, which the model must not lose unasked."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from lockstep.rl.data.columns import fold
from lockstep.rl.data.records import BadRow

SYSTEM = re.compile(r"system([_ ]?(prompt|message|instruction))?")
CHOICES = re.compile(r"(answer_?)?(choices|options)|candidates|endings|mc[12]_targets")
MEDIA = re.compile(
    r"(decoded_|question_|input_)?(image|img|picture|photo|figure|diagram|audio|video)s?"
    r"(_?(\d+|urls?|paths?|files?|filename|bytes|base64|data))?"
)
MOVING = re.compile("audio|video")  # among the media
NOT_TRAINED = "and video and audio are not trained. Remove such rows,"
TEXT = re.compile(
    r"(context|passage|paragraph|article|document|instruction|table|premise|sentence|snippet|excerpt)s?"
    r"|(sql|question|problem|input)_(context|text)|input|story|body|ctx|hypothesis|history|background|starter_code"
    r"|text|functions|schema|abstract|scenario|dialog(ue)?|transcript"
    r"|(option|choice|ending|sentence)[_ ]?[a-j\d]|op[a-e]|answer[a-e]|sol[12]"
)
PART = re.compile(f"{CHOICES.pattern}|{MEDIA.pattern}|{TEXT.pattern}")
LETTERS = frozenset("ABCDEFGHIJ")
BLANKS = frozenset({"", "[]", "{}", "null", "none", "nan", "<noinput>"})  # as CSV files and Alpaca spell nothing
# A tag that stands for a picture is at the start or the end of a line, or has a number.
MEDIA_TAG = r"<(image|img|audio|video)>|<\|(image|audio|video|vision_start|vision_end|image_pad|video_pad)\|>"
PLACEHOLDER = re.compile(
    rf"^(<image>|({MEDIA_TAG})(?! [a-z]))|(<image>|(?<![a-z] )({MEDIA_TAG}))[ \t]*$|<(image|audio|video)[ _]\d+>",
    re.MULTILINE,
)


def question_parts(names: Collection[str]) -> list[str]:
    """Return those of a file's columns that hold a part of the question."""
    has_lettered_choices = all(letter in names for letter in "ABC")
    return [name for name in names if PART.fullmatch(fold(name)) or (has_lettered_choices and name in LETTERS)]


def is_blank(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and value.strip().casefold() in BLANKS)


def is_within(value: Any, texts: Sequence[str]) -> bool:
    """Whether the prompt says all that `value` does, but for the white space."""
    if isinstance(value, dict | list):
        return all(is_within(item, texts) for item in (value.values() if isinstance(value, dict) else value))
    if is_blank(value):
        return True
    piece = str(value)
    if any(piece in text for text in texts):
        return True
    return any("".join(piece.split()) in "".join(text.split()) for text in texts)


def check_placeholders(text: str, num_images: int, image_column: str | None) -> None:
    """Refuse text that points to a film, a sound, or an image that the row lacks. HTML, whose tags close, does not."""
    for tag in (found[0].strip() for found in PLACEHOLDER.finditer(text)):
        is_of_image = not MOVING.search(tag)
        number = re.search(r"\d+", tag)
        if f"</{tag[1:]}" in text or (is_of_image and num_images >= max(1, int(number[0][:9]) if number else 1)):
            continue
        if is_of_image and num_images:
            raise BadRow(f"has {tag} in its prompt, and only {num_images} of its images. Add the others.")
        if is_of_image and image_column:
            raise BadRow(f"has {tag} in its prompt, and no image in {image_column!r}. Give it one, or remove the row.")
        problem = "and no image. Name their column with --image-key," if is_of_image else NOT_TRAINED
        raise BadRow(
            f"has {tag} in its prompt, {problem} or pass --prompt-template '{{prompt}}' to train on the text as it is."
        )
