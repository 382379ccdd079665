"""One `lockstep train`, from its settings to its last checkpoint."""

import logging
from contextlib import ExitStack
from pathlib import Path

from launch import demo
from launch.cluster import ray_cluster
from rl.config import Config
from rl.errors import WorkerLost
from rl.layouts import split_of
from rl.loop import Loop
from rl.model.weights import ModelSpec
from rl.report import REPORT
from rl.run.folder import ADAPTER, RunFolder
from rl.run.metrics import Metrics
from rl.run.progress import ProgressLine
from rl.run.status import locked
from rl.run.tracking import wandb_record
from rl.task import Task, UserCode, open_task

log = logging.getLogger(__name__)


def run_job(config: Config, code: UserCode | None = None) -> RunFolder:
    assert config.out is not None
    out, is_demo = Path(config.out), config.model is None
    with ExitStack() as held:
        task = None if is_demo else held.enter_context(open_task(config, code))  # bad input leaves no folder behind
        held.enter_context(locked(out))
        if task is None:
            log.info(demo.INTRODUCTION)
            config = demo.prepare(config)
            task = held.enter_context(open_task(config, code))
        folder = RunFolder(config, task.model, task.adapter, task.digests())
        log.info("Run folder: %s", out)
        held.callback(folder.write_report)  # also when the run stops on an error, to look at the samples
        if folder.position.step >= config.steps and folder.unlogged is None:
            log.info("The run is already at step %d. A larger --steps extends it.", folder.position.step)
            with wandb_record(config, folder.identity.wandb_id, folder.rewind()):
                pass  # a kill just after the last save may have left the adapter and the record behind
        else:
            _train_on_ray(folder.config, task, folder)
        _summarize(folder, task)
    if is_demo:
        log.info(demo.NEXT_STEP)
    return folder


def _train_on_ray(config: Config, task: Task, folder: RunFolder) -> None:
    log.info(
        "%s, %d layers; LoRA on %d modules, %s parameters.",
        *(task.model.geometry.family.architecture, task.model.geometry.num_layers, len(task.adapter.modules)),
        f"{task.adapter.num_parameters:,}",
    )
    log.info("%s", task.prompts.survey())
    if folder.saved:
        log.info("Resuming after step %d.", folder.position.step)
    with wandb_record(config, folder.identity.wandb_id, folder.rewind()) as record, ray_cluster():
        from launch.workers import start_workers  # Ray reads its settings on import

        spec = ModelSpec(task.model.folder, task.adapter, config.weights, split_of(config))
        furthest = max((row["step"] for row in folder.history()), default=-1)
        with (
            start_workers(config, spec, task.context) as workers,
            ProgressLine(folder.position.step, config.steps) as progress,
        ):

            def report(metrics: Metrics) -> None:
                nonlocal furthest
                if metrics["step"] > furthest:  # the steps since a checkpoint come again after a lost trainer
                    furthest, workers.site.num_lost = metrics["step"], 0
                    record(metrics)
                progress.show(metrics)

            while True:
                try:
                    return Loop(config, task, folder, workers.trainer, workers.sampler, report, progress.announce).run()
                except WorkerLost as error:
                    workers.trainer.crew.replace(error)
                    folder.rewind()
                    log.info("Going on after step %d, the last checkpoint.", folder.position.step)


def _summarize(folder: RunFolder, task: Task) -> None:
    history = folder.history()
    for name in (f"eval/{name}" for name in task.eval_prompts):
        if scores := [row[name] for row in history if name in row]:
            log.info("%s went from %.3f to %.3f.", name, scores[0], scores[-1])
    key = "train/train_rollout_logprob_max_diff"
    if differences := [row[key] for row in history if key in row]:
        log.info("Largest trainer-sampler logprob difference in %d steps: %g.", len(differences), max(differences))
    log.info("Curves and samples: %s", folder.path / REPORT)
    log.info("Adapter, in PEFT's format: %s", folder.path / ADAPTER)
