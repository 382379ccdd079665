"""One `lockstep train` or `lockstep sft`, from its settings to its last checkpoint."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lockstep.launch.cluster.connect import check_own_gpus
from lockstep.launch.demo import task as demo
from lockstep.launch.jobs import Job, open_job
from lockstep.launch.start import open_policy, running_workers
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.config import Config
from lockstep.rl.datum import Datum
from lockstep.rl.errors import WorkerLost
from lockstep.rl.interrupts import before_forced_exit
from lockstep.rl.policy import Policy
from lockstep.rl.run.callbacks import Callback, load_callbacks
from lockstep.rl.run.folder import RunFolder
from lockstep.rl.run.metrics import Metrics
from lockstep.rl.run.progress import ProgressLine
from lockstep.rl.run.resume import refuse_other_epochs, with_stored_settings
from lockstep.rl.run.state import RunState
from lockstep.rl.run.status import Status, locked, recording_status, write_status
from lockstep.rl.run.summary import log_summary
from lockstep.rl.run.tracking import wandb_record
from lockstep.rl.task.task import UserCode
from lockstep.rl.verify.perplexity import measure_perplexity, text_tokens

log = logging.getLogger(__name__)


def run_job(config: Config, code: UserCode | None = None) -> RunFolder:
    assert config.out is not None
    out = Path(config.out)
    is_demo = config.model is None
    config = with_stored_settings(config)
    callbacks = load_callbacks(code.callbacks if code and code.callbacks else config.callbacks)
    with ExitStack() as held:
        if is_demo:
            log.info(demo.INTRODUCTION)
            config = demo.on_a_usable_device(config)
            check_own_gpus(config)
            held.enter_context(locked(out))
            job = held.enter_context(open_job(demo.prepare(config), code))
        else:
            check_own_gpus(config)
            job = held.enter_context(open_job(config, code))  # first, so that bad input leaves no folder behind
            held.enter_context(locked(out))
        model = job.task.policy_model
        folder = RunFolder(job.task.config, model.checkpoint, model.adapter, job.digests(), job.criteria())
        if config.epochs and folder.saved:
            refuse_other_epochs(folder.saved, folder.config, folder.digests)
        log.info("Run folder: %s", out)
        with _reporting(folder):
            if folder.is_finished:
                log.info("The run is already at step %d. More --steps or --epochs extend it.", folder.position.step)
                with wandb_record(folder.config, folder.identity.wandb_id, folder.rewind()):
                    pass  # a kill just after the last save may have left the adapter and the record behind
            else:
                _train_on_ray(job, folder, callbacks, expects_english=not demo.is_demo_model(model.checkpoint.folder))
        log_summary(folder)
    if is_demo:
        log.info(demo.NEXT_STEP)
    return folder


@contextmanager
def _reporting(folder: RunFolder) -> Iterator[None]:
    """Record how the run ends, in its status and its report."""

    def report_interruption() -> None:
        write_status(folder.path, Status("interrupted"))
        folder.write_report()

    try:
        with before_forced_exit(report_interruption), recording_status(folder.path):
            yield
    finally:
        folder.write_report()


def _train_on_ray(job: Job, folder: RunFolder, callbacks: Sequence[Callback], expects_english: bool) -> None:
    config = folder.config
    model = job.task.policy_model
    geometry = model.checkpoint.geometry
    log.info(
        "%s, %d layers; LoRA on %d modules, %s parameters.",
        geometry.family.architecture,
        geometry.num_layers,
        len(model.adapter.modules),
        f"{model.adapter.num_parameters:,}",
    )
    log.info("%s", job.survey())
    if config.has_teacher:
        log.info("Teacher: %s", model.teacher)
    if folder.saved:
        log.info("Resuming after step %d.", folder.position.step)
    history = folder.rewind()
    folder.write_report()  # or the last one would go on saying that the run has ended
    with (
        wandb_record(config, folder.identity.wandb_id, history) as record,
        running_workers(config, model, job.workload, with_sampler=job.rewarded is not None) as workers,
        open_policy(workers, model, config, config.max_staleness) as policy,
        ProgressLine(folder.position.step, config.steps, shown=job.shown_metrics) as progress,
    ):
        assert workers.trainer is not None
        furthest_step = max((row["step"] for row in history), default=-1)

        def report(metrics: Metrics) -> None:
            nonlocal furthest_step
            if metrics["step"] > furthest_step:  # the steps since a checkpoint come again after a lost trainer
                furthest_step = metrics["step"]
                workers.reservation.num_lost = 0
                record(metrics)
            progress.show(metrics)

        while True:
            try:
                with RunState(folder, policy, report, progress.announce, callbacks) as run:
                    perplexity = _log_perplexity(policy, job.task.chat, expects_english)
                    if run.position.step == 0:
                        run.first_metrics = {"base/perplexity": perplexity}
                    job.train(policy, run, config)
                return
            except WorkerLost:
                with policy.trainers_turn():
                    workers.trainer.replace_if_lost()
                folder.rewind()
                log.info("Going on after step %d, the last checkpoint.", folder.position.step)


def _log_perplexity(policy: Policy, chat: ChatFormat, expects_english: bool) -> float:
    """Log whether the model can read. The bitwise check shows only that the two sides agree."""
    tokens = text_tokens(chat, policy.model.checkpoint.geometry.max_positions)
    (logprobs,) = policy.logprobs([Datum(tokens[:1], tokens[1:])], temperature=1.0)
    perplexity = measure_perplexity(chat, tokens, logprobs.tolist())
    log.info("Perplexity on the built-in text: %s.", perplexity)
    if perplexity.problem and expects_english:
        log.warning("%s Unless its weights are random, run `lockstep verify`.", perplexity.problem)
    return perplexity.per_token
