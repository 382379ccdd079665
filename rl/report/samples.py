"""A bounded excerpt of a file of samples, for people to read: whole groups, with long texts cut in the middle."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from rl.report.lines import finite, parse_line

MAX_MESSAGES, MAX_PARTS, MAX_NAME = 40, 32, 200
NUM_FAILED_GROUPS = 2  # these are kept before any other
SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Message:
    role: str  # empty for plain text
    content: str


@dataclass(frozen=True)
class Answer:
    messages: tuple[Message, ...]
    reward: float | None
    parts: tuple[tuple[str, float | None], ...]
    advantage: float | None
    failure: str
    num_tokens: int  # those that the model sampled
    truncated: bool


@dataclass(frozen=True)
class Group:
    index: int
    source: str
    prompt: tuple[Message, ...]
    label: str
    answers: tuple[Answer, ...]


@dataclass(frozen=True)
class Limits:
    read: int  # bytes of the file
    text: int  # characters of one prompt, response or traceback
    size: int  # bytes of the excerpt, as JSON
    samples: int


@dataclass(frozen=True)
class Excerpt:
    groups: tuple[Group, ...]
    num_samples: int | None  # in the file; None if it was not read to its end
    num_read: int  # bytes
    size: int


def read_excerpt(path: Path, limits: Limits) -> Excerpt:
    """Groups stay whole, unless a single one is beyond the limits."""
    lines, num_read, is_whole = list[tuple[object, Group]](), 0, True
    with path.open("rb") as file:
        for line in file:
            if num_read >= limits.read:
                is_whole = False
                break
            num_read += len(line)
            if row := parse_line(line):
                group = _group_of_one(row, limits.text)
                lines.append((row.get("group", group.prompt), group))
    runs = [[group for _, group in run] for _, run in groupby(lines, key=lambda line: line[0])]
    if not is_whole and len(runs) > 1:
        runs.pop()  # it may go on in the part that was not read
    groups = [_merge(run, index) for index, run in enumerate(runs)]
    kept = _thin(groups, limits)
    return Excerpt(kept, len(lines) if is_whole else None, num_read, sum(map(_size, kept)))


def clip(value: object, limit: int) -> str:
    """As valid Unicode. The end of a text is kept, since that is where an answer or an error stands."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
    return SURROGATE.sub("\ufffd", text)


def _group_of_one(row: dict[str, Any], limit: int) -> Group:
    parts = list((row.get("reward_parts") or {}).items())[:MAX_PARTS]
    answer = Answer(
        messages=_messages(row.get("turns") or row.get("response"), limit),
        reward=finite(row.get("reward")),
        parts=tuple((clip(name, MAX_NAME), finite(value)) for name, value in parts),
        advantage=finite(row.get("advantage")),
        failure=clip(row.get("failure"), limit),
        num_tokens=sum(row.get("loss_mask") or ()) or len(row.get("response_tokens") or ()),
        truncated=bool(row.get("truncated")),
    )
    source, label = clip(row.get("source"), limit), clip(row.get("label"), limit)
    return Group(0, source, _messages(row.get("prompt"), limit), label, (answer,))


def _messages(value: object, limit: int) -> tuple[Message, ...]:
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        return (Message("", clip(value, limit)),)
    if (excess := len(value) - MAX_MESSAGES) > 0:
        half = MAX_MESSAGES // 2
        value = [*value[:half], {"content": f"[… {excess:,} messages left out …]"}, *value[-half:]]
    texts = ["\n".join(clip(m[key], limit**2) for key in ("content", "tool_calls") if m.get(key)) for m in value]
    share = _fair_share([len(text) for text in texts], limit)
    return tuple(Message(clip(m.get("role"), MAX_NAME), clip(t, share)) for m, t in zip(value, texts, strict=True))


def _fair_share(lengths: Sequence[int], total: int) -> int:
    """The length to cut the longest to, so that all fit into `total`."""
    for done, length in enumerate(sorted(lengths)):
        if length > (share := total // (len(lengths) - done)):
            return share
        total -= length
    return max(lengths, default=0)


def _merge(run: Sequence[Group], index: int) -> Group:
    return replace(run[0], index=index, answers=tuple(group.answers[0] for group in run))


def _thin(groups: Sequence[Group], limits: Limits) -> tuple[Group, ...]:
    failed = [group for group in groups if any(answer.failure for answer in group.answers)][:NUM_FAILED_GROUPS]
    kept, size, num_samples = list[Group](), 0, 0
    for group in [*failed, *(group for group in groups if group not in failed)]:
        size, num_samples = size + _size(group), num_samples + len(group.answers)
        if size > limits.size or num_samples > limits.samples:
            if not kept:
                num_fitting = max(1, min(limits.samples, num_samples * limits.size // size))
                kept.append(replace(group, answers=group.answers[:num_fitting]))
            break
        kept.append(group)
    return tuple(sorted(kept, key=lambda group: group.index))


def _size(group: Group) -> int:
    return len(json.dumps(group, default=vars))
