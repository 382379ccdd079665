"""The `lockstep` command."""

import argparse
import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import tyro

from lockstep.launch.console import log_to_stdout, printable
from lockstep.launch.settings.resolve import parse_settings
from lockstep.rl.errors import RunError, UserError
from lockstep.rl.interrupts import Terminated, force_exit_after_sigterm, interruptible

USAGE = """usage: lockstep COMMAND [--help]

  verify [RECIPE] [flags]       does this checkpoint load as the model that it is?
  check [RECIPE] [flags]        what a run would do, in seconds; also takes --json and --gpu-memory GIB
  train [RECIPE] [flags]        train a LoRA adapter by RL; with nothing given, the demo
  eval [RECIPE|RUN] [flags]     score --model, with or without --adapter, on --eval-data
  report RUN                    write the run's report.html as of now
  export RUN DEST [--merge]     write a run's adapter for PEFT or SGLang, or a merged bf16 checkpoint
  synth CONFIG_DIR DEST         write a random checkpoint of a real geometry

lockstep --version prints the release.
"""


@dataclass(frozen=True)
class Synth:
    """Write a random checkpoint of a real geometry, to try a machine before a download."""

    config_dir: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="CONFIG_DIR")]
    """A folder with a config.json. Its tokenizer is copied; without one, the model gets a byte-level tokenizer."""
    dest: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """The folder to create."""
    quant: Literal["awq", "compressed-tensors", "gptq"] | None = None
    """Store the projections in int4."""
    layers: int | None = None
    """Keep only this many layers."""
    seed: int = 0
    """Decides the weights."""


@dataclass(frozen=True)
class Export:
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


def export(arguments: Sequence[str]) -> None:
    options = tyro.cli(Export, args=arguments, prog="lockstep export", config=(tyro.conf.FlagCreatePairsOff,))
    if options.merge and options.sglang:
        raise UserError("Choose one of --merge and --sglang. SGLang serves a merged checkpoint as it is.")
    if options.lossy and not options.sglang:
        raise UserError("--lossy goes with --sglang; the other exports lose no module.")
    from lockstep.rl.formats.export.run import export_run

    form = "merged" if options.merge else "sglang" if options.sglang else "peft"
    export_run(options.run, options.dest, form, options.lossy, options.model, options.revision)


def train(arguments: Sequence[str]) -> None:
    config = parse_settings(arguments)
    from lockstep.launch.commands.train import (
        run_job,  # after the settings, so that --help and a typo do not wait for torch
    )

    run_job(config)


def check(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("lockstep check", add_help=False, allow_abbrev=False)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--gpu-memory", type=float)
    own, rest = parser.parse_known_args(arguments)
    if own.gpu_memory is not None and not 0 < own.gpu_memory < 1e6:
        raise UserError(f"--gpu-memory is a card's size in GiB, such as 80, not {own.gpu_memory:g}.")
    config = parse_settings(rest, "check")
    from lockstep.launch.commands.check import run_check

    with redirect_stdout(sys.stderr if own.json else sys.stdout):
        findings = run_check(config, gpu_gib=own.gpu_memory)
    print(json.dumps(findings.as_json(), indent=1) if own.json else printable(str(findings)))
    if findings.problems:
        raise UserError("\n".join(findings.problems))


def evaluate(arguments: Sequence[str]) -> None:
    config = parse_settings(arguments, "eval")
    from lockstep.launch.commands.evaluate import run_evaluation

    run_evaluation(config)


def verify(arguments: Sequence[str]) -> None:
    config = parse_settings(arguments, "verify")
    from lockstep.launch.commands.verify import run_verification

    verdict = run_verification(config)
    print(printable(str(verdict)))
    if verdict.problems:
        raise RunError("\n".join(verdict.problems))


def report(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("lockstep report", description="Write a run's report.html as of now.")
    parser.add_argument("run", metavar="RUN", type=Path, help="the run's folder")
    run = parser.parse_args(arguments).run
    from lockstep.rl.run.report import write_report

    print(write_report(run))


def synth(arguments: Sequence[str]) -> None:
    options = tyro.cli(Synth, args=arguments, prog="lockstep synth")
    from lockstep.rl.formats.synth import synthesize

    synthesize(options.config_dir, options.dest, options.quant, options.layers, options.seed)
    print(f"Wrote a checkpoint with random weights to {options.dest}.")


COMMANDS = {
    "verify": verify,
    "check": check,
    "train": train,
    "eval": evaluate,
    "report": report,
    "export": export,
    "synth": synth,
}


def _move_torchs_cache() -> None:
    """Torch makes a folder for compiled code as soon as it is imported, by default among the temporary files."""
    with suppress(OSError):
        cache = Path.home() / ".cache/lockstep/torchinductor"
        cache.mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 2 for a mistake of the user's and 1 for a run that had to stop."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return 0
    if command == "--version":
        print(f"lockstep {version('lockstep-rl')}")
        return 0
    log_to_stdout()
    if arguments is None:  # the process is the command's own
        force_exit_after_sigterm()
        _move_torchs_cache()
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command {command!r}.\n{USAGE}")
        with interruptible():
            COMMANDS[command](rest)
    except (UserError, RunError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as interruption:
        resumes = " The same command resumes from the last checkpoint." if command == "train" else ""
        print(f"Interrupted.{resumes}", file=sys.stderr)
        return 128 + (signal.SIGTERM if isinstance(interruption, Terminated) else signal.SIGINT)
    return 0


if __name__ == "__main__":
    sys.exit(main())
