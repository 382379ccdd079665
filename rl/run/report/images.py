"""Which thumbnails the page holds: each once, and those of the newest steps first."""

import base64
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from lockstep.rl.run.report.samples import thumbnails_in
from lockstep.rl.run.report.series import MB, Series

BUDGET = 8 * MB


def embed_images(run: Path, series: Sequence[Series]) -> dict[str, str]:
    """Return data URLs by the thumbnails' names. The series take turns, so that each shows some."""
    urls: dict[str, str] = {}
    room = BUDGET
    for turn in zip_longest(*map(_newest_first, series)):
        for name in filter(None, turn):
            if name in urls or not (run / name).is_file():
                continue
            url = "data:image/webp;base64," + base64.b64encode((run / name).read_bytes()).decode()
            room -= len(url)
            if room < 0:
                return urls
            urls[name] = url
    return urls


def _newest_first(series: Series) -> Iterator[str]:
    for batch in reversed(series.batches):
        for group in batch.groups:
            for messages in (group.prompt, *(answer.messages for answer in group.answers)):
                yield from thumbnails_in(messages)
