"""The groups that partial rollouts leave for later steps, as a checkpoint holds them.

They are one safetensors file: the tokens and logprobs as tensors, and the rest as JSON in its header. It has no labels
and no rewards. A resume reads the rows again and scores the finished responses again.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from lockstep.rl.protocols import SamplingParams
from lockstep.rl.samples import Span, Tokens

BACKLOG = "backlog.safetensors"
HEADER_KEY = "backlog"


@dataclass(frozen=True)
class WaitingSample:
    seed: int
    spans: tuple[Span, ...]
    tokens: Tokens  # of the response so far
    logprobs: tuple[float, ...]


@dataclass(frozen=True)
class WaitingGroup:
    data_position: int  # from which the stream of prompts gave its prompt
    prompt_tokens: Tokens
    samples: tuple[WaitingSample, ...]


@dataclass(frozen=True)
class Backlog:
    """All that one step of partial rollouts hands to the next."""

    params: SamplingParams  # that the groups were drawn with
    mean_length: float  # of the responses in the step's batch
    groups: tuple[WaitingGroup, ...]  # the oldest first


class _GroupHeader(BaseModel):
    data_position: int
    seeds: list[int]
    spans: list[tuple[Span, ...]]


class _Header(BaseModel):
    params: SamplingParams
    mean_length: float
    groups: list[_GroupHeader]


def write_backlog(path: Path, backlog: Backlog) -> None:
    arrays: dict[str, np.ndarray] = {}
    groups = []
    for number, group in enumerate(backlog.groups):
        arrays[f"{number}.prompt_tokens"] = np.array(group.prompt_tokens, np.int64)  # an image's ids are that wide
        for index, sample in enumerate(group.samples):
            arrays[f"{number}.{index}.tokens"] = np.array(sample.tokens, np.int32)
            arrays[f"{number}.{index}.logprobs"] = np.array(sample.logprobs, np.float32)
        seeds = [sample.seed for sample in group.samples]
        spans = [sample.spans for sample in group.samples]
        groups.append(_GroupHeader(data_position=group.data_position, seeds=seeds, spans=spans))
    header = _Header(params=backlog.params, mean_length=backlog.mean_length, groups=groups)
    save_file(arrays, path, metadata={HEADER_KEY: header.model_dump_json()})


def read_backlog(path: Path) -> Backlog:
    with safe_open(path, "numpy") as file:
        header = _Header.model_validate_json(file.metadata()[HEADER_KEY])
    values = {name: tuple(array.tolist()) for name, array in load_file(path).items()}
    groups = []
    for number, group in enumerate(header.groups):
        samples = [
            WaitingSample(seed, spans, values[f"{number}.{index}.tokens"], values[f"{number}.{index}.logprobs"])
            for index, (seed, spans) in enumerate(zip(group.seeds, group.spans, strict=True))
        ]
        groups.append(WaitingGroup(group.data_position, values[f"{number}.prompt_tokens"], tuple(samples)))
    return Backlog(header.params, header.mean_length, tuple(groups))
