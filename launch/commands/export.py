"""`lockstep export`: a run's adapter, in the form that another program loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from lockstep.rl.errors import UserError


@dataclass(frozen=True)
class Options:
    """Write a run's adapter in PEFT's format, or in another form."""

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """The run's folder, or one of its checkpoints."""
    dest: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to create."""
    merge: bool = False
    """Write a whole bf16 checkpoint with the adapter merged in."""
    sglang: bool = False
    """Write an adapter that stock SGLang loads."""
    lossy: bool = False
    """With --sglang, leave out the modules that it cannot serve, instead of refusing."""
    model: str | None = None
    """Where the run's base model is now, if it has moved."""
    revision: str | None = None
    """The commit of a hub model, if the run does not record it and the model has changed since."""


def main(arguments: Sequence[str]) -> None:
    options = tyro.cli(Options, args=arguments, prog="lockstep export", config=(tyro.conf.FlagCreatePairsOff,))
    if options.merge and options.sglang:
        raise UserError("Choose one of --merge and --sglang. SGLang serves a merged checkpoint as it is.")
    if options.lossy and not options.sglang:
        raise UserError("--lossy goes with --sglang; the other exports lose no module.")
    from lockstep.rl.formats.export.run import export_run

    form = "merged" if options.merge else "sglang" if options.sglang else "peft"
    export_run(options.run, options.dest, form, options.lossy, options.model, options.revision)
