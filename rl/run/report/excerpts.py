"""A bounded excerpt of one file of samples."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from lockstep.rl.run.report.samples import Group, StoredGroup, read_groups, readable, size_of

NUM_FAILED_GROUPS = 2  # these are kept before any other


@dataclass(frozen=True)
class Limits:
    search: int  # bytes at the start of the file in which samples are counted and failures looked for
    text: int  # characters of one prompt, response or traceback
    size: int  # bytes of the excerpt in the page
    samples: int


@dataclass(frozen=True)
class Excerpt:
    groups: Sequence[Group]
    num_samples: int | None  # in the file; None if it was not read to its end
    num_read: int  # bytes
    size: int


def read_excerpt(path: Path, limits: Limits) -> Excerpt:
    """Returns the file's first groups with a failure, and its first other groups. There is room for one at least."""
    with path.open("rb") as file:
        head = file.read(limits.search)
        is_whole = not file.read(1)
    num_samples = head.count(b"\n") if is_whole else None
    groups = read_groups(path)
    failed, passed_over = _find_failures(groups, head.rfind(b'"failure"'))

    kept = list[Group]()
    size = 0
    room = limits.samples
    num_seen = 0
    num_read = len(head)
    for stored in chain(failed, passed_over, groups):
        num_seen += len(stored.lines)
        group = readable(stored, limits.text)
        group_size = size_of(group)
        num_read = max(num_read, stored.end)
        if kept and (size + group_size > limits.size or len(group.answers) > room):
            break
        kept.append(replace(group, answers=group.answers[:room]))
        size += group_size
        room -= len(group.answers)
        if size + group_size // 2 > limits.size:  # another is unlikely to fit, and reading it takes time
            break
    else:
        num_samples = num_seen
    return Excerpt(sorted(kept, key=lambda group: group.index), num_samples, num_read, size)


def _find_failures(groups: Iterator[StoredGroup], last_failure: int) -> tuple[list[StoredGroup], list[StoredGroup]]:
    """Reads up to the byte `last_failure` at most. Returns the groups with a failure, and the others on the way."""
    failed = list[StoredGroup]()
    passed_over = list[StoredGroup]()
    for group in groups:
        if group.has_failure:
            failed.append(group)
        else:
            passed_over.append(group)
        if group.end > last_failure or len(failed) == NUM_FAILED_GROUPS:
            break
    return failed, passed_over
