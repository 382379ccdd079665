"""The algorithm: prompts -> sample -> reward -> advantages -> train -> sync -> log, evaluate, save."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from rl.collect import collect
from rl.config import Config
from rl.losses import group_advantages
from rl.run.checkpoints import Position
from rl.run.folder import RunFolder
from rl.run.metrics import Metrics, Stopwatch, eval_metrics, rollout_metrics, train_metrics
from rl.samples import Example, Sampling
from rl.sync.bundle import Bundle
from rl.sync.service import WeightSync
from rl.task import Task
from rl.workers import Sampler, Trainer, TrainerState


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
        config, task, step, timed = self.config, self.task, last.step + 1, Stopwatch(self.announce)
        group_size = config.samples_per_prompt
        sampling = Sampling(config.max_new_tokens, config.temperature, task.chat.stop_tokens)

        prompts, data_position = task.prompts.take(last.data, config.prompts_per_step, config.seed)
        with timed("rollout"):
            samples = collect(self.sampler, task.chat, prompts, group_size, sampling, (config.seed, step), last.step)
        with timed("reward"):
            scored = task.score(samples)
        self.folder.write_samples(step, scored)  # before training, so that an error can point into them
        advantages = group_advantages([one.reward for one in scored], group_size)
        examples = [
            Example(sample.prompt_tokens, sample.response_tokens, sample.logprobs, advantage)
            for sample, advantage in zip(samples, advantages, strict=True)
        ]
        with timed("train"):
            stats = self.trainer.train(examples, config.lr)
        with timed("update_weights"):
            self.publish(step)

        metrics = rollout_metrics(step, scored, group_size, num_skipped=data_position - last.data - len(prompts))
        metrics |= train_metrics(step, stats, config.lr)
        metrics |= timed.metrics(scored, self.trainer.peak_memory(), self.sampler.peak_memory())
        return Position(step, data_position), metrics

    def evaluate(self, step: int) -> Metrics:
        """The seeds do not depend on the step, so a score moves only when the adapter does."""
        config, task, metrics = self.config, self.task, dict[str, float]()
        temperature = config.temperature if config.eval_temperature is None else config.eval_temperature
        sampling = Sampling(
            config.max_new_tokens, temperature, task.chat.stop_tokens, config.eval_top_p, config.eval_top_k
        )
        for name, prompts in task.eval_prompts.items():
            self.announce(f"evaluating {name}")
            stream = config.seed, "eval", name
            samples = collect(self.sampler, task.chat, prompts, config.eval_samples_per_prompt, sampling, stream, step)
            scored = task.score(samples)
            self.folder.write_samples(step, scored, evaluation=name)
            metrics |= eval_metrics(step, name, scored)
        return metrics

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
