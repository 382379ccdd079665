"""The calls to wandb. They run in a worker, which alone imports it: the import already makes temporary folders."""

import os
import re
import signal
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from lockstep.rl.config import Config, to_table
from lockstep.rl.redaction import hide_secrets
from lockstep.rl.run.changes import read_changes
from lockstep.rl.run.report.secrets import without_secrets
from lockstep.rl.run.tracking.tables import table_rows

AXES = {"train": "train/step", "rollout": "rollout/step", "perf": "rollout/step", "eval": "eval/step"}
SFT_AXES = {"train": "train/step", "perf": "train/step", "eval": "eval/step"}
REFUSED_KEY = re.compile(r"returned error 40[13]\b")  # wandb reports it as any other failure to communicate


@dataclass(frozen=True)
class RunInfo:
    """All that wandb learns of the run besides its steps. It holds no secret."""

    folder: Path
    run_id: str
    is_online: bool
    settings: dict[str, Any]
    command: list[str]
    changes: list[str]
    driver: int = field(default_factory=os.getpid)

    @classmethod
    def of(cls, config: Config, run_id: str) -> Self:
        assert config.out is not None
        folder = Path(config.out).absolute()
        command = list(sys.argv)
        for spec in sorted(config.reward, key=len, reverse=True):  # one URL may be the start of another
            command = [argument.replace(spec, hide_secrets(spec)) for argument in command]
        changes = [f"After step {change.step}: {change.description}" for change in read_changes(folder)]
        return cls(
            folder=folder,
            run_id=run_id,
            is_online=config.wandb.mode == "online" if config.wandb.mode else bool(config.wandb.project),
            settings=to_table(config),
            command=list(map(without_secrets, command)),
            changes=list(map(without_secrets, changes)),
        )


def load(info: RunInfo) -> None:
    """Tell wandb where to keep its files, and import it."""
    sys.argv = info.command  # wandb shows it as the run's command
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.pop("WANDB_SERVICE", None)  # that of a program that calls Lockstep and uses wandb itself
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):  # an offline record points to the copies of the tables in these
        os.environ[name] = str(info.folder / "wandb")
    # A socket's path has about 100 bytes at most. With a longer one wandb turns to /tmp, so it gets a short name.
    os.environ["TMPDIR"] = f"/proc/{os.getpid()}/fd/{os.open(tempfile.gettempdir(), os.O_RDONLY)}"
    import wandb  # noqa: F401


def start(info: RunInfo, timeout: float) -> str | None:
    """Open the run. Return wandb's complaint if the user must put something right, such as a key."""
    import wandb

    settings = wandb.Settings(
        console="off",
        quiet=True,
        silent=not info.is_online,
        init_timeout=timeout,
        program=info.command[0],
        x_stats_pid=info.driver,
        stop_fn=lambda: os.kill(info.driver, signal.SIGINT),  # the Stop button on the run's page
    )
    try:
        run = wandb.init(
            id=info.run_id,
            name=info.folder.name,
            project=info.settings["wandb"].get("project") or "lockstep",
            entity=info.settings["wandb"].get("entity"),
            mode="online" if info.is_online else "offline",
            dir=info.folder,
            config=info.settings,
            allow_val_change=True,
            resume="allow" if info.is_online else None,
            save_code=False,  # a script or its diff may hold a reward's key
            settings=settings,
        )
    except wandb.Error as error:
        is_mistake = isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
        if is_mistake or REFUSED_KEY.search(str(error)):
            return " ".join(str(error).split())
        raise
    for group, axis in (SFT_AXES if info.settings["method"] == "sft" else AXES).items():
        run.define_metric(axis)
        run.define_metric(f"{group}/*", step_metric=axis)
    if info.changes:
        run.summary["changes"] = info.changes
    return None


def next_step() -> int:
    """The first step that wandb lacks."""
    return _open_run().step


def log(metrics: dict[str, float], tables: dict[str, Path]) -> None:
    """Send a step, and a table from each file of samples."""
    import wandb

    run = _open_run()
    step = int(metrics["step"])
    for name, path in tables.items():
        if rows := table_rows(path, step):
            for row in (row for row in rows if "images" in row):
                row["images"] = [wandb.Image(str(image)) for image in row["images"]]
            table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
            try:
                run.log({name: table}, step, commit=False)
            except wandb.Error as error:  # a table needs the server at once, whereas metrics can wait for it
                wandb.termwarn(f"The table {name} of step {step} was not sent: {error}")
    run.log({key: value for key, value in metrics.items() if key != "step"}, step, commit=True)


def finish(exit_code: int) -> None:
    import wandb

    _open_run().finish(exit_code=exit_code)
    wandb.teardown()


def _open_run() -> Any:
    """The run that `start` opened. A worker that replaces a dead one has none."""
    import wandb

    if wandb.run is None:
        raise ChildProcessError("its process ended")
    return wandb.run
