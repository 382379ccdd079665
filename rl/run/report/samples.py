"""Reads a file of samples group by group, and turns a group into what people read, with long texts cut."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Literal

import xxhash

from lockstep.rl.run.report.lines import as_text, finite, parse_line, to_json
from lockstep.rl.run.report.secrets import without_secrets
from lockstep.rl.run.thumbnails import is_thumbnail

MAX_MESSAGES = 40
MAX_BRANCHES = 8
MAX_PARTS = 32
MAX_IMAGES = 16  # of a message
MAX_NAME = 200  # characters
MAX_GROUP_SIZE = 500_000  # bytes of JSON
LOGPROBS = b'"logprobs": ['

# A penalty stands in for a reward that failed, and counts like any other. A sample that is left out counts nowhere.
type Outcome = Literal["scored", "penalized", "left out"]


@dataclass(frozen=True)
class Message:
    role: str  # empty for plain text
    content: str


@dataclass(frozen=True)
class MessageWithImages(Message):
    """Its content has a numbered mark for each image. Other messages lack the field, which takes room in the page."""

    images: tuple[str, ...]  # their thumbnails


@dataclass(frozen=True)
class Answer:
    messages: tuple[Message, ...]
    outcome: Outcome
    reward: float | None
    parts: tuple[tuple[str, float | None], ...]
    advantage: float | None
    failure: str
    num_tokens: int  # those that the model sampled
    truncated: bool
    num_calls: int = 0  # these two are an agent's
    num_branches: int = 0


@dataclass(frozen=True)
class Group:
    key: str
    index: int
    source: str
    prompt: tuple[Message, ...]
    label: str
    mean_reward: float | None  # of all its samples, also if `answers` holds only some
    answers: tuple[Answer, ...]


@dataclass
class StoredGroup:
    """A group's lines as the file has them, with a count in place of the tokens."""

    key: str  # the same for the same row of data, wherever it stands in the file
    index: int
    lines: list[dict[str, Any]]
    end: int = 0  # how many bytes into the file

    @property
    def has_failure(self) -> bool:
        return any(line.get("failure") for line in self.lines)


def read_groups(path: Path) -> Iterator[StoredGroup]:
    """Yields the file's groups in order, and reads no further than it is asked to."""
    repeats = Counter[str]()
    group: StoredGroup | None = None
    position = 0
    with path.open("rb", buffering=1 << 17) as file:
        for text in file:
            position += len(text)
            line = parse_line(_without_logprobs(text))
            if not line:
                continue
            if group is None or _group_of(line) != _group_of(group.lines[0]):
                if group:
                    yield group
                group = StoredGroup(_row_key(line, repeats), group.index + 1 if group else 0, [])
            group.lines.append(_without_tokens(line))
            group.end = position
    if group:
        yield group


def readable(stored: StoredGroup, max_text: int) -> Group:
    """Cuts each text to `max_text` characters. A group that is huge even so loses its last samples."""
    first = stored.lines[0]
    answers = tuple(_answer(line, max_text) for line in stored.lines)
    rewards = [answer.reward for answer in answers if answer.reward is not None]
    group = Group(
        key=stored.key,
        index=stored.index,
        source=clip(first.get("source"), max_text),
        prompt=_messages(first.get("prompt"), max_text),
        label=clip(first.get("label"), max_text),
        mean_reward=sum(rewards) / len(rewards) if rewards else None,
        answers=answers,
    )
    num_fitting = len(answers) * MAX_GROUP_SIZE // size_of(group)
    return group if num_fitting >= len(answers) else replace(group, answers=answers[: max(1, num_fitting)])


def thumbnails_in(messages: Iterable[Message]) -> list[str]:
    return [name for message in messages if isinstance(message, MessageWithImages) for name in message.images]


def size_of(group: Group) -> int:
    """Returns the bytes that the group takes in the page."""
    return len(to_json(group))


def clip(value: object, limit: int) -> str:
    """Returns the value as text, without its middle if it is long. An answer or an error stands at the end."""
    text = as_text(value)
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[len(text) - half :]}"


def _without_logprobs(text: bytes) -> bytes:
    """Empties the logprobs, which would take most of the time to parse. No string can hold the key's bare quotes."""
    start = text.rfind(LOGPROBS)
    if start < 0:
        return text
    return text[: start + len(LOGPROBS)] + text[text.find(b"]", start) :]


def _group_of(line: dict[str, Any]) -> object:
    return line.get("group", line.get("prompt"))


def _row_key(line: dict[str, Any], repeats: Counter[str]) -> str:
    """Names a row of data by its prompt and its label. Rows that agree in both are numbered."""
    content = json.dumps([line.get("prompt"), line.get("label")])
    digest = xxhash.xxh3_64_hexdigest(content.encode())
    repeats[digest] += 1
    return digest if repeats[digest] == 1 else f"{digest}-{repeats[digest]}"


