"""Where a column's images go in a prompt: at its empty image parts, at its `<image>` tags, or else before its text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from lockstep.rl.data.question_parts import is_blank
from lockstep.rl.data.records import BadRow, Record, load_json
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import SEEING_ROLES, as_parts, image_part, images_in, is_image_part, text_part

IMAGE_KEYS = ("images", "image")
TAG = "<image>"


def items_of(cell: Any) -> list[Any]:
    """Return what stands for each image in a cell. A CSV file holds a list as JSON."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        with suppress(BadRow):
            cell = load_json(cell)
    return [item for item in (cell if isinstance(cell, list) else [cell]) if not is_blank(item)]


def place_images(prompt: Any, images: Sequence[Image], first_index: int = 0) -> Any:
    """Return a prompt with the images as parts of its messages. One that is malformed is left to its check.

    `first_index` is the first image's place in its column.
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        return prompt
    num_places = count_places(messages)
    if not num_places:
        return _without_places(messages, images)
    uses_tags = not count_empty_parts(messages)
    if num_places != len(images):
        place = f"{TAG} tag" if uses_tags else "empty image part"
        raise BadRow(
            f"has {_counted(len(images), 'image')}, and {_counted(num_places, place)} in its user's messages. "
            "Give each image one place, or give none to put them all first."
        )
    for index, part in enumerate(filter(_is_empty_part, _parts(messages)), first_index):
        if part.get("index") not in (None, index):
            raise BadRow(
                f"has an image part with the index {part['index']!r:.20} where image {index} would go. "
                "List the images in the order of their parts."
            )
    remaining = iter(images)
    return [_filled(message, remaining, uses_tags) if _may_see(message) else message for message in messages]


def count_places(messages: Sequence[Record]) -> int:
    """Count the empty image parts or, if there are none, the tags."""
    return count_empty_parts(messages) or sum(_text(part).count(TAG) for part in _parts(messages))


def count_empty_parts(messages: Sequence[Record]) -> int:
    return sum(map(_is_empty_part, _parts(messages)))


def _without_places(messages: list[Record], images: Sequence[Image]) -> list[Record]:
    """Put the images at the start of the user's first message, as TRL does."""
    if own := images_in(messages):
        if own != list(images):
            raise BadRow("has images in its messages, and others in a column that have no place there. Keep one kind.")
        return messages
    first = next((message for message in messages if message.get("role") == "user"), None)
    if first is None:
        raise BadRow("has images, and no message of the user to put them in.")
    content = [*map(image_part, images), *as_parts(first.get("content"))]
    return [message | {"content": content} if message is first else message for message in messages]


def _filled(message: Record, images: Iterator[Image], uses_tags: bool) -> Record:
    parts = []
    for part in as_parts(message.get("content")):
        if uses_tags and TAG in _text(part):
            first, *others = part["text"].split(TAG)
            parts.append(text_part(first))
            for text in others:
                parts += [image_part(next(images)), text_part(text)]
        else:
            parts.append(image_part(next(images)) if _is_empty_part(part) else part)
    content = [part for part in parts if part != text_part("")]
    return message | {"content": content} if any(map(is_image_part, content)) else message


def _may_see(message: Record) -> bool:
    return message.get("role") in SEEING_ROLES


def _parts(messages: Sequence[Record]) -> list[Any]:
    return [part for message in messages if _may_see(message) for part in as_parts(message.get("content"))]


def _is_empty_part(part: Any) -> bool:
    return is_image_part(part) and not isinstance(part.get("image"), Image)


def _text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and not is_image_part(part) else None
    return text if isinstance(text, str) else ""


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
