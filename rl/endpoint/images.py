"""Reads a request's images. They come as data URLs: the server opens no file and fetches nothing for a client."""

import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.endpoint.errors import ApiError, invalid, unsupported
from lockstep.rl.endpoint.limits import MAX_IMAGES, MAX_REQUEST_PIXELS
from lockstep.rl.images.decoding import BadImage, decode, digest_of
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import own_size_key, payload_of
from lockstep.rl.images.reading import DATA_URL, bytes_of_data_url

log = logging.getLogger(__name__)

MAX_KNOWN = 65536

_known: dict[bytes, Image] = {}  # by the hash of their files, which they do not hold


class RequestImages:
    """Reads the images of one request, and limits their number and their pixels."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._num_images = 0
        self._num_pixels = 0

    def read(self, part: Mapping[str, Any], where: str) -> Image:
        url = payload_of(part)
        if not isinstance(url, str) or not DATA_URL.match(url):
            raise unsupported(where, "an image must be a data URL, such as data:image/png;base64,iVBORw0KGg...")
        if key := own_size_key(part):
            raise unsupported(f"{where}.{key}", "the server's --max-image-pixels applies to all images.")
        if reason := self._chat.images.why_blind():
            raise cannot_see(where, reason)
        self._num_images += 1
        if self._num_images > MAX_IMAGES:
            raise invalid(where, f"is over the limit of {MAX_IMAGES} images a request.")
        try:
            image = _checked(bytes_of_data_url(url))
        except BadImage as problem:
            raise invalid(where, str(problem)) from None
        self._num_pixels += image.width * image.height
        if self._num_pixels > MAX_REQUEST_PIXELS:
            raise invalid(where, f"is over the limit of {MAX_REQUEST_PIXELS:,} pixels a request. Scale them down.")
        return image


def cannot_see(where: str, reason: str) -> ApiError:
    """The reason names the server's files, so it goes only to the log."""
    _warn_once(reason)
    return unsupported(where, "the model cannot be shown images. The server's log says why.")


@cache
def _warn_once(reason: str) -> None:
    log.warning("A request has an image. %s", reason)


def _checked(data: bytes) -> Image:
    """Decode a file only once, although a conversation sends it with every turn."""
    key = hashlib.sha256(data).digest()
    known = _known.get(key)
    if known is None:
        pixels = decode(data)
        known = Image(digest_of(pixels), pixels.width, pixels.height, encoded=b"")
        if len(_known) >= MAX_KNOWN:
            _known.clear()
        _known[key] = known
    return replace(known, encoded=data)
