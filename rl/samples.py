"""The records of a task: rows, prompts, and samples with their rewards."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from lockstep.rl.images.image import Image

if TYPE_CHECKING:  # it imports NumPy, which a reward's worker has no other use for
    from lockstep.rl.images.placed import PlacedImage

type Messages = Sequence[Mapping[str, Any]]
type Tokens = tuple[int, ...]


def with_pad_tokens(tokens: Sequence[int], images: Sequence["PlacedImage"]) -> Tokens:
    """Return tokens as users see them. The engines' ids for images are beyond any tokenizer's."""
    pads = {image.token: image.pad_token for image in images}
    return tuple(pads.get(token, token) for token in tokens)


@dataclass(frozen=True)
class Row:
    prompt: str | Messages
    label: Any
    metadata: Mapping[str, Any]
    source: str  # the file and the line, for messages
    columns: Mapping[str, Any] = field(default_factory=dict)  # all of them, named and valued as in the data

    @property
    def tools(self) -> Any:
        """The JSON schemas in its `tools` column, if it has one."""
        return self.metadata.get("tools")


@dataclass(frozen=True)
class Prompt:
    row: Row
    rendered: str
    tokens: Tokens
    images: tuple["PlacedImage", ...] = ()


@dataclass(frozen=True)
class Span:
    """The tokens of a response that one step of partial rollouts drew."""

    step: int
    weight_version: int
    num_tokens: int


@dataclass(frozen=True)
class Branch:
    """A further line of an agent's conversation. Its prompt is all before the first token that no earlier one has."""

    parent: int | None  # the branch that it forks from, where 0 is the sample itself; None if it starts afresh
    num_shared_turns: int  # the replies of the model that it has in common with that
    turns: Messages  # the messages after those
    prompt_tokens: Tokens
    response_tokens: Tokens
    logprobs: tuple[float, ...]
    loss_mask: tuple[int, ...]


@dataclass(frozen=True)
class Trace:
    """What an agent's episode holds beside its main branch, which is the sample itself."""

    opening: Messages = ()  # the messages of the main branch's first call
    branches: tuple[Branch, ...] = ()
    num_calls: int = 0  # the replies that were drawn, in all branches
    num_refused_calls: int = 0
    starts_in_thinking: bool = False  # the response does, since its own call's prompt opened the thinking
    has_overrun: bool = False  # it failed because the model had used up its tokens or turns


@dataclass(frozen=True)
class Sample:
    """What a reward function receives."""

    prompt: str | Messages  # as in the data file. With images it is messages, which have them as parts
    rendered_prompt: str  # after the chat template
    response: str  # without the stop token; of several turns, the last
    label: Any
    metadata: Mapping[str, Any]  # the row's other columns
    truncated: bool  # it reached the length limit without a stop token or string, or its episode ran out of turns
    prompt_tokens: Tokens
    response_tokens: Tokens
    logprobs: tuple[float, ...]
    weight_version: int  # of the adapter that drew the first token; `spans` has any later ones
    seed: int
    source: str
    # With an environment, `response_tokens` holds every turn and the observations between them, whose logprobs are 0.
    turns: Messages = ()  # the messages after the prompt
    loss_mask: tuple[int, ...] = ()  # 1 for each response token that was sampled; empty if all were
    spans: tuple[Span, ...] = ()  # with partial rollouts, the parts of the response in order
    columns: Mapping[str, Any] = field(default_factory=dict)  # the whole row, named and valued as in the data
    trace: Trace | None = None  # with an agent. One that got no reply has no tokens
    placed_images: tuple["PlacedImage", ...] = field(default=(), repr=False)  # what the engines need of `images`

    @property
    def images(self) -> list[Image]:
        """The prompt's images, and then those of later turns."""
        return [placed.image for placed in self.placed_images]

    @property
    def branches(self) -> Sequence[Branch]:
        return self.trace.branches if self.trace else ()

    @property
    def num_sampled_tokens(self) -> int:
        num_own = sum(self.loss_mask) or len(self.response_tokens)
        return num_own + sum(sum(branch.loss_mask) for branch in self.branches)

    @property
    def weight_versions(self) -> list[int]:
        """The versions that drew the response, the oldest first."""
        return sorted({self.weight_version, *(span.weight_version for span in self.spans)})

    def num_tokens_before(self, step: int) -> int:
        """Return how many of the response's first tokens were drawn, and checked, by the steps before this one."""
        return sum(span.num_tokens for span in self.spans if span.step < step)

    def for_users(self) -> Self:
        """Return it as rewards, environments and files get it: with the model's pad token for each of an image's."""
        if not self.placed_images:
            return self

        def padded(line: Any) -> Any:
            prompt_tokens = with_pad_tokens(line.prompt_tokens, self.placed_images)
            response_tokens = with_pad_tokens(line.response_tokens, self.placed_images)
            return replace(line, prompt_tokens=prompt_tokens, response_tokens=response_tokens)

        trace = self.trace and replace(self.trace, branches=tuple(map(padded, self.branches)))
        return replace(padded(self), trace=trace)


