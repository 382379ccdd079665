"""Runs a text through Lockstep and through transformers, one layer of each at a time, and measures their gaps.

Each of transformers' blocks gets the very input that Lockstep's had. Rounding then does not add up over the layers,
and both routers choose the same experts. Beside that, transformers reads the text by itself, from end to end.
"""

import logging
import time
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.rl.verify.local_model import BlockRun, LocalModel
from lockstep.rl.verify.reference import Reference, Rotary

log = logging.getLogger(__name__)

GAP_QUANTILE = 0.98  # a gap holds for this fraction of the tokens, since a tie in a router can still fall either way
MAX_GAP = 0.03
# Sharp attention magnifies rounding. There the limit is at least this multiple of transformers' own gap in bf16.
ATTENTION = ("self_attn", "linear_attn")
BF16_MULTIPLE = 3
SECONDS_BETWEEN_REPORTS = 15


@dataclass(frozen=True)
class Gap:
    block: str
    size: float  # as a fraction of transformers' output
    limit: float

    @property
    def departs(self) -> bool:
        return not self.size <= self.limit  # also if it is NaN


@dataclass(frozen=True)
class Comparison:
    gaps: list[Gap]  # from the embedding to the head
    logprobs: Tensor  # Lockstep's, of each token after the first
    reference_logprobs: Tensor  # transformers', with a row for each reading


@torch.no_grad()
def compare(model: LocalModel, reference: Reference, tokens: Tensor, readings: Rotary) -> Comparison:
    """Run the tokens through both models, and measure the gap of each block.

    `readings` is a batch of rotary embeddings for transformers' own pass. The first must be the config's.
    """
    cosines, sines = readings
    rotary = (cosines[:1], sines[:1])
    ours = model.embed(tokens)
    embedded = reference.embed(tokens)
    gaps = [Gap("embed_tokens", relative_gap(ours, embedded), MAX_GAP)]
    theirs = embedded.expand(len(cosines), -1, -1)

    num_layers = model.weights.geometry.num_layers
    reported = time.monotonic()
    for index in range(num_layers):
        ours, runs = model.run_layer(index, ours)
        layer = reference.load(f"layers.{index}")
        theirs = reference.run_layer(layer, theirs, readings)
        gaps += [_block_gap(reference, layer, index, run, rotary) for run in runs]
        del layer
        if time.monotonic() - reported > SECONDS_BETWEEN_REPORTS:
            log.info("Compared %d of %d layers.", index + 1, num_layers)
            reported = time.monotonic()

    norm = reference.load("norm")
    normed = model.final_norm(ours)
    gaps.append(Gap("norm", relative_gap(normed, norm(ours.float())), MAX_GAP))
    logprobs = model.logprobs(normed[:-1], tokens[1:])
    inputs = torch.cat([normed[None].float(), norm(theirs)])
    expected = reference.logprobs(inputs[:, :-1], tokens[1:])
    gaps.append(Gap("lm_head", relative_gap(logprobs[:, None], expected[0, :, None], least=1.0), MAX_GAP))
    return Comparison(gaps, logprobs.cpu(), expected[1:].cpu())


def relative_gap(found: Tensor, expected: Tensor, least: float = 1e-30) -> float:
    """The relative error that nearly all rows stay within. No row counts as smaller than the median, or `least`."""
    sizes = expected.norm(dim=-1)
    errors = (found.float() - expected).norm(dim=-1)
    relative_errors = errors / sizes.clamp(min=max(sizes.median().item(), least))
    return relative_errors.quantile(GAP_QUANTILE).item()


def _block_gap(reference: Reference, layer: torch.nn.Module, index: int, run: BlockRun, rotary: Rotary) -> Gap:
    path = f"layers.{index}.{run.name}"
    expected = reference.run_block(layer.get_submodule(run.name), run.name, run.input[None].float(), rotary)[0]
    size = relative_gap(run.output, expected)
    if size <= MAX_GAP or run.name not in ATTENTION:
        return Gap(path, size, MAX_GAP)
    rounded = reference.run_block(reference.load(path, torch.bfloat16), run.name, run.input[None], rotary)[0]
    return Gap(path, size, max(MAX_GAP, BF16_MULTIPLE * relative_gap(rounded, expected)))
