"""The samples of a step or an evaluation, as JSONL."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from lockstep.rl.files import write_file
from lockstep.rl.images.image import Image
from lockstep.rl.run.thumbnails import write_thumbnail
from lockstep.rl.samples import Group, Scored

SAMPLES = "samples"
EVALUATIONS = "eval"

type Line = dict[str, Any]


def write_samples(run: Path, step: int, groups: Sequence[Group], advantages: Sequence[float | None]) -> None:
    lines = [line | {"advantage": advantage} for line, advantage in zip(_lines(groups), advantages, strict=True)]
    _write(run, f"{SAMPLES}/step-{step:06}.jsonl", lines)


def write_evaluation(run: Path, step: int, name: str, groups: Sequence[Group]) -> None:
    _write(run, f"{EVALUATIONS}/step-{step:06}-{name}.jsonl", _lines(groups))


def _lines(groups: Sequence[Group]) -> list[Line]:
    return [_line(scored, index) for index, group in enumerate(groups) for scored in group]


def _line(scored: Scored, group: int) -> Line:
    sample = scored.sample.for_users()
    optional = {
        "reward_parts": {**scored.parts, **scored.metrics},
        "reward_extras": scored.extras,
        "failure": scored.failure,
        "opening": sample.trace and sample.trace.opening,
        "calls": sample.trace and sample.trace.num_calls,
        "turns": sample.turns,
        "branches": [vars(branch) for branch in sample.branches],
        "loss_mask": sample.loss_mask,
        "spans": [asdict(span) for span in sample.spans],
    }
    return {
        "prompt": sample.prompt,
        "response": sample.response,
        "label": sample.label,
        "reward": scored.reward,
        **{name: value for name, value in optional.items() if value},
        "truncated": sample.truncated,
        "group": group,
        "source": Path(sample.source).name,
        "weight_version": sample.weight_version,
        "seed": sample.seed,
        "prompt_tokens": sample.prompt_tokens,
        "response_tokens": sample.response_tokens,
        "logprobs": sample.logprobs,
    }


def _write(run: Path, name: str, lines: Sequence[Line]) -> None:
    """Write the lines. A float gets the digits that give it back exactly, and an image the path of its thumbnail."""
    path = run / name
    thumbnail: Callable[[Image], str] = cache(partial(write_thumbnail, run))
    path.parent.mkdir(exist_ok=True)
    write_file(path, "".join(json.dumps(line, default=thumbnail) + "\n" for line in lines))
