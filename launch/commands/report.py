"""`lockstep report`: a run's report.html."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from lockstep.rl.run.report import write_report


@dataclass(frozen=True)
class Options:
    """Write a run's report.html as of now."""

    run: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="RUN")]
    """The run's folder."""


def main(arguments: Sequence[str]) -> None:
    options = tyro.cli(Options, args=arguments, prog="lockstep report")
    print(write_report(options.run))
