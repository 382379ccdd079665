"""The process that calls wandb. Its arguments are its connection to the run, and the run's process id."""

import os
import re
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

import wandb

from rl.run.tracking.messages import Failure, Request
from rl.run.tracking.tables import COLUMNS, Schedule, table_rows

AXES = {"train": "train/step", "rollout": "rollout/step", "perf": "rollout/step", "eval": "eval/step"}


def main(connection: Connection, parent: int) -> None:
    threading.Thread(target=_exit_with, args=[parent], daemon=True).start()
    try:
        request: Request = connection.recv()
        sys.argv = request.command  # wandb shows it as the run's command
        connection.send(None)
        run = _start(request, parent)
        first_missing, schedule = run.step, Schedule(request.folder, request.settings["steps"])
        connection.send(None)
        while isinstance(metrics := connection.recv(), dict):
            step, files = int(metrics["step"]), schedule.due(metrics)
            if step < first_missing:
                continue
            for name, path in files.items():
                try:
                    run.log({name: wandb.Table(COLUMNS, table_rows(path, step))}, step, commit=False)
                except wandb.Error as error:  # a table needs the server now, whereas metrics can wait for it
                    wandb.termwarn(f"The table {name} of step {step} was not sent: {error}")
            run.log({key: value for key, value in metrics.items() if key != "step"}, step, commit=True)
        run.finish(exit_code=metrics)
        wandb.teardown()
        connection.send(None)
    except Exception as error:
        connection.send(Failure(" ".join(str(error).split()) or type(error).__name__, _is_mistake(error)))
    finally:
        os._exit(0)  # wandb's exit hooks would wait for the server


def _start(request: Request, parent: int) -> wandb.Run:
    names, is_online = request.settings["wandb"], request.mode == "online"
    run = wandb.init(
        id=request.run_id,
        name=request.folder.name,
        project=names.get("project") or "lockstep",
        entity=names.get("entity"),
        mode=request.mode,
        dir=request.folder,
        config=request.settings,
        allow_val_change=True,
        resume="allow" if is_online else None,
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
        run.define_metric(axis)
        run.define_metric(f"{group}/*", step_metric=axis)
    return run


def _is_mistake(error: Exception) -> bool:
    """wandb reports a key that the server refuses as any other failure to communicate."""
    is_refused = re.search(r"returned error 40[13]\b", str(error)) is not None
    return is_refused or isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError)


def _exit_with(parent: int) -> None:
    """wandb's service in turn exits with this process."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])), int(sys.argv[2]))
