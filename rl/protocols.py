"""What the loop and the sync service ask of the two sides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.samples import Completion, Example, Request, Sampling, Tokens


@dataclass(frozen=True)
class TrainerState:
    """In fp32: the adapter's masters, and Adam's moments once it has taken a step."""

    masters: FlatTensors
    moments: tuple[FlatTensors, FlatTensors] | None = None
    num_updates: int = 0
    num_mtp_updates: int = 0  # the MTP head takes one a step, however many the policy does
    earlier: tuple[FlatTensors, ...] = ()  # in bf16, the latest first: the adapters that stale samples still come from

    def renamed(self, rename: Callable[[str], str]) -> "TrainerState":
        moments = self.moments and (self.moments[0].renamed(rename), self.moments[1].renamed(rename))
        earlier = tuple(bundle.renamed(rename) for bundle in self.earlier)
        return replace(self, masters=self.masters.renamed(rename), moments=moments, earlier=earlier)


@dataclass(frozen=True)
class TrainStats:
    loss: float
    pg_loss: float
    pg_clipfrac: float
    kl_loss: float
    entropy_loss: float
    grad_norm: float
    logprob_abs_diff: float
    logprob_max_diff: float
    num_checked_tokens: int
    mtp_loss: float | None = None


class Trainer(Protocol):
    """Its tensors go by Megatron's keys."""

    def train(self, examples: Sequence[Example], lr: float, age: int = 0, keep: int = 0) -> TrainStats:
        """An optimizer step for each `update`. Raises ExactnessError before the first if any logprob differs.

        The examples are from the adapter of `age` calls ago, and those of the last `keep` calls are kept for that.
        A call that raises leaves the adapter and the optimizer as they were, or else `export_state` refuses.
        """

    def score_text(self, tokens: Tokens) -> list[float]:
        """The logprob of each token after the first, under the present adapter at temperature 1."""

    def load_reference(self, adapter: FlatTensors) -> None:
        """Have the KL term pull towards this adapter instead of towards the bare model."""

    def export_adapter(self, keys: Sequence[str]) -> FlatTensors:
        """The bf16 values that the next forward pass uses."""

    def export_state(self) -> TrainerState:
        """Without `earlier`, which the caller has published and so holds already."""

    def load_state(self, state: TrainerState) -> None: ...

    def peak_memory(self) -> int:
        """Bytes, on the fullest device, since it started."""


class Sampler(Protocol):
    """Its tensors go by serving names."""

    def advance(self, new: Mapping[int, Request], sampling: Sampling, wait: float) -> dict[int, Completion]:
        """Start these requests. Return those that are done, by the caller's keys, once some are or `wait` is over."""

    def load_adapter(self, adapter: AdapterUpdate) -> None:
        """Drop unfinished requests and cached prefixes, copy the adapter in and read it back: all or nothing."""

    def peak_memory(self) -> int:
        """Bytes, on its device, up to the last `load_adapter`."""
