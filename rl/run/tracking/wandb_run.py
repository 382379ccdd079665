"""The calls to wandb. Only the writer imports this."""

import os
import re
import signal

import wandb

from lockstep.rl.run.tracking.messages import Request
from lockstep.rl.run.tracking.tables import Schedule, table_rows

AXES = {"train": "train/step", "rollout": "rollout/step", "perf": "rollout/step", "eval": "eval/step"}


class WandbRun:
    def __init__(self, request: Request, parent: int) -> None:
        names = request.settings["wandb"]
        is_online = request.mode == "online"
        self.run = wandb.init(
            id=request.run_id,
            name=request.folder.name,
            project=names.get("project") or "lockstep",
            entity=names.get("entity"),
            mode=request.mode,
            dir=request.folder,
            config=request.settings,
            allow_val_change=True,
            resume="allow" if is_online else None,
            save_code=False,  # a script or its diff may hold a reward's key
            settings=wandb.Settings(
                console="off",
                quiet=True,
                silent=not is_online,
                init_timeout=request.timeout,
                program=request.command[0],
                x_stats_pid=parent,
                stop_fn=lambda: os.kill(parent, signal.SIGINT),  # the Stop button on the run's page
            ),
        )
        for group, axis in AXES.items():
            self.run.define_metric(axis)
            self.run.define_metric(f"{group}/*", step_metric=axis)
        if request.changes:
            self.run.summary["changes"] = request.changes
        self.first_missing = self.run.step
        self.schedule = Schedule(request.folder, request.settings["steps"])

    def log(self, metrics: dict[str, float]) -> None:
        """Sends a step and the tables that are due, unless wandb has that step already."""
        step = int(metrics["step"])
        files = self.schedule.due(metrics)
        if step < self.first_missing:
            return
        for name, path in files.items():
            if rows := table_rows(path, step):
                table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
                try:
                    self.run.log({name: table}, step, commit=False)
                except wandb.Error as error:  # a table needs the server now, whereas metrics can wait for it
                    wandb.termwarn(f"The table {name} of step {step} was not sent: {error}")
        self.run.log({key: value for key, value in metrics.items() if key != "step"}, step, commit=True)

    def finish(self, exit_code: int) -> None:
        self.run.finish(exit_code=exit_code)
        wandb.teardown()


def is_mistake(error: Exception) -> bool:
    """Whether the user must put something right. wandb reports a refused key as any other failure to communicate."""
    is_refused = re.search(r"returned error 40[13]\b", str(error)) is not None
    return is_refused or isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)
