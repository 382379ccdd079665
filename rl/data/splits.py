"""Which files of a folder or of a hub data set hold the rows that were asked for."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from lockstep.rl.data.spec import DATA_SUFFIX, Local, OnHub
from lockstep.rl.errors import UserError

log = logging.getLogger(__name__)

SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
SHARD_NUMBER = re.compile(r"\d+-of-(\d+)(-[0-9a-f]+)?|(?<!\d)0\d*(?=\.)")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # for messages
    is_stand_in: bool = False  # its split is the only one, and not the one that was looked for


@dataclass(frozen=True)
class Split:
    config: str
    name: str
    files: Sequence[str]
    is_default: bool  # its config is
    is_stand_in: bool = False


def find_files(place: Local | OnHub, split: str) -> list[DataFile]:
    if isinstance(place, OnHub):
        from lockstep.rl.data.hub import Repository

        repository = Repository.open(place)
        chosen = _choose(place.repo, repository.names, repository.fetch, place.choice, split)
        return [DataFile(repository.fetch(name), f"{place.repo}:{name}", chosen.is_stand_in) for name in chosen.files]
    if not os.path.isdir(place.path):  # noqa: PTH112 (Path's own raises where it may not look)
        return [DataFile(place.path, str(place.path))]
    names = [str(path.relative_to(place.path)) for path in place.path.rglob("*") if not path.is_dir()]
    chosen = _choose(str(place.path), names, place.path.joinpath, place.choice, split)
    return [DataFile(place.path / name, str(place.path / name), chosen.is_stand_in) for name in chosen.files]


def _choose(home: str, names: Sequence[str], fetch: Callable[[str], Path], choice: str, split: str) -> Split:
    files = sorted(n for n in names if DATA_SUFFIX.search(n) and "/." not in f"/{n}" and not n.endswith(NOT_DATA))
    if not files:
        raise UserError(f"{home} has no JSONL, JSON, Parquet or CSV file. Save the rows in one of these formats.")
    if DATA_SUFFIX.search(choice) or "*" in choice:
        if not (matches := _matching(files, [choice])):
            raise _choose_among(f"{home} has no file {choice}", home, files)
        return Split("", choice, matches, is_default=False)
    declared = _declared(fetch("README.md"), files) if "README.md" in names else []
    chosen = _pick(home, declared or _inferred(files), choice, split)
    if not declared and len({SHARD_NUMBER.sub("", name) for name in chosen.files}) > 1:
        raise _choose_among(f"{home} has several files that are not shards of one", home, chosen.files)
    if (shard := SHARD_NUMBER.search(chosen.files[0])) and len(chosen.files) < int(shard[1] or 0):
        raise UserError(f"{home} has only {len(chosen.files)} of the shards of {chosen.files[0]}. Fetch the rest.")
    return chosen


def _pick(home: str, splits: Sequence[Split], choice: str, default: str) -> Split:
    """One word is a config if there is one of that name, and otherwise a split."""
    config, _, name = choice.strip("/").replace("/", ":").partition(":")
    if not name and all(split.config != config for split in splits):
        config, name = "", config
    if config:
        within = [split for split in splits if split.config == config]
    else:
        within = [split for split in splits if split.is_default] or list(splits)
    found = [split for split in within if split.name == (name or default)]
    if not found and not name and len(within) == 1:
        log.warning("%s has no %s split, so its only one, %s, is read.", home, default, within[0].name)
        found = [replace(within[0], is_stand_in=True)]
    if len(found) == 1 and len({split.config for split in within}) == 1:
        return found[0]
    problem = "has several configs" if found else f"has nothing named {choice if name else default!r}"
    raise _choose_among(f"{home} {problem}", home, [f"{split.config}:{split.name}" for split in splits])


def _declared(card: Path, files: Sequence[str]) -> list[Split]:
    """By the `configs` of the data set's card. Empty if it has none that can be understood."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    splits = []
    try:
        for config in (metadata_load(card) or {})["configs"]:
            name = str(config.get("config_name", "default"))
            entries = config["data_files"]
            if isinstance(entries, str) or isinstance(entries[0], str):
                entries = [{"split": "train", "path": entries}]
            for entry in entries:
                patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
                if matches := _matching(files, [str(PurePosixPath(config.get("data_dir", ""), p)) for p in patterns]):
                    splits.append(Split(name, str(entry["split"]), matches, config.get("default", name == "default")))
    except (YAMLError, ValueError, LookupError, TypeError, AttributeError):
        return []
    return splits


def _inferred(files: Sequence[str]) -> list[Split]:
    """The split is a word in the path, and the config is the folder."""
    groups = defaultdict(list)
    for file in files:
        folders = [part for part in file.split("/")[:-1] if part != "data" and not SPLIT_WORD.fullmatch(part)]
        words = SPLIT_WORD.findall(file.lower())
        groups["-".join(folders) or "default", words[-1] if words else "train"].append(file)
    return [Split(config, name, group, config == "default") for (config, name), group in groups.items()]


def _matching(files: Sequence[str], patterns: Iterable[str]) -> list[str]:
    """`*` stays within a folder unless the pattern has `**`."""
    found = (
        file
        for pattern in patterns
        for file in files
        if file == pattern
        or (
            fnmatchcase(file, pattern.replace("**/", "*"))
            and ("**" in pattern or file.count("/") == pattern.count("/"))
        )
    )
    return list(dict.fromkeys(found))


def _choose_among(problem: str, home: str, choices: Sequence[str]) -> UserError:
    listed = [f"  {home}:{choice}" for choice in choices[:30]]
    more = [f"  and {len(choices) - len(listed)} more"] if len(choices) > len(listed) else []
    return UserError("\n".join([f"{problem}. Name one of:", *listed, *more]))
