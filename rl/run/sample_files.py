"""The samples of a step or an evaluation, as JSONL."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lockstep.rl.files import write_file
from lockstep.rl.samples import Example, Group

SAMPLES = "samples"
EVALUATIONS = "eval"


def write_samples(run: Path, step: int, groups: Sequence[Group], examples: Sequence[Example]) -> None:
    advantages = ({"advantage": example.advantage if example.weight else None} for example in examples)
    _write(run / SAMPLES / f"step-{step:06}.jsonl", map(dict.__or__, _lines(groups), advantages))


def write_evaluation(run: Path, step: int, name: str, groups: Sequence[Group]) -> None:
    _write(run / EVALUATIONS / f"step-{step:06}-{name}.jsonl", _lines(groups))


def _lines(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for place, group in enumerate(groups):
        for one in group:
            s = one.sample
            rare = {"reward_parts": one.parts, "failure": one.failure, "turns": s.turns, "loss_mask": s.loss_mask}
            yield {
                **{"prompt": s.prompt, "response": s.response, "label": s.label, "reward": one.reward},
                **{name: value for name, value in rare.items() if value},
                **{"truncated": s.truncated, "group": place, "source": Path(s.source).name},
                **{"weight_version": s.weight_version, "seed": s.seed, "prompt_tokens": s.prompt_tokens},
                **{"response_tokens": s.response_tokens, "logprobs": s.logprobs},
            }


def _write(path: Path, lines: Iterator[dict[str, Any]]) -> None:
    """A float is written with the digits that give it back exactly."""
    path.parent.mkdir(exist_ok=True)
    write_file(path, "".join(json.dumps(line) + "\n" for line in lines))
