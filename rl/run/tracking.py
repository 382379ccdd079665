"""The run's record in wandb."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rl.config import Config, to_table
from rl.errors import UserError
from rl.run.metrics import Metrics

AXES = {"train": "train/step", "rollout": "rollout/step", "perf": "rollout/step", "eval": "eval/step"}
TIMEOUT = 90.0


@contextmanager
def wandb_record(config: Config, run_id: str, history: Sequence[Metrics]) -> Iterator[Callable[[Metrics], None]]:
    """Yields a function that logs one step.

    A kill loses what wandb had not yet written, so the steps that it lacks are first sent again from `history`.
    Offline that is all of them: each start makes a new file of the same run, and the newest one is whole.
    """
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    assert config.out is not None
    mode = config.wandb.mode or ("online" if config.wandb.project else "offline")
    try:
        run = wandb.init(
            id=run_id,
            name=Path(config.out).name,
            project=config.wandb.project or "lockstep",
            entity=config.wandb.entity,
            mode=mode,
            dir=config.out,
            config=to_table(config),
            allow_val_change=True,
            resume="allow" if mode == "online" else None,
            settings=wandb.Settings(
                console="off", quiet=True, silent=mode != "online", init_timeout=TIMEOUT, finish_timeout=TIMEOUT
            ),
        )
    except wandb.Error as error:
        wandb.teardown()
        advice = " Run `wandb login`, or pass --wandb.mode offline." if mode == "online" else ""
        raise UserError(f"wandb did not start: {error}{advice}") from None
    for group, axis in AXES.items():
        run.define_metric(axis)
        run.define_metric(f"{group}/*", step_metric=axis)
    first_missing = run.step

    def log(metrics: Metrics) -> None:
        if metrics["step"] >= first_missing:
            run.log({key: value for key, value in metrics.items() if key != "step"}, int(metrics["step"]), commit=True)

    exit_code = 1
    try:
        for metrics in history:
            log(metrics)
        yield log
        exit_code = 0
    finally:
        run.finish(exit_code)
        wandb.teardown()
