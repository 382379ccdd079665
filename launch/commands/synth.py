"""`lockstep synth`: a checkpoint with random weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro


@dataclass(frozen=True)
class Options:
    """Write a random checkpoint of a real geometry, to try a machine before a download."""

    config_dir: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="CONFIG_DIR")]
    """A folder with a config.json. Its tokenizer is copied; without one, the model gets a byte-level tokenizer."""
    dest: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to create."""
    quant: Literal["awq", "compressed-tensors", "gptq", "fp8", "fp8-dynamic"] | None = None
    """Store the projections in int4, in FP8 with a scale for each block, or in FP8 with one for each output."""
    layers: int | None = None
    """Keep only this many layers."""
    seed: int = 0
    """Decides the weights."""


def main(arguments: Sequence[str]) -> None:
    options = tyro.cli(Options, args=arguments, prog="lockstep synth")
    from lockstep.rl.formats.synth import synthesize

    synthesize(options.config_dir, options.dest, options.quant, options.layers, options.seed)
    print(f"Wrote a checkpoint with random weights to {options.dest}.")
