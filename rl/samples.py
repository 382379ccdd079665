"""The records that pass between the loop, the sampler, the rewards and the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

type Messages = Sequence[Mapping[str, Any]]
type Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    label: Any
    metadata: Mapping[str, Any]
    source: str  # the file and the line, for messages

    @property
    def tools(self) -> Any:
        """The JSON schemas in its `tools` column, if it has one."""
        return self.metadata.get("tools")


@dataclass(frozen=True)
class Prompt:
    row: Row
    rendered: str
    tokens: Tokens


@dataclass(frozen=True)
class Request:
    prompt_tokens: Tokens
    seed: int
    max_new_tokens: int | None = None  # if fewer than its `Sampling` allows
    group: int = 0  # the requests of one go to one replica, which has their prefix


@dataclass(frozen=True)
class Sampling:
    """`top_p` and `top_k` narrow the draw alone: a logprob is always over the whole vocabulary."""

    max_new_tokens: int
    temperature: float  # 0 is greedy, with logprobs at temperature 1
    stop_tokens: Tokens
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all


@dataclass(frozen=True)
class Completion:
    tokens: Tokens  # with the stop token, if one was drawn
    logprobs: tuple[float, ...]  # the fp32 values recorded as each token was drawn
    weight_version: int
    num_cached_tokens: int
    num_retractions: int
    num_verifications: int = 0  # the passes that checked drafts. A prefill, also after a retraction, draws one token.


@dataclass
class DraftCount:
    """The passes that checked drafts, and the tokens that they gave."""

    passes: int = 0
    tokens: int = 0

    def add(self, completion: Completion) -> None:
        if completion.num_verifications:
            self.passes += completion.num_verifications
            self.tokens += len(completion.tokens) - 1 - completion.num_retractions


@dataclass(frozen=True)
class Sample:
    """What a reward function receives."""

    prompt: str | Messages  # as in the data file
    rendered_prompt: str  # after the chat template
    response: str  # without the stop token; of several turns, the last
    label: Any
    metadata: Mapping[str, Any]  # the row's other columns
    truncated: bool  # it reached the length limit without a stop token, or its episode ran out of turns
    prompt_tokens: Tokens
    response_tokens: Tokens
    logprobs: tuple[float, ...]
    weight_version: int
    seed: int
    source: str
    # With an environment, `response_tokens` holds every turn and the observations between them, whose logprobs are 0.
    turns: Messages = ()  # the messages after the prompt
    loss_mask: tuple[int, ...] = ()  # 1 for each response token that was sampled; empty if all were


@dataclass(frozen=True)
class Scored:
    """A sample and its reward. One that failed has no reward until `penalize_failures` has seen its group."""

    sample: Sample
    reward: float | None  # None leaves the sample out of the loss and of every score
    parts: Mapping[str, float]  # empty if the reward function returned a number
    failure: str | None = None  # why the reward or the environment failed, with the traceback
    unreachable: bool = False  # the failure is that the service never got the sample, which so is not to blame


type Group = Sequence[Scored]  # the samples of one prompt


@dataclass(frozen=True)
class Example:
    """What the trainer needs of a sample."""

    prompt_tokens: Tokens
    response_tokens: Tokens
    logprobs: tuple[float, ...]
    advantage: float
    loss_mask: tuple[int, ...] = ()
    weight: float = 1.0  # of each of its sampled tokens in the loss
    update: int = 0  # which of the rollout's optimizer steps it is trained in
    is_checked: bool = True  # samples from the present adapter all are

    @property
    def sampled(self) -> Sequence[int]:
        """The places in the response of the tokens that the policy drew."""
        return [place for place, is_on in enumerate(self.loss_mask) if is_on] or range(len(self.response_tokens))

    @property
    def inputs(self) -> Tokens:
        """The last token is predicted, never read."""
        return self.prompt_tokens + self.response_tokens[:-1]
