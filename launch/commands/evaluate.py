"""One `lockstep eval`: scores a model, with or without an adapter. Only a teacher or SFT's loss needs the trainer."""

import json
import logging
import shutil
from pathlib import Path

from lockstep.launch.cluster.connect import check_own_gpus
from lockstep.launch.jobs import open_job
from lockstep.launch.start import open_policy, running_workers
from lockstep.rl.config import Config, to_toml
from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file
from lockstep.rl.formats.adapter_folder import adapter_origin
from lockstep.rl.run.folder import CONFIG, METRICS
from lockstep.rl.run.metrics import Metrics
from lockstep.rl.run.report import write_report
from lockstep.rl.run.sample_files import EVALUATIONS
from lockstep.rl.run.status import locked
from lockstep.rl.task.task import UserCode

log = logging.getLogger(__name__)

MARK = ".evaluation"  # the folder is one that `lockstep eval` made, and may replace


def run_evaluation(config: Config, code: UserCode | None = None) -> Metrics:
    assert config.out is not None
    out = Path(config.out)
    if out.is_dir() and not (out / MARK).exists() and any(path.name != ".lock" for path in out.iterdir()):
        raise UserError(f"{out} holds something other than an evaluation. Choose another --out.")
    check_own_gpus(config)
    with open_job(config, code) as job, locked(out):
        log.info("Scoring %s with %s.", config.model, _describe_adapter(config.adapter))
        model = job.task.policy_model
        with (
            running_workers(config, model, job.workload, job.evaluates_on_trainer, job.rewarded is not None) as workers,
            open_policy(workers, model, config) as policy,
        ):
            policy.reset()
            (out / MARK).touch()
            shutil.rmtree(out / EVALUATIONS, ignore_errors=True)
            write_file(out / METRICS, "")
            write_file(out / CONFIG, to_toml(job.task.config))
            metrics = job.evaluate(policy, out, _announce)
        write_file(out / METRICS, json.dumps({"step": 0, **metrics}) + "\n")
        scores = {key: value for key, value in metrics.items() if key != "eval/step"}
        for key, value in scores.items():
            log.info("%s  %.4g", key.ljust(max(map(len, scores))), value)
        if config.eval_samples_per_prompt > 1 and job.rewarded and job.rewarded.rewards.has_weight:
            log.info("A pass is a reward of at least %g, the --eval-pass-reward.", config.eval_pass_reward)
        log.info("Samples and scores: %s", write_report(out))
    return scores


def _announce(phase: str) -> None:
    log.info("%s.", phase.capitalize())


def _describe_adapter(folder: str | None) -> str:
    if folder is None:
        return "no adapter"
    origin = adapter_origin(Path(folder))
    return f"the adapter {folder}" + (f", of step {origin.step}" if origin and origin.step else "")