@dataclass(frozen=True)
class Scored:
    """A sample and its reward. One that failed has no reward until `penalize_failures` has seen its group."""

    sample: Sample
    reward: float | None  # None leaves the sample out of the loss and of every score
    parts: Mapping[str, float]  # empty if the reward function returned a number
    failure: str | None = None  # why the reward, the environment or the agent failed, with the traceback
    unreachable: bool = False  # the failure is that the service never got the sample, which so is not to blame
    # A part that a sample lacks counts as 0 in a mean. A metric is averaged over the samples that have it.
    metrics: Mapping[str, float] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)  # JSON values, for the sample files


type Group = Sequence[Scored]  # the samples of one prompt


@dataclass(frozen=True)
class PartialStep:
    """What a step of partial rollouts did, beside the groups that it trains on."""

    step: int
    weight_version: int  # of the tokens that it drew
    waiting: Sequence[Sample]  # those of the groups that are left for later steps, finished or not
    waiting_scored: Sequence[Scored]  # the finished ones
    num_waiting_groups: int
    num_started_groups: int
    num_rounds: int
    span_tokens: int  # the most that a response drew in a round, unless its group was due
    num_resumed_tokens: int  # the prompts and responses that the sampler read again in order to go on


@dataclass(frozen=True)
class Rollout:
    """Scored groups, and what it took to make them. Rollouts add up."""

    groups: Sequence[Group] = ()
    sampling_seconds: float = 0.0
    reward_seconds: float = 0.0  # after the last token was sampled
    num_verifications: int = 0  # the model's passes that checked drafts
    num_verified_tokens: int = 0  # the tokens that those passes gave
    partial: PartialStep | None = None
    # What episodes of several turns cost beside that. These two depend on timing.
    num_repeated_calls: int = 0  # an agent's that got the reply of an identical call
    num_prefilled_again: int = 0  # tokens of earlier turns that the sampler no longer had

    @property
    def scored(self) -> list[Scored]:
        return [scored for group in self.groups for scored in group]

    @property
    def samples(self) -> list[Sample]:
        return [scored.sample for scored in self.scored]

    @property
    def waiting(self) -> Sequence[Sample]:
        return self.partial.waiting if self.partial else ()

    @property
    def waiting_scored(self) -> Sequence[Scored]:
        return self.partial.waiting_scored if self.partial else ()

    @property
    def has_waited(self) -> bool:
        """Whether partial rollouts began any of its samples in an earlier step."""
        return self.partial is not None and any(sample.num_tokens_before(self.partial.step) for sample in self.samples)

    @property
    def weight_version(self) -> int:
        """The version that the step sampled under."""
        return self.partial.weight_version if self.partial else self.groups[0][0].sample.weight_version

    def __add__(self, other: "Rollout") -> "Rollout":
        return Rollout(
            groups=[*self.groups, *other.groups],
            sampling_seconds=self.sampling_seconds + other.sampling_seconds,
            reward_seconds=self.reward_seconds + other.reward_seconds,
            num_verifications=self.num_verifications + other.num_verifications,
            num_verified_tokens=self.num_verified_tokens + other.num_verified_tokens,
            num_repeated_calls=self.num_repeated_calls + other.num_repeated_calls,
            num_prefilled_again=self.num_prefilled_again + other.num_prefilled_again,
        )
