"""What a `Policy` asks of its engines, and the records that pass between them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from lockstep.rl.datum import Datum, Loss
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.vision.records import ImageKey

type FinishReason = Literal["stop_token", "stop_string", "length"]
type OnTokens = Callable[[Sequence[int], Sequence[float]], None]  # takes a response's next tokens and their logprobs


@dataclass(frozen=True)
class SamplingParams:
    """How one request is drawn. `top_p` and `top_k` narrow the draw alone: a logprob is over the whole vocabulary."""

    max_new_tokens: int
    temperature: float  # 0 is greedy, with logprobs at temperature 1
    stop_tokens: tuple[int, ...]
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps all
    stop: tuple[str, ...] = ()  # the response ends with the first token at which its text contains one of these


@dataclass(frozen=True)
class Request:
    prompt_tokens: np.ndarray
    params: SamplingParams
    seed: int
    group: int = 0  # the requests of one group go to one replica, which has their prefix
    num_response_tokens: int = 0  # the prompt's last tokens that are the response so far, where a stop string may begin
    images: Sequence[ImageKey] = ()  # a `Policy` takes any `PromptImage`s, and gives an engine the prompt's, encoded
    episode: int | None = None  # names an episode of several turns, whose next request will go on from this one
    max_wait: float | None = None  # the seconds after which it no longer waits for room for its episode


@dataclass(frozen=True)
class Completion:
    tokens: np.ndarray  # with the stop token, or the token that completes a stop string
    logprobs: np.ndarray  # the fp32 values recorded as each token was drawn
    weight_version: int
    num_cached_tokens: int = 0
    num_retractions: int = 0
    num_verifications: int = 0  # the passes that checked drafts. A prefill, also after a retraction, draws one token.
    finish_reason: FinishReason = "length"

    def num_prefilled_again(self, num_earlier: int, num_prompt_tokens: int) -> int:
        """Count the tokens that the sampler read again, if earlier turns had the prompt's first `num_earlier`."""
        # A reply's last token was only drawn. A request that is retracted may have to start from nothing.
        num_uncached = max(0, num_earlier - 1 - self.num_cached_tokens)
        return num_uncached + self.num_retractions * num_prompt_tokens


@dataclass(frozen=True)
class SamplerUsage:
    peak_bytes: int = 0  # the most that it has held on a device
    peak_batch: int = 0  # the most requests that a replica decoded together under the adapter before


class Sampler(Protocol):
    """The engine that draws tokens. Its tensors go by serving names."""

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        """Draw one completion, in a batch with whatever else is being drawn. Cancelling the call frees its slot.

        `on_tokens` is called on the caller's loop with the tokens as they come, each once. The last ones may be only
        in the completion. It must not raise.
        """

    def end_episode(self, episode: int) -> None:
        """Let others have the room that was kept for an episode's next turn."""

    async def load_adapter(self, adapter: AdapterUpdate) -> None:
        """Drop the cached prefixes, copy the adapter in and read it back: all or nothing. No request may be running."""

    async def release_memory(self) -> None:
        """Drop the caches and give their memory back, until the next request. No request may be running."""

    def usage(self) -> SamplerUsage:
        """Return what it had used by the last `load_adapter`."""


class Encoder(Protocol):
    """The frozen vision tower. Its arrays are int16, and hold the bits of bf16 values."""

    def encode(self, patches: np.ndarray, rows: int, columns: int, for_teacher: bool = False) -> np.ndarray:
        """Return the embeddings of one image's rows and columns of tokens. Any thread may call it."""


@dataclass(frozen=True)
class TrainerState:
    """The adapter's fp32 masters, and Adam's moments once it has taken a step."""

    masters: FlatTensors
    moments: tuple[FlatTensors, FlatTensors] | None = None
    num_updates: int = 0
    num_mtp_updates: int = 0  # the MTP head takes one for each sync, however many the policy does
    earlier: tuple[FlatTensors, ...] = ()  # in bf16, the latest first: the adapters that stale samples still come from

    def renamed(self, rename: Callable[[str], str]) -> "TrainerState":
        moments = self.moments and (self.moments[0].renamed(rename), self.moments[1].renamed(rename))
        earlier = tuple(adapter.renamed(rename) for adapter in self.earlier)
        return replace(self, masters=self.masters.renamed(rename), moments=moments, earlier=earlier)


@dataclass(frozen=True)
class PassOptions:
    """What one `Trainer.forward_backward` does with its data."""

    backward: Sequence[int]  # the indices of the data whose loss is backpropagated
    forward_only: Sequence[int]  # those that are only scored
    temperature: float
    accumulate: bool = False  # add to the gradients that are there
    with_entropies: bool = False
    trains_mtp: bool = False  # the MTP head learns from both kinds of data


@dataclass(frozen=True)
class PassOutput:
    loss: float
    metrics: Mapping[str, float]  # the loss's named numbers, summed over the data
    logprobs: Mapping[int, np.ndarray]  # by the datum's index, for its scored tokens


@dataclass(frozen=True)
class OptimStats:
    grad_norm: float  # before clipping
    mtp_loss: float | None = None


class Trainer(Protocol):
    """The engine that differentiates. Its tensors go by Megatron's keys, and its logprobs leave out masked tokens."""

    def logprobs(
        self, data: Sequence[Datum], temperature: float, adapter: FlatTensors | None = None
    ) -> list[np.ndarray]:
        """Score the data under the present adapter, or under the given bf16 one."""

    def reference_logprobs(self, data: Sequence[Datum], temperature: float) -> list[np.ndarray]:
        """Score the data under the adapter of `load_reference`, or else under the bare model."""

    def teacher_logprobs(self, data: Sequence[Datum], temperature: float) -> list[np.ndarray]:
        """Score the data under the teacher. If that has an adapter, `load_teacher` comes first."""

    def forward_backward(self, data: Sequence[Datum], loss: Loss, options: PassOptions) -> PassOutput:
        """Compute the gradients of the summed losses."""

    def optim_step(self, lr: float) -> OptimStats:
        """Clip the gradients and take one step of Adam. If that fails halfway, `export_state` refuses."""

    def begin_transaction(self) -> None:
        """Keep a copy of the adapter and the optimizer on the host, until `end_transaction`."""

    def end_transaction(self, roll_back: bool) -> None: ...

    def export_adapter(self, keys: Sequence[str]) -> FlatTensors:
        """Return the bf16 values that the next forward pass uses."""

    def export_state(self) -> TrainerState:
        """Return the state without `earlier`, which the weight sync holds."""

    def load_state(self, state: TrainerState) -> None: ...

    def load_reference(self, adapter: FlatTensors) -> None: ...

    def load_teacher(self, adapter: FlatTensors) -> None:
        """Take the teacher's adapter, which alone goes by serving names."""

    def peak_memory(self) -> int:
        """Return the most bytes that it has held on any device."""
