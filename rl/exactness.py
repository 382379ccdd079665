"""The check that gives the project its name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from lockstep.rl.datum import Datum
from lockstep.rl.errors import ExactnessError
from lockstep.rl.seeds import derive_seed


@dataclass(frozen=True)
class Check:
    """How the trainer's logprobs compare with the sampler's."""

    num_tokens: int
    mean_difference: float
    max_difference: float
    failure: str | None  # describes the first token whose bits differ

    def raise_if_failed(self) -> None:
        if self.failure:
            raise ExactnessError(f"{self.failure} The optimizer did not step.")


def tokens_to_check(datum: Datum) -> np.ndarray:
    """Return whether the check compares each token of the response."""
    if "sampled_logprobs" not in datum.arrays:
        return np.zeros_like(datum.mask)
    return datum.mask & np.logical_not(datum.arrays.get("already_checked", False))


def indices_to_check(data: Sequence[Datum]) -> list[int]:
    return [index for index, datum in enumerate(data) if tokens_to_check(datum).any()]


def compare_logprobs(data: Sequence[Datum], logprobs: Mapping[int, np.ndarray], names: Sequence[str] = ()) -> Check:
    """Compare the bits of the trainer's fp32 logprobs, given by the datum's index, with the `sampled_logprobs`.

    A failure calls a datum by its entry in `names`, or else by its index.
    """
    indices = sorted(logprobs)
    compared = {index: tokens_to_check(data[index]) for index in indices}
    trained = np.concatenate([logprobs[index][compared[index][data[index].mask]] for index in indices])
    sampled = np.concatenate([data[index].sampled_logprobs[compared[index]] for index in indices], dtype=np.float32)
    assert trained.dtype == np.float32 and trained.shape == sampled.shape
    with np.errstate(invalid="ignore"):
        differences = np.abs(trained.astype(np.float64) - sampled)
    is_wrong = (trained.view(np.uint32) != sampled.view(np.uint32)) | ~np.isfinite(trained)

    failure = None
    if is_wrong.any():
        first = int(is_wrong.argmax())
        locations = [(index, position) for index in indices for position in np.flatnonzero(compared[index])]
        index, position = locations[first]
        problem = "The trainer and the sampler disagree" if np.isfinite(trained[first]) else "A logprob is not finite"
        name = names[index] if names else f"sample {index}"
        failure = (
            f"{problem} at {name}, response token {position} (id {data[index].response_tokens[position]}): "
            f"the trainer has {_with_bits(trained[first])} and the sampler {_with_bits(sampled[first])}. "
            f"{is_wrong.sum()} of {len(is_wrong)} tokens are affected, by up to {differences.max():.3g}."
        )
    return Check(len(differences), float(differences.mean()), float(differences.max()), failure)


def choose_checked(num_samples: int, share: float, seed: int, step: int) -> list[int]:
    """Return the indices of a random share of a step's samples, and of at least one."""
    shuffled = sorted(range(num_samples), key=lambda index: derive_seed(seed, step, "check", index))
    return sorted(shuffled[: math.ceil(share * num_samples)])


def _with_bits(value: np.float32) -> str:
    return f"{float(value):.9g} ({int(value.view(np.uint32)):#010x})"
