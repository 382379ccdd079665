"""Runs a text through Lockstep and through transformers, one layer of each at a time, and measures their gaps.

Each of transformers' blocks gets the very input that Lockstep's had. Rounding then does not add up over the layers,
and both routers choose the same experts. Beside that, transformers reads the text by itself, from end to end.
"""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from lockstep.rl.verify.local_model import BlockRun, LocalModel
from lockstep.rl.verify.picture import Picture
from lockstep.rl.verify.reference import Reference, Rotary

log = logging.getLogger(__name__)

GAP_QUANTILE = 0.98  # a gap holds for this fraction of the tokens, since a tie in a router can still fall either way
MAX_GAP = 0.03
# Sharp attention and a whole tower magnify rounding. There the limit is at least this multiple of transformers' own
# gap in bf16.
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
def compare(
    model: LocalModel, reference: Reference, tokens: Tensor, readings: Rotary, picture: Picture | None
) -> Comparison:
    """Run the tokens through both models, and measure the gap of each block.

    `readings` is a batch of rotary embeddings for transformers' own pass. The first must be the config's.
    From a picture on, the rows have gaps of their own.
    """
    cosines, sines = readings
    rotary = (cosines[:1], sines[:1])
    images = picture.inputs if picture else None
    text = slice(picture.rows.start if picture else None)
    sections = {"": text}
    ours = model.embed(tokens, images)
    embedded = reference.embed(tokens)
    gaps = [Gap("embed_tokens", relative_gap(ours[text], embedded[text]), MAX_GAP)]
    if picture:
        sections[" with an image"] = slice(picture.rows.start, None)
        embedded[picture.rows] = picture.reference_embeddings
        gaps.append(
            _gap_in_bf16("visual", ours[picture.rows], picture.reference_embeddings, picture.rounded_embeddings)
        )
    theirs = embedded.expand(len(cosines), -1, -1)

    num_layers = model.weights.geometry.num_layers
    reported = time.monotonic()
    for index in range(num_layers):
        ours, runs = model.run_layer(index, ours, images)
        layer = reference.load(f"layers.{index}")
        theirs = reference.run_layer(layer, theirs, readings)
        gaps += [gap for run in runs for gap in _block_gaps(reference, layer, index, run, rotary, sections)]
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


def _block_gaps(
    reference: Reference,
    layer: torch.nn.Module,
    index: int,
    run: BlockRun,
    rotary: Rotary,
    sections: Mapping[str, slice],
) -> list[Gap]:
    """A block's gap in each section of the rows. A section's key is added to the block's name."""
    path = f"layers.{index}.{run.name}"
    expected = reference.run_block(layer.get_submodule(run.name), run.name, run.input[None].float(), rotary)[0]
    gaps = [Gap(path + key, relative_gap(run.output[rows], expected[rows]), MAX_GAP) for key, rows in sections.items()]
    if run.name not in ATTENTION or not any(gap.departs for gap in gaps):
        return gaps
    rounded = reference.run_block(reference.load(path, torch.bfloat16), run.name, run.input[None], rotary)[0]
    return [_gap_in_bf16(path + key, run.output[rows], expected[rows], rounded[rows]) for key, rows in sections.items()]


def _gap_in_bf16(block: str, found: Tensor, expected: Tensor, rounded: Tensor) -> Gap:
    """A gap whose limit follows `rounded`, which is transformers' output in bf16."""
    limit = max(MAX_GAP, BF16_MULTIPLE * relative_gap(rounded, expected))
    return Gap(block, relative_gap(found, expected), limit)
