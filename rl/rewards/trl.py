"""Lets a reward written for TRL, `def reward(prompts, completions, **columns)`, run unchanged on one group."""

import inspect
import math
import warnings
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean
from typing import Any

from lockstep.rl.images.image import Image
from lockstep.rl.images.parts import images_in, map_images
from lockstep.rl.rewards.keywords import Keywords, Needs, keys_looked_up
from lockstep.rl.rewards.results import Result, as_json, one_for_each, read_each, then
from lockstep.rl.samples import Messages, Row, Sample

KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
WITHHELD = ("prompt", "completion")  # TRL does not pass these columns, so only a parameter of that name gets one
EXPECTS_MESSAGES = "Prompts and completions are text, since the data's prompts are. For messages, give it messages."


@dataclass(frozen=True)
class RunLength:
    num_steps: int = 1
    steps_per_epoch: float = 1.0


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class of this name that say how far the run is."""

    global_step: int
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True


def call(
    function: Callable[..., Any], keywords: Keywords, samples: Sequence[Sample], length: RunLength
) -> list[Result] | Awaitable[list[Result]]:
    """Call the reward on a group, in a worker."""
    logged = _Logged()
    names = [name for name in samples[0].columns if name not in WITHHELD or name in keywords.named]
    offered: dict[str, Any] = {name: [sample.columns[name] for sample in samples] for name in names}
    offered |= {
        "prompts": [sample.prompt for sample in samples],
        "completions": [_completion(sample) for sample in samples],
        "completion_ids": [list(sample.response_tokens) for sample in samples],
        "trainer_state": _trainer_state(samples, length),
        "log_extra": logged.log_extra,
        "log_metric": logged.log_metric,
    }

    arguments = keywords.select(offered)
    if any(images_in(sample.prompt) or sample.images for sample in samples):
        arguments = map_images(arguments, cache(Image.to_pil))  # a group's samples share each one, as in TRL

    def read(returned: Any) -> list[Result]:
        items = [None if _is_nan(item) else item for item in one_for_each(returned, len(samples))]
        return logged.added_to(read_each(items))

    async def awaited(pending: Awaitable[Any]) -> Any:
        with _explaining_text(samples[0]):
            return await pending

    with _explaining_text(samples[0]):
        returned = function(**arguments)
    return then(awaited(returned) if inspect.isawaitable(returned) else returned, read)


def needs(function: Callable[..., Any], keywords: Keywords, rows: Sequence[Row]) -> Needs:
    offered = {*KEYWORDS, *rows[0].columns}
    return Needs(
        columns=tuple(name for name in keywords.required if name not in offered),
        keys=tuple(key for key in keys_looked_up(function, keywords.rest) if key not in offered),
    )


class _Logged:
    """Collects what one call logs."""

    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extras[str(column)].extend(map(as_json, values))

    def added_to(self, results: list[Result]) -> list[Result]:
        """Give each result the group's metrics and its own extras."""
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        extras = {name: values for name, values in self._extras.items() if len(values) == len(results)}
        for name in self._extras.keys() - extras.keys():
            warnings.warn(f"log_extra did not get one {name!r} for each completion, so none is kept.", stacklevel=1)
        return [
            replace(result, metrics=metrics, extras={name: values[index] for name, values in extras.items()})
            for index, result in enumerate(results)
        ]


@contextmanager
def _explaining_text(sample: Sample) -> Iterator[None]:
    """Add the likely cause to the error that `completion[0]["content"]` raises for text."""
    try:
        yield
    except TypeError as error:
        if isinstance(sample.prompt, str) and "string indices" in str(error):
            error.add_note(EXPECTS_MESSAGES)
        raise


def _completion(sample: Sample) -> str | Messages:
    if isinstance(sample.prompt, str):
        return sample.response
    return list(sample.turns) or [{"role": "assistant", "content": sample.response}]


def _trainer_state(samples: Sequence[Sample], length: RunLength) -> TrainerState:
    """The step is the newest adapter that drew the group, and so the same if a resume scores the group again."""
    step = max(sample.weight_versions[-1] for sample in samples)
    return TrainerState(
        global_step=step,
        max_steps=length.num_steps,
        epoch=step / length.steps_per_epoch,
        num_train_epochs=math.ceil(length.num_steps / length.steps_per_epoch),
    )


def _is_nan(value: Any) -> bool:
    """TRL stores None as NaN, so some rewards return that."""
    return hasattr(value, "__float__") and math.isnan(value)
