"""What the text after `--data` stands for: a file, a folder, or a data set on the hub."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

DATA_SUFFIX = re.compile(r"\.(jsonl|ndjson|json|parquet|csv|tsv)(\.gz)?$", re.IGNORECASE)
_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|parquet|[ct]sv|txt|xlsx?|arrow|gz|zst|zip)$", re.IGNORECASE)
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[\w.%-]+))?"
_HUB_ID = re.compile(rf"{_REPO}(?::(?P<choice>.+))?")
_HUB_URL = re.compile(rf"(?:hf://|https://huggingface\.co/)datasets/{_REPO}(?:[:/](?P<choice>.*))?")
_WEB_FILE = re.compile(r"^(https://huggingface\.co/datasets/[^/]+/[^/]+)/(?:blob|resolve|tree)/")


@dataclass(frozen=True)
class Local:
    path: Path
    choice: str = ""  # within a folder: a config, a split, both, or a pattern of files


@dataclass(frozen=True)
class OnHub:
    repo: str
    revision: str | None
    choice: str


def parse_spec(spec: str, base: Path = Path()) -> Local | OnHub:
    """Return where a spec points. What exists here comes first, and a missing `data/train.jsonl` is no hub id."""
    if match := _HUB_URL.fullmatch(_WEB_FILE.sub(r"\1@", spec)):
        return OnHub(match["repo"], match["revision"], match["choice"] or "")
    whole = _absolute(spec, base)
    if os.path.lexists(whole):
        return Local(whole)
    folder, _, choice = spec.partition(":")
    if choice and os.path.lexists(f"{_absolute(folder, base)}/."):
        return Local(_absolute(folder, base), choice)
    match = _HUB_ID.fullmatch(spec)
    if match and not _FILE_NAME.search(match["repo"]):
        return OnHub(match["repo"], match["revision"], match["choice"] or "")
    return Local(whole)


def resolve_data(spec: str, base: Path = Path()) -> str:
    """Return a local path made absolute from `base`, or a hub spec unchanged."""
    location = parse_spec(spec, base)
    if isinstance(location, OnHub) or "://" in spec:
        return spec
    return f"{location.path}:{location.choice}" if location.choice else str(location.path)


def data_name(spec: str) -> str:
    """Return the name in metrics: `aime` for `data/aime.jsonl.gz`, `gsm8k-main-test` for `openai/gsm8k:main:test`."""
    location = parse_spec(spec)
    name = location.repo.partition("/")[2] if isinstance(location, OnHub) else DATA_SUFFIX.sub("", location.path.name)
    choice = re.sub(r"-\d+-of-\d+.*", "", DATA_SUFFIX.sub("", location.choice))
    return "-".join([name, *re.findall(r"\w[\w.]*", choice)])


def _absolute(text: str, base: Path) -> Path:
    """Resolve all but the last part of a path, since a link's own name tells the format and names the metric."""
    path = base / os.path.expanduser(text)  # noqa: PTH111 (Path's own raises on an unknown user)
    return path.resolve() if path.name in ("", "..") else path.parent.resolve() / path.name
