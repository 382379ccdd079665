"""Reads the images in a row: those of its image column, and those in its messages."""

import logging
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from lockstep.rl.data.image_places import items_of
from lockstep.rl.data.layout import Layout
from lockstep.rl.data.messages import ROLES, decoded_prompt
from lockstep.rl.data.records import BadRow, FileRow
from lockstep.rl.errors import UserError
from lockstep.rl.images import spool
from lockstep.rl.images.decoding import BadImage
from lockstep.rl.images.fetching import fetch
from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import has_image_parts, own_size_key, with_images_read
from lockstep.rl.images.reading import ImageReader, is_inline, name_of

log = logging.getLogger(__name__)

MAX_THREADS = 8  # each holds one image's pixels
ROWS_AHEAD = 4 * MAX_THREADS
ROWS_BETWEEN_NOTES = 10_000


@dataclass(frozen=True)
class ImageOptions:
    key: str | None = None  # the column
    fetches_urls: bool = False


class CellReader:
    """Puts `Image`s in place of the bytes in a source's rows. Every image is decoded once, and its pixels dropped."""

    def __init__(
        self, layout: Layout, columns: Collection[str], locate: Callable[[FileRow, str], Path], fetches_urls: bool
    ) -> None:
        """`columns` are those that may hold messages. `locate` finds the file that a row names."""
        self._layout = layout
        self._columns = columns
        self._locate = locate
        self._fetch = fetch if fetches_urls else _refuse_url
        self._image_column = lru_cache(layout.image_column)
        self._named: dict[Path | str, Image] = {}  # by file or URL, since many rows may ask about one image

    def read(self, rows: Iterable[FileRow]) -> Iterator[FileRow]:
        """Yield the rows in their order, while threads read the images of the next ones."""
        pending: deque[Future[FileRow]] = deque()
        num_read = 0
        threads = ThreadPoolExecutor(min(MAX_THREADS, len(os.sched_getaffinity(0))), "images")
        try:
            for row in rows:
                if not pending and not self._may_have_images(row):
                    yield row
                    continue
                pending.append(threads.submit(self._read_row, row))
                if len(pending) > ROWS_AHEAD:
                    yield pending.popleft().result()
                num_read += 1
                if num_read % ROWS_BETWEEN_NOTES == 0:
                    log.info("Checking the images, at %s.", row.source)
            while pending:
                yield pending.popleft().result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _may_have_images(self, row: FileRow) -> bool:
        for name in self._columns:
            cell = row.record.get(name)
            if not _is_plain_conversation(cell) and _has_images(cell):
                return True
        return self._image_column(tuple(row.record)) is not None

    def _read_row(self, row: FileRow) -> FileRow:
        record = dict(row.record)
        images: list[Image] = []

        def read(value: Any) -> Image:
            images.append(self._read_image(row, value))
            return images[-1]

        if column := self._image_column(tuple(record)):
            try:
                record[column] = _read_column(record[column], read)
            except BadImage as problem:
                way_out = f"To leave the column out, {self._layout.how_to_omit(column)}."
                raise UserError(f"{row.source}: in {column!r}, {problem} {way_out}") from None
        column_images = tuple(images)
        try:
            record |= {name: _read_messages(record[name], read) for name in self._columns if name in record}
        except BadImage as problem:
            raise UserError(f"{row.source}: {problem}") from None
        return replace(row, record=record, column_images=column_images, images=tuple(images))

    def _read_image(self, row: FileRow, value: Any) -> Image:
        if own_size_key(value):
            _warn_of_own_sizes()
        reader = ImageReader(lambda name: self._locate(row, name), self._fetch, spool.keep_by_content, self._named)
        try:
            return reader.read(value)
        except BadImage as problem:
            raise BadImage(f"the image {name_of(value)} {problem}") from None


def _read_column(cell: Any, read: Callable[[Any], Image]) -> Any:
    """Read a column's images. Return the cell as rewards get it, in which a path or a URL stays as it is."""
    items = items_of(cell)
    images = list(map(read, items))
    if all(isinstance(item, str) and not is_inline(item) for item in items):
        return cell
    return images[0] if items[0] is cell else images


def _is_plain_conversation(cell: Any) -> bool:
    """Whether a cell is messages with only a role and text. Most are, and a file may have millions."""
    if type(cell) is not list:
        return False
    for message in cell:  # a generator would take twice the time
        if type(message) is not dict or len(message) != 2 or type(message.get("content")) is not str:
            return False
        if "role" not in message:
            return False
    return True


def _has_images(value: Any) -> bool:
    if isinstance(value, str):
        return "image" in value and not isinstance(decoded := _decoded(value), str) and _has_images(decoded)
    if isinstance(value, dict):
        return has_image_parts(value) if _is_message(value) else any(map(_has_images, value.values()))
    return isinstance(value, list) and any(map(_has_images, value))


def _read_messages(value: Any, read: Callable[[Any], Image]) -> Any:
    """Read the images of any messages within a cell."""
    if not _has_images(value):
        return value
    if isinstance(value, str):
        return _read_messages(_decoded(value), read)
    if isinstance(value, list):
        return [_read_messages(item, read) for item in value]
    if _is_message(value):
        return with_images_read([value], read)[0]
    return {key: _read_messages(item, read) for key, item in value.items()}


def _is_message(value: dict[str, Any]) -> bool:
    return value.get("role") in ROLES


def _decoded(text: str) -> Any:
    with suppress(BadRow):  # the check of the prompt says what is wrong with it
        return decoded_prompt(text)
    return text


def _refuse_url(url: str) -> bytes:
    raise BadImage("is a URL. Pass --fetch-image-urls to download it, or give its path.")


@cache
def _warn_of_own_sizes() -> None:
    log.warning("The sizes that the data asks for, such as max_pixels, are ignored. --max-image-pixels applies to all.")
