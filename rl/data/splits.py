"""Which files of a folder or of a hub data set hold the rows that were asked for."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from huggingface_hub import DatasetCardData, metadata_load
from yaml import YAMLError

from lockstep.rl.data.hub import Repository
from lockstep.rl.data.spec import DATA_SUFFIX, OnHub, parse_spec
from lockstep.rl.errors import UserError

log = logging.getLogger(__name__)

SPLIT_WORD = re.compile(r"(?<![a-z])(train|test|validation|valid|val|dev|eval)(?![a-z])")
SHARD_NUMBER = re.compile(r"\d+-of-(\d+)(-[0-9a-f]+)?|(?<!\d)0\d*(?=\.)")
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True)
class DataFile:
    path: Path
    name: str  # for messages
    locate: Callable[[str], Path]  # finds a file that a row names
    is_stand_in: bool = False  # its split is the only one, and not the one that was looked for


@dataclass(frozen=True)
class Split:
    config: str
    name: str
    files: Sequence[str]
    is_default: bool  # its config is the default one
    is_stand_in: bool = False


def find_files(spec: str, split: str) -> list[DataFile]:
    """Return a spec's files, downloaded if need be. `split` applies to a folder or a hub id that names none."""
    location = parse_spec(spec)
    if isinstance(location, OnHub):
        hub = Repository.open(location)
        chosen = _choose_files(hub.repo, hub.names, hub.fetch, location.choice, split)
        return [
            DataFile(hub.fetch(name), f"{hub.repo}:{name}", partial(hub.fetch_beside, name), chosen.is_stand_in)
            for name in chosen.files
        ]
    if "://" in spec:
        raise UserError(f"{spec} is neither a path nor a data set on the hub. Download it and give its path.")
    path = location.path
    if not os.path.isdir(path):  # noqa: PTH112 (Path's own raises where it may not look)
        return [DataFile(path, str(path), path.parent.joinpath)]
    names = [str(file.relative_to(path)) for file in path.rglob("*") if not file.is_dir()]
    chosen = _choose_files(str(path), names, path.joinpath, location.choice, split)
    files = [path / name for name in chosen.files]
    return [DataFile(file, str(file), file.parent.joinpath, chosen.is_stand_in) for file in files]


def _choose_files(home: str, names: Sequence[str], fetch: Callable[[str], Path], choice: str, split: str) -> Split:
    """Choose among the files `names` of the folder or hub data set `home`."""
    visible = [name for name in sorted(names) if "/." not in f"/{name}"]
    files = [name for name in visible if DATA_SUFFIX.search(name) and not name.endswith(NOT_DATA)]
    if not files:
        raise UserError(f"{home} has no JSONL, JSON, Parquet or CSV file. Save the rows in one of these formats.")
    if DATA_SUFFIX.search(choice) or "*" in choice:
        if matches := _matching(files, choice):
            return Split("", choice, matches, is_default=False)
        raise _choose_among(f"{home} has no file {choice}", home, files)
    declared = _splits_in_card(fetch("README.md"), files) if "README.md" in names else []
    chosen = _choose_split(home, declared or _splits_by_name(files), choice, split)
    if not declared and len({SHARD_NUMBER.sub("", name) for name in chosen.files}) > 1:
        raise _choose_among(f"{home} has several files that are not shards of one", home, chosen.files)
    shard = SHARD_NUMBER.search(chosen.files[0])
    if shard and len(chosen.files) < int(shard[1] or 0):
        raise UserError(f"{home} has only {len(chosen.files)} of the shards of {chosen.files[0]}. Fetch the rest.")
    return chosen


def _choose_split(home: str, splits: Sequence[Split], choice: str, default: str) -> Split:
    """Return the split that `choice` names. One word is a config if there is one of that name, and else a split."""
    config, _, name = choice.strip("/").replace("/", ":").partition(":")
    if any(split.config == config for split in splits) or (config and name):
        within = [split for split in splits if split.config == config]
    else:
        name = name or config
        within = [split for split in splits if split.is_default] or list(splits)
    found = [split for split in within if split.name == (name or default)]
    if not found and not name and len(within) == 1:
        log.warning("%s has no %s split, so its only one, %s, is read.", home, default, within[0].name)
        found = [replace(within[0], is_stand_in=True)]
    if len(found) == 1 and len({split.config for split in within}) == 1:
        return found[0]
    problem = "has several configs" if found else f"has nothing named {choice if name else default!r}"
    raise _choose_among(f"{home} {problem}", home, [f"{split.config}:{split.name}" for split in splits])


def _splits_in_card(card: Path, files: Sequence[str]) -> list[Split]:
    """Return the splits that a data set's card declares, or none if it cannot be understood.

    `datasets` reads the card alone. Its readers of rows would turn the label `025` into 25.0.
    """
    from datasets.data_files import sanitize_patterns  # slow to import, and most runs have no card
    from datasets.utils.metadata import MetadataConfigs

    splits = []
    try:
        metadata = metadata_load(card) or {}
        configs = MetadataConfigs.from_dataset_card_data(DatasetCardData(configs=metadata.get("configs")))
        default = configs.get_default_config_name()
        for config, settings in configs.items():
            folder = PurePosixPath(settings.get("data_dir", ""))
            for name, patterns in sanitize_patterns(settings["data_files"]).items():
                matches = [file for pattern in patterns for file in _matching(files, str(folder / pattern))]
                if matches:
                    splits.append(Split(str(config), name, list(dict.fromkeys(matches)), config == default))
    except (YAMLError, ValueError, LookupError, TypeError):
        log.warning("The configs in %s cannot be read, so the files' names decide the splits.", card)
        return []
    return splits


def _splits_by_name(files: Sequence[str]) -> list[Split]:
    """Group files by the split's word in their path. Their folder is the config, which `datasets` would ignore."""
    groups = defaultdict(list)
    for file in files:
        folders = [part for part in file.split("/")[:-1] if part != "data" and not SPLIT_WORD.fullmatch(part)]
        words = SPLIT_WORD.findall(file.lower())
        groups["-".join(folders) or "default", words[-1] if words else "train"].append(file)
    return [Split(config, name, group, config == "default") for (config, name), group in groups.items()]


def _matching(files: Sequence[str], pattern: str) -> list[str]:
    """Return the files that match a pattern. `*` stays within a folder unless the pattern has `**`."""
    candidates = [file for file in files if "**" in pattern or file.count("/") == pattern.count("/")]
    return [file for file in candidates if file == pattern or fnmatchcase(file, pattern.replace("**/", "*"))]


def _choose_among(problem: str, home: str, choices: Sequence[str]) -> UserError:
    listed = [f"  {home}:{choice}" for choice in choices[:30]]
    more = [f"  and {len(choices) - len(listed)} more"] if len(choices) > len(listed) else []
    return UserError("\n".join([f"{problem}. Name one of:", *listed, *more]))
