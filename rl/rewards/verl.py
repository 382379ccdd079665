"""Lets a reward written for verl, `def compute_score(data_source, solution_str, ...)`, run unchanged."""

import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from lockstep.rl.images.parts import text_of
from lockstep.rl.rewards.keywords import Keywords, Needs, keys_looked_up, reads
from lockstep.rl.rewards.results import Result, as_json, one_for_each, read_each, read_result, then
from lockstep.rl.samples import Row, Sample

KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_KEYWORDS = tuple(f"{name}s" for name in KEYWORDS)  # of verl's batch reward manager


def call(function: Callable[..., Any], keywords: Keywords, sample: Sample) -> Result | Awaitable[Result]:
    """Call the reward on a sample, in a worker."""
    offered = _arguments(sample)
    if "data_source" not in sample.columns and _has_default(keywords, "data_source"):
        del offered["data_source"]
    return then(function(**keywords.select(offered)), _read)


def call_batch(
    function: Callable[..., Any], keywords: Keywords, samples: Sequence[Sample], _: object
) -> list[Result] | Awaitable[list[Result]]:
    """Call a reward for verl's batch manager on a group, in a worker."""
    arguments = [_arguments(sample) for sample in samples]
    offered = {f"{name}s": [one[name] for one in arguments] for name in KEYWORDS}
    returned = function(**keywords.select(offered))
    return then(returned, lambda items: read_each(one_for_each(items, len(samples)), _read))


def needs(function: Callable[..., Any], keywords: Keywords, rows: Sequence[Row]) -> Needs:
    """Nearly every such function has all four parameters, so one is needed only if the code uses it."""
    used = {name.removesuffix("s") for name in keywords.required if reads(function, name)}
    columns = rows[0].columns
    missing = []
    if "data_source" in used and "data_source" not in columns:
        missing.append("data_source")
    if "ground_truth" in used and "reward_model" not in columns and all(row.label is None for row in rows):
        missing.append("ground_truth")
    given = _extra_info(columns, num_turns=0)
    known = given if isinstance(given, Mapping) else ()
    return Needs(tuple(missing), tuple(key for key in keys_looked_up(function, "extra_info") if key not in known))


def _has_default(keywords: Keywords, name: str) -> bool:
    return name in keywords.named and name not in keywords.required


def _arguments(sample: Sample) -> dict[str, Any]:
    turns = [text_of(turn["content"]) for turn in sample.turns] or [sample.response]
    return {
        "data_source": sample.columns.get("data_source"),
        "solution_str": "\n".join(turns),
        "ground_truth": sample.label,
        "extra_info": _extra_info(sample.columns, num_turns=1 + len(turns)),
    }


def _extra_info(columns: Mapping[str, Any], num_turns: int) -> Any:
    """Return the row's column, which a CSV holds as JSON, with the entries that verl adds."""
    given = columns.get("extra_info") or {}
    if isinstance(given, str):
        with suppress(ValueError):
            given = json.loads(given)
    return {"num_turns": num_turns, "rollout_reward_scores": {}, **given} if isinstance(given, Mapping) else given


def _read(returned: Any) -> Result:
    """Read a number, or a dict whose `score` is the reward. Its entries that are no numbers go with the sample."""
    result = read_result(returned, totals=("score", "reward"))
    if not isinstance(returned, Mapping):
        return result
    numbers = {"score", "reward", *result.parts}
    return replace(result, extras={str(key): as_json(value) for key, value in returned.items() if key not in numbers})