def _without_tokens(line: dict[str, Any]) -> dict[str, Any]:
    line["num_tokens"] = sum(line.get("loss_mask") or ()) or len(line.get("response_tokens") or ())
    branches = line.get("branches") or []
    line["num_tokens"] += sum(sum(branch.get("loss_mask") or ()) for branch in branches)
    for part in (line, *branches):
        for name in ("prompt_tokens", "response_tokens", "logprobs", "loss_mask"):
            part.pop(name, None)
    return line


def _answer(line: dict[str, Any], limit: int) -> Answer:
    reward = finite(line.get("reward"))
    failure = without_secrets(as_text(line["failure"])) if line.get("failure") else ""
    parts = list((line.get("reward_parts") or {}).items())[:MAX_PARTS]
    return Answer(
        messages=_conversation(line, limit),
        outcome=_outcome(reward, failure),
        reward=reward,
        parts=tuple((clip(name, MAX_NAME), finite(value)) for name, value in parts),
        advantage=finite(line.get("advantage")),
        failure=clip(failure, limit),
        num_tokens=line["num_tokens"],
        truncated=bool(line.get("truncated")),
        num_calls=line.get("calls", 0),
        num_branches=1 + len(line.get("branches") or ()) if line.get("calls") else 0,
    )


def _conversation(line: dict[str, Any], limit: int) -> tuple[Message, ...]:
    """Returns what follows the prompt. Of an agent, that is also what it has added to the prompt, and its branches."""
    if not line.get("calls"):
        return _messages(line.get("turns") or line.get("response"), limit)
    prompt = line.get("prompt")
    given = [prompt] if isinstance(prompt, str) else [message.get("content") or "" for message in prompt or ()]
    added = [message for message in line.get("opening") or () if message.get("content") not in given]
    branches = line.get("branches") or []
    shown = branches[:MAX_BRANCHES]
    messages = list(_messages([*added, *line["turns"]], limit // 2 if shown else limit))
    for number, branch in enumerate(shown, 1):
        messages.append(Message(f"branch {number}", _origin(branch)))
        messages += _messages(branch["turns"], limit // (2 * len(shown)))
    if len(branches) > len(shown):
        messages.append(Message("", f"[… {len(branches) - len(shown):,} branches left out …]"))
    return tuple(messages)


def _origin(branch: dict[str, Any]) -> str:
    if branch["parent"] is None:
        return "starts afresh"
    parent = f"branch {branch['parent']}" if branch["parent"] else "the main branch"
    return f"forks from {parent} after reply {branch['num_shared_turns']}"


def _outcome(reward: float | None, failure: str) -> Outcome:
    if reward is None:
        return "left out"
    return "penalized" if failure else "scored"


def _messages(value: object, limit: int) -> tuple[Message, ...]:
    """Returns a conversation's messages, or a text as one. Together they have about `limit` characters at most."""
    if not (isinstance(value, list) and all(isinstance(message, dict) for message in value)):
        return (Message("", clip(value, limit)),)
    excess = len(value) - MAX_MESSAGES
    if excess > 0:
        half = MAX_MESSAGES // 2
        value = [*value[:half], {"content": f"[… {excess:,} messages left out …]"}, *value[-half:]]
    roles = [clip(message.get("role"), MAX_NAME) for message in value]
    texts = [_content(message) for message in value]
    share = _length_limit([len(text) for text in texts], limit)
    clipped = [clip(text, share) for text in texts]
    return tuple(map(_message, roles, clipped, map(_images, value)))


def _message(role: str, content: str, images: list[str]) -> Message:
    return MessageWithImages(role, content, tuple(images[:MAX_IMAGES])) if images else Message(role, content)


def _images(message: dict[str, Any]) -> list[str]:
    content = message.get("content")
    names = [part.get("image") for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return [str(name) for name in names if is_thumbnail(name)]


def _with_marks(message: dict[str, Any]) -> Any:
    """Returns a message's content, as one text if it has images."""
    if not _images(message):
        return message.get("content")
    numbers = count(1)
    parts = [part if isinstance(part, dict) else {"text": part} for part in message["content"]]
    return "".join(f"[image {next(numbers)}]" if part.get("image") else as_text(part.get("text")) for part in parts)


def _content(message: dict[str, Any]) -> str:
    reasoning = message.get("reasoning_content")
    calls = message.get("tool_calls")
    texts = [reasoning and f"<think>\n{as_text(reasoning).strip()}\n</think>", _with_marks(message)]
    texts += map(_call, calls) if isinstance(calls, list) else [calls]
    return "\n".join(as_text(text) for text in texts if text)


def _call(call: object) -> str:
    """Returns a tool call as `name(arguments)`."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or "arguments" not in function:
        return as_text(call)
    return f"{as_text(function.get('name'))}({as_text(function['arguments'])})"


def _length_limit(lengths: Sequence[int], total: int) -> int:
    """Returns the length to cut the longest to, so that all fit into `total`."""
    for done, length in enumerate(sorted(lengths)):
        share = total // (len(lengths) - done)
        if length > share:
            return share
        total -= length
    return max(lengths, default=0)
