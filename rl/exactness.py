"""The check that gives the project its name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rl.errors import ExactnessError
from rl.samples import Example


def check_exact(examples: Sequence[Example], trained: Sequence[Tensor]) -> Tensor:
    """Compare the bits of each example's fp32 logprobs from the trainer with the sampler's. Returns the differences."""
    ours = torch.cat(list(trained)).cpu()
    theirs = torch.tensor([e.logprobs[place] for e in examples for place in e.sampled], dtype=torch.float32)
    assert ours.dtype == torch.float32 and ours.shape == theirs.shape
    differences = (ours.double() - theirs.double()).abs()
    wrong = (ours.view(torch.int32) != theirs.view(torch.int32)) | ~ours.isfinite()
    if not wrong.any():
        return differences

    first = int(wrong.nonzero()[0])
    index, place = [(i, j) for i, example in enumerate(examples) for j in example.sampled][first]
    problem = "The trainer and the sampler disagree" if ours[first].isfinite() else "A logprob is not finite"
    raise ExactnessError(
        f"{problem} at sample {index}, response token {place} (id {examples[index].response_tokens[place]}): "
        f"the trainer has {_with_bits(ours[first])} and the sampler {_with_bits(theirs[first])}. "
        f"{int(wrong.sum())} of {len(wrong)} tokens are affected, by up to {float(differences.max()):.3g}. "
        "The optimizer did not step."
    )


def _with_bits(value: Tensor) -> str:
    return f"{float(value):.9g} ({int(value.view(torch.int32)) & 0xFFFFFFFF:#010x})"
