"""Makes an `Image` of a path, bytes, Base64, a data URL, a PIL image, or a dict that holds one of those."""

import base64
import os
import re
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import PIL.Image

from lockstep.rl.images import spool
from lockstep.rl.images.decoding import MAX_BYTES, TOO_MANY_BYTES, BadImage, as_shown, decode, digest_of, encode_png
from lockstep.rl.images.image import FileSlice, Image
from lockstep.rl.images.parts import payload_of

DATA_URL = re.compile(r"data:([^,]{0,200}),", re.IGNORECASE)
URL = re.compile(r"([a-z][a-z0-9+.-]*)://", re.IGNORECASE)
# How the files of each format start, in Base64. No path has the length, the alphabet and the lack of a suffix too.
BASE64_IMAGE = re.compile(r"(?=iVBORw0KGg|/9j/|UklGR|R0lGOD|Qk|SUkq|TU0A|AAAA..Z0eXB)[A-Za-z0-9+/\s]{40,}+={0,2}\s*")
SPELLINGS = "a path, bytes, a data URL, a PIL image or a dict such as {'bytes': ..., 'path': ...}"


def _refuse_url(url: str) -> bytes:
    raise BadImage("is a URL, and none is fetched here. Give the image itself.")


@dataclass(frozen=True)
class ImageReader:
    """Reads and checks images. By default a path is relative to the working directory, and a URL is refused."""

    locate: Callable[[str], Path] = Path
    fetch: Callable[[str], bytes] = _refuse_url
    keep: Callable[[bytes], bytes | FileSlice] = bytes  # for images without a file
    named: dict[Path | str, Image] = field(default_factory=dict)  # those that have been read from files and URLs

    def read(self, value: Any) -> Image:
        """Decode the whole image, so that no damage shows only later. Raise `BadImage` for any."""
        if isinstance(value, Mapping):
            is_bytes = isinstance(value.get("bytes"), str) and value["bytes"] and not is_inline(value["bytes"])
            value = value["bytes"].encode() if is_bytes else payload_of(value)
        if isinstance(value, Image):
            return value
        if isinstance(value, PIL.Image.Image):
            pixels = as_shown(value)
            return self._kept(pixels, encode_png(pixels))
        if isinstance(value, os.PathLike):
            return self._read_file(os.fspath(value))
        if isinstance(value, str):
            return self._read_text(value)
        if isinstance(value, bytes | bytearray):
            return self._read_bytes(bytes(value))
        raise BadImage(f"must be {SPELLINGS}.")

    def _read_text(self, text: str) -> Image:
        if DATA_URL.match(text):
            return self._read_bytes(bytes_of_data_url(text))
        if BASE64_IMAGE.fullmatch(text):
            return self._read_bytes(_from_base64(text))
        if "\0" in text:  # a data file's bytes that happen to be UTF-8
            return self._read_bytes(text.encode())
        if kept := spool.find(text):
            return _image_at(kept, kept.read())
        url = URL.match(text)
        if not url or url[1].lower() == "file":
            return self._read_file(unquote(text[url.end() :]) if url else text)
        if text not in self.named:
            self.named[text] = self._read_bytes(self.fetch(text))
        return self.named[text]

    def _read_bytes(self, data: bytes) -> Image:
        return self._kept(decode(data), data)

    def _kept(self, pixels: PIL.Image.Image, data: bytes) -> Image:
        return Image(digest_of(pixels), pixels.width, pixels.height, self.keep(data))

    def _read_file(self, name: str) -> Image:
        path = self.locate(name).absolute()
        if path in self.named:
            return self.named[path]
        try:
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):  # reading a pipe might never end
                raise BadImage("is not a file.")
            if status.st_size > MAX_BYTES:
                raise BadImage(TOO_MANY_BYTES)
            data = path.read_bytes()
        except OSError as error:
            raise BadImage(f"cannot be read at {str(path)!r:.300}: {error.strerror}.") from None
        self.named[path] = _image_at(FileSlice.of(data, str(path)), data)
        return self.named[path]


def read_image(value: Any) -> Image:
    """Read an image that a program hands over. It keeps the bytes, since the program may write its file again."""
    try:
        return value if isinstance(value, Image) else ImageReader().read(value).in_memory()
    except BadImage as problem:
        raise BadImage(f"The image {name_of(value)} {problem}") from None


def bytes_of_data_url(url: str) -> bytes:
    header = DATA_URL.match(url)
    if not header or not header[1].lower().endswith(";base64"):
        raise BadImage("must be a data URL such as data:image/png;base64,iVBORw0KGg...")
    return _from_base64(url[header.end() :])


def is_inline(text: str) -> bool:
    """Whether text holds an image, rather than naming a file or a URL."""
    return bool(DATA_URL.match(text) or BASE64_IMAGE.fullmatch(text) or "\0" in text or spool.find(text))


def name_of(value: Any) -> str:
    """Return what a message calls an image. A URL's query and password may be secret."""
    if isinstance(value, Mapping):
        value = value.get("path") or payload_of(value) or value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        return f"{value!r:.60}"
    if URL.match(value):
        value = re.sub(r"(?<=://)[^/]*@|[?#].*", "", value)
    limit = 30 if is_inline(value) else 200
    return repr(value if len(value) <= limit else f"{value[:limit]}...")


def _image_at(place: FileSlice, data: bytes) -> Image:
    pixels = decode(data)
    return Image(digest_of(pixels), pixels.width, pixels.height, place)


def _from_base64(text: str) -> bytes:
    digits = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise BadImage("is not valid Base64.") from None
