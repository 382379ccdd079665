"""The check that gives the project its name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from lockstep.rl.errors import ExactnessError
from lockstep.rl.samples import Example
from lockstep.rl.seeds import derive_seed


def check_exact(examples: Sequence[Example], trained: Mapping[int, Tensor]) -> Tensor:
    """Compare the bits of the trainer's fp32 logprobs, by example, with the sampler's. Returns the differences."""
    indices = sorted(trained)
    assert {index for index, example in enumerate(examples) if example.is_checked} <= trained.keys()
    ours = torch.cat([trained[i] for i in indices])
    places = [(i, place) for i in indices for place in examples[i].sampled]
    theirs = torch.tensor([examples[index].logprobs[place] for index, place in places], dtype=torch.float32)
    assert ours.dtype == torch.float32 and ours.shape == theirs.shape
    differences = (ours.double() - theirs.double()).abs()
    wrong = (ours.view(torch.int32) != theirs.view(torch.int32)) | ~ours.isfinite()
    if not wrong.any():
        return differences

    first = int(wrong.nonzero()[0])
    index, place = places[first]
    problem = "The trainer and the sampler disagree" if ours[first].isfinite() else "A logprob is not finite"
    raise ExactnessError(
        f"{problem} at sample {index}, response token {place} (id {examples[index].response_tokens[place]}): "
        f"the trainer has {_with_bits(ours[first])} and the sampler {_with_bits(theirs[first])}. "
        f"{int(wrong.sum())} of {len(wrong)} tokens are affected, by up to {float(differences.max()):.3g}. "
        "The optimizer did not step."
    )


def choose_checked(examples: Sequence[Example], share: float, stream: Sequence[int]) -> list[Example]:
    """The same examples, of which a random share, and at least one, is to be checked."""
    order = sorted(range(len(examples)), key=lambda index: derive_seed(*stream, "check", index))
    chosen = set(order[: math.ceil(share * len(examples))])
    return [replace(example, is_checked=index in chosen) for index, example in enumerate(examples)]


def _with_bits(value: Tensor) -> str:
    return f"{float(value):.9g} ({int(value.view(torch.int32)) & 0xFFFFFFFF:#010x})"
