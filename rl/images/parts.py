"""Images as parts of a message's content. Once they are read, each is `{"type": "image", "image": Image}`."""

from collections.abc import Callable, Iterable, Mapping
from itertools import groupby
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.images.image import Image

IMAGE_TYPES = ("image", "image_url", "input_image")  # transformers', and those of OpenAI's two APIs
PAYLOAD_KEYS = ("bytes", "image", "image_url", "url", "base64", "path")  # `datasets` has a file's name beside its bytes
SEEING_ROLES = ("user", "tool", "ipython")
MESSAGE_KEYS = ("image", "images")  # Ollama and others put a message's images beside its content
OWN_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # of qwen-vl-utils


def image_part(image: Any) -> dict[str, Any]:
    return {"type": "image", "image": image}


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def is_image_part(part: Any) -> bool:
    """Whether a part stands for an image. It may lack one, to mark the place of a column's. Qwen's have no type."""
    if not isinstance(part, Mapping):
        return False
    if part.get("type") is None:
        return part.get("image") is not None or part.get("image_url") is not None
    return part["type"] in IMAGE_TYPES


def payload_of(value: Any) -> Any:
    """Return what a part or another dict says its image is, or None if it has none."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in PAYLOAD_KEYS if value.get(key) not in (None, "", b"")), None)
    return value


def own_size_key(value: Any) -> str | None:
    """Return a key by which a part, or its `image_url`, asks for a size of its own."""
    if not isinstance(value, Mapping):
        return None
    return next(filter(value.get, OWN_SIZE_KEYS), None) or own_size_key(value.get("image_url"))


def images_in(messages: Any) -> list[Image]:
    """Return the images of messages that have been read, in order. Text has none."""
    if isinstance(messages, str):
        return []
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    parts = [part for content in contents for part in content if isinstance(part, Mapping)]
    return [part["image"] for part in parts if isinstance(part.get("image"), Image)]


def with_images_read(messages: Iterable[Mapping[str, Any]], read: Callable[[Any], Image]) -> list[Mapping[str, Any]]:
    """Return the messages with every image, however it is spelled, as a part that holds an `Image`."""
    return [_with_images_read(message, read) for message in messages]


def has_image_parts(message: Mapping[str, Any]) -> bool:
    """Whether a message has an image in any spelling, or a place for one."""
    content = message.get("content")
    parts = () if isinstance(content, str) else as_parts(content)
    return any(map(is_image_part, parts)) or any(map(message.get, MESSAGE_KEYS))


def as_parts(content: Any) -> list[Any]:
    if isinstance(content, list | tuple):
        return [text_part(part) if isinstance(part, str) else part for part in content]
    return [] if content in (None, "") else as_parts([content])


def joined_content(content: Any) -> str | list[dict[str, Any]]:
    """Return one text or, if there are images, parts of which no two texts are neighbours.

    A token's name that is spread over two parts is then quoted like any other.
    """
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for are_images, run in groupby(as_parts(content), is_image_part):
        given = list(run)
        parts += map(_checked_image, given) if are_images else [text_part(text_of(given))]
    return parts if any(map(is_image_part, parts)) else "".join(part["text"] for part in parts)


def text_of(content: Any) -> str:
    """Return a message's content without its images."""
    if isinstance(content, str):
        return content
    return "".join(_text_of(part) for part in as_parts(content) if not is_image_part(part))


def map_images(value: Any, convert: Callable[[Image], Any]) -> Any:
    """Return a copy of nested lists and dicts, with something else in the place of each `Image`."""
    if isinstance(value, Image):
        return convert(value)
    if isinstance(value, Mapping):
        return {key: map_images(item, convert) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_images(item, convert) for item in value]
    return value


def with_data_urls(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message with its images in OpenAI's spelling."""
    if not images_in([message]):
        return dict(message)
    content = [
        {"type": "image_url", "image_url": {"url": part["image"].to_data_url()}} if is_image_part(part) else part
        for part in message["content"]
    ]
    return {**message, "content": content}


def _checked_image(part: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(part.get("image"), Image):
        raise UserError('A message has an image part without an image. Give it as {"type": "image", "image": ...}.')
    return image_part(part["image"])


def _text_of(part: Any) -> str:
    if part is None:
        return ""
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise UserError(f"A message has a part that is neither text nor an image: {part!r:.60}")
    return part["text"]


def _with_images_read(message: Mapping[str, Any], read: Callable[[Any], Image]) -> Mapping[str, Any]:
    if not has_image_parts(message):
        return message
    given = [message[key] for key in MESSAGE_KEYS if message.get(key)]
    beside = [image for value in given for image in (value if isinstance(value, list | tuple) else [value])]
    parts = [image_part(read(image)) for image in beside]
    for part in as_parts(message.get("content")):
        if not is_image_part(part):
            parts.append(part)
        elif payload_of(part) is None:
            parts.append({"type": "image", "index": part.get("index")})
        else:
            parts.append(image_part(read(part)))
    return {key: value for key, value in message.items() if key not in MESSAGE_KEYS} | {"content": parts}
