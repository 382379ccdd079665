"""The algorithm: prompts -> sample -> reward -> advantages -> train -> sync -> log, evaluate, save."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import torch

from rl.algorithms import groups_to_train, has_variance, learning_rate, to_examples
from rl.config import Config
from rl.errors import RunError, UserError, WorkerLost
from rl.exactness import choose_checked
from rl.interrupts import uninterrupted
from rl.producer import Producer
from rl.rewards.failures import report_failures
from rl.run.checkpoints import Position
from rl.run.folder import RunFolder
from rl.run.metrics import Metrics, Stopwatch, rollout_metrics, speculation_metrics, train_metrics
from rl.run.sample_files import write_samples
from rl.sync.bundle import Bundle
from rl.sync.service import gather_adapter
from rl.task import Task
from rl.workers import Sampler, Trainer, TrainerState

log = logging.getLogger(__name__)

NO_VARIANCE = (
    "In step %d no group's rewards differ, so it teaches nothing. The mean reward is %.3g and %.0f%% of the responses "
    "were cut off. `lockstep check` tries the reward on a label."
)


@dataclass
class Loop:
    config: Config
    task: Task
    folder: RunFolder
    trainer: Trainer
    sampler: Sampler
    report: Callable[[Metrics], None]  # to wandb and the terminal
    announce: Callable[[str], None]  # what is going on now

    def __post_init__(self) -> None:
        self.position: Position = self.folder.position  # of the last step that the trainer has taken
        self.unlogged: Metrics | None = self.folder.unlogged  # that step's metrics, until its evaluation is done
        self.is_updating = False

    def run(self) -> None:
        with Producer(self.config, self.task, self.sampler, self.position) as producer:
            self.restore(producer)
            try:
                if self.unlogged is not None or (self.position.step == 0 and self.task.eval_prompts):
                    self.conclude(producer)
                while self.position.step < self.config.steps:
                    self.step(producer, self.position.step + 1)
                    self.conclude(producer)
            except (KeyboardInterrupt, UserError, RunError) as error:
                if not (self.is_updating or isinstance(error, WorkerLost)):  # else the trainer's state is unknown
                    with suppress(WorkerLost):  # the run is ending, so no other trainer is wanted
                        self.save()
                raise

    def step(self, producer: Producer, step: int) -> None:
        """Step N samples under weight version N - 1, less its staleness, and publishes version N."""
        config, timed = self.config, Stopwatch(self.announce)
        self.announce("sampling")
        batch = producer.take(step)
        timed.times |= batch.times
        with timed("reward"):
            groups = batch.groups()
        examples, lr, age = to_examples(groups, config), learning_rate(config, step), step - 1 - batch.version
        write_samples(self.folder.path, step, groups, examples)  # before anything fails, so that errors can point there
        report_failures([one for group in groups for one in group], config.reward_max_failures, f"step {step}")
        if age:
            examples = choose_checked(examples, config.stale_check_share, (config.seed, step))
        num_skipped = batch.position.data - self.position.data - len(groups)
        metrics = rollout_metrics(step, groups, len(groups_to_train(groups, config)), num_skipped)
        metrics |= speculation_metrics([rollout.drafts for rollout in batch.rollouts])
        if not any(map(has_variance, groups)):
            log.warning(NO_VARIANCE, step, metrics["rollout/raw_reward"], 100 * metrics["rollout/truncated_ratio"])

        with uninterrupted():
            self.is_updating = True
            with timed("train"):
                metrics |= train_metrics(step, self.trainer.train(examples, lr, age, config.max_staleness), lr)
            self.position, self.unlogged, self.is_updating = batch.position, metrics, False
        with timed("update_weights"):
            self.publish(producer, step)
        self.unlogged = metrics | timed.metrics(groups, self.trainer.peak_memory(), self.sampler.peak_memory())

    def conclude(self, producer: Producer) -> None:
        """Evaluate, log and save the last step."""
        step = self.position.step
        scores = producer.evaluate(self.announce) if step == 0 or self.is_due(self.config.eval_every) else {}
        with uninterrupted():
            row, self.unlogged = {"step": step, **(self.unlogged or {}), **scores}, None
            self.folder.write_metrics(row)
            self.report(row)
        if self.is_due(self.config.save_every):
            self.save()

    def restore(self, producer: Producer) -> None:
        """Give both sides the last checkpoint's adapter, or the one to start from."""
        if self.folder.saved:
            state = self.folder.saved.trainer
        else:
            state = TrainerState(Bundle.of(self.task.first_adapter(), torch.float32))
        self.trainer.load_state(state.renamed(self.task.model.names.to_megatron))
        self.publish(producer, self.position.step)

    def publish(self, producer: Producer, version: int) -> None:
        served = self.task.adapter.served(self.config.rollout.speculate > 0)
        producer.publish(gather_adapter(self.trainer, self.task.model.names, served, version))

    def save(self) -> None:
        if self.position.step > self.folder.position.step:
            self.announce("saving")
            with uninterrupted():
                state = self.trainer.export_state().renamed(self.task.model.names.to_serving)
                self.folder.save(self.position, state, self.unlogged)

    def is_due(self, every: int) -> bool:
        return self.position.step == self.config.steps or (every > 0 and self.position.step % every == 0)
