"""The algorithm: prompts -> sample -> reward -> advantages -> train -> sync -> log, evaluate, save."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from rl.algorithms import groups_to_train, has_variance, learning_rate, to_examples
from rl.collect import Rollout
from rl.config import Config
from rl.evaluation import evaluate
from rl.rewards.failures import report_failures
from rl.run.checkpoints import Position
from rl.run.folder import RunFolder
from rl.run.metrics import Metrics, Stopwatch, rollout_metrics, train_metrics
from rl.run.sample_files import write_samples
from rl.samples import Group, Sampling
from rl.sync.bundle import Bundle
from rl.sync.service import WeightSync
from rl.task import Task
from rl.workers import Sampler, Trainer, TrainerState

log = logging.getLogger(__name__)

NO_VARIANCE = (
    "In step %d no group's rewards differ, so it teaches nothing. The mean reward is %.3g and %.0f%% of the responses "
    "were cut off. `lockstep check` tries the reward on a label."
)


@dataclass(frozen=True)
class Loop:
    config: Config
    task: Task
    folder: RunFolder
    trainer: Trainer
    sampler: Sampler
    report: Callable[[Metrics], None]  # to wandb and the terminal
    announce: Callable[[str], None]  # what is going on now

    def run(self) -> None:
        config, position = self.config, self.restore()
        if position.step == 0 and self.task.eval_prompts:
            self.log(0, self.evaluate(0))
        while position.step < config.steps:
            position, metrics = self.step(position)
            if self.is_due(position.step, config.eval_every):
                metrics |= self.evaluate(position.step)
            self.log(position.step, metrics)
            if self.is_due(position.step, config.save_every):
                self.announce("saving")
                self.folder.save(position, self.trainer.export_state().renamed(self.task.model.names.to_serving))

    def step(self, last: Position) -> tuple[Position, Metrics]:
        """Step N samples under weight version N - 1 and publishes version N."""
        config, step, timed = self.config, last.step + 1, Stopwatch(self.announce)
        groups, data_position = self.collect(last, timed)
        examples, lr = to_examples(groups, config), learning_rate(config, step)
        write_samples(self.folder.path, step, groups, examples)  # before anything fails, so that errors can point there
        report_failures([one for group in groups for one in group], config.reward_max_failures, f"step {step}")
        with timed("train"):
            stats = self.trainer.train(examples, lr)
        with timed("update_weights"):
            self.publish(step)

        num_skipped = data_position - last.data - len(groups)
        metrics = rollout_metrics(step, groups, len(groups_to_train(groups, config)), num_skipped)
        metrics |= train_metrics(step, stats, lr)
        metrics |= timed.metrics(groups, self.trainer.peak_memory(), self.sampler.peak_memory())
        if not any(map(has_variance, groups)):
            log.warning(NO_VARIANCE, step, metrics["rollout/raw_reward"], 100 * metrics["rollout/truncated_ratio"])
        return Position(step, data_position), metrics

    def collect(self, last: Position, timed: Stopwatch) -> tuple[list[Group], int]:
        """The step's groups and the data position after them. Only dynamic sampling needs a second round."""
        config, task, groups, position = self.config, self.task, list[Group](), last.data
        sampling = Sampling(config.max_new_tokens, config.temperature, task.chat.stop_tokens)
        for _ in range(config.max_sampling_rounds):
            prompts, position = task.prompts.take(position, config.prompts_per_step, config.seed)
            stream = config.seed, last.step + 1
            rollout = Rollout(task, prompts, config.samples_per_prompt, sampling, stream, last.step, len(groups))
            with timed("rollout"):
                rollout.sample(self.sampler)
            with timed("reward"):
                groups += rollout.groups()
            if len(groups_to_train(groups, config)) == config.prompts_per_step:
                break
        return groups, position

    def evaluate(self, step: int) -> Metrics:
        return evaluate(self.config, self.task, self.sampler, step, self.announce)

    def restore(self) -> Position:
        """Give both sides the last checkpoint's adapter, or the one to start from."""
        if self.folder.saved:
            state = self.folder.saved.trainer
        else:
            state = TrainerState(Bundle.of(self.task.start or self.task.adapter.fresh(self.config.seed), torch.float32))
        self.trainer.load_state(state.renamed(self.task.model.names.to_megatron))
        self.publish(self.folder.position.step)
        return self.folder.position

    def publish(self, version: int) -> None:
        WeightSync(self.task.model.names, self.task.adapter, self.trainer, self.sampler).publish(version)

    def log(self, step: int, metrics: Metrics) -> None:
        row = {"step": step, **metrics}
        self.folder.write_metrics(row)
        self.report(row)

    def is_due(self, step: int, every: int) -> bool:
        return step == self.config.steps or (every > 0 and step % every == 0)
