"""The commands as Python functions.

Settings are keywords with a recipe's names, as in `lora={"rank": 8}`. `reward` and `environment` may be objects.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.launch.commands.check import Findings
    from lockstep.launch.settings.resolve import Command
    from lockstep.rl.config import Config
    from lockstep.rl.task.task import UserCode
    from lockstep.rl.verify.verdict import Verdict


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    adapter: Path  # in PEFT's format
    metrics: list[dict[str, float]]  # the rows of metrics.jsonl


def train(recipe: str | Path | None = None, /, **settings: Any) -> Run:
    """Train, or resume the run in `out`. With nothing given, the demo."""
    from lockstep.launch.commands.train import run_job
    from lockstep.rl.run.folder import ADAPTER

    config, code = _prepare("train", recipe, settings)
    folder = run_job(config, code)
    return Run(folder.path, folder.path / ADAPTER, folder.history())


def evaluate(recipe: str | Path | None = None, /, **settings: Any) -> dict[str, float]:
    """The `eval/` metrics of `model`, with or without `adapter`, on `eval_data`."""
    from lockstep.launch.commands.evaluate import run_evaluation

    config, code = _prepare("eval", recipe, settings)
    return run_evaluation(config, code)


def check(recipe: str | Path | None = None, /, **settings: Any) -> "Findings":
    """What `train` would do. Print the result, and look at its `problems`."""
    from lockstep.launch.commands.check import run_check

    config, code = _prepare("check", recipe, settings)
    return run_check(config, code)


def verify(recipe: str | Path | None = None, /, **settings: Any) -> "Verdict":
    """Whether `model`, with or without `adapter`, loads as what it is. Print the result, and look at its `problems`."""
    from lockstep.launch.commands.verify import run_verification

    config, _ = _prepare("verify", recipe, settings)
    return run_verification(config)


def _prepare(command: "Command", recipe: str | Path | None, settings: Mapping[str, Any]) -> tuple["Config", "UserCode"]:
    """Resolve the settings, in which a reward or an environment that is an object goes by its name."""
    from lockstep.launch.console import log_to_stdout
    from lockstep.launch.settings.resolve import settings_from
    from lockstep.rl.errors import UserError
    from lockstep.rl.task.task import UserCode

    log_to_stdout()
    objects = {key: settings[key] for key in ("reward", "environment") if not isinstance(settings.get(key), str | None)}
    if objects and command == "train" and settings.get("out") is None:
        raise UserError("Give `out`. A reward or an environment that is an object has no name to tell its runs apart.")
    names = {key: _name(found) for key, found in objects.items()}
    config = settings_from(command, None if recipe is None else str(recipe), {**settings, **names})
    return config, UserCode(**objects)


def _name(found: Any) -> str:
    named = found if hasattr(found, "__qualname__") else type(found)
    return f"{named.__module__}:{named.__qualname__}"
