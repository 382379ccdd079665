"""The algorithm: prompts -> sample -> reward -> advantages -> train -> sync -> save, evaluate, log."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from lockstep.rl.algorithms.table import groups_to_train, has_variance, learning_rate, to_examples
from lockstep.rl.config import Config
from lockstep.rl.errors import RunError, WorkerLost
from lockstep.rl.exactness import choose_checked
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.run_checkpoint import Position
from lockstep.rl.interrupts import uninterrupted
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.protocols import Sampler, Trainer, TrainerState
from lockstep.rl.rewards.failures import report_failures
from lockstep.rl.run.folder import RunFolder
from lockstep.rl.run.metrics import Metrics, Stopwatch, rollout_metrics, speculation_metrics, train_metrics
from lockstep.rl.run.sample_files import write_samples
from lockstep.rl.run.saver import Saver
from lockstep.rl.sampling.prefetch import Producer
from lockstep.rl.sync.service import gather_adapter
from lockstep.rl.task.task import Task
from lockstep.rl.verify.perplexity import measure_perplexity, text_tokens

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
    expects_english: bool = True  # the demo's model knows only digits

    def __post_init__(self) -> None:
        self.position: Position = self.folder.position  # of the last step that the trainer has taken
        self.unlogged: Metrics | None = self.folder.unlogged  # that step's metrics, until its evaluation is done
        self.first_metrics: Metrics = {}  # for the run's first row
        self.is_updating = False
        self.producer = Producer(self.config, self.task, self.sampler, self.position)
        self.saver = Saver(self.folder, self.export_state)

    def run(self) -> None:
        with self.producer, self.saver:
            self.restore()
            try:
                if self.unlogged is not None or (self.position.step == 0 and self.task.eval_prompts):
                    self.conclude()
                while self.position.step < self.config.steps:
                    started = time.monotonic()
                    self.step(self.position.step + 1)
                    self.save_if_due(time.monotonic() - started)
                    self.conclude()
            except WorkerLost:
                raise
            except (KeyboardInterrupt, Exception):
                self.save_before_stopping()
                raise

    def step(self, step: int) -> None:
        """Step N samples under weight version N - 1, less its staleness, and publishes version N."""
        config = self.config
        timed = Stopwatch(self.announce)
        self.announce("sampling")
        batch = self.producer.take(step)
        timed.times |= batch.times
        with timed("reward"):
            groups = batch.groups()
        examples = to_examples(groups, config)
        write_samples(self.folder.path, step, groups, examples)  # before anything fails, so that errors can point there
        report_failures([one for group in groups for one in group], config.reward_max_failures, f"step {step}")
        age = step - 1 - batch.version
        if age:
            examples = choose_checked(examples, config.stale_check_share, (config.seed, step))
        num_skipped = batch.position.data - self.position.data - len(groups)
        metrics = rollout_metrics(step, groups, len(groups_to_train(groups, config)), num_skipped)
        metrics |= speculation_metrics([rollout.drafts for rollout in batch.rollouts])
        if not any(map(has_variance, groups)):
            log.warning(NO_VARIANCE, step, metrics["rollout/raw_reward"], 100 * metrics["rollout/truncated_ratio"])

        lr = learning_rate(config, step)
        with uninterrupted(), timed("train"):
            self.is_updating = True
            try:
                stats = self.trainer.train(examples, lr, age, config.max_staleness)
            except Exception:  # the trainer has undone the step; only an interrupt leaves that unknown
                self.is_updating = False
                raise
            self.position = batch.position
            self.unlogged = self.first_metrics | metrics | train_metrics(step, stats, lr, examples)
            self.is_updating = False
        with timed("update_weights"):
            self.publish(step)
        num_gpus = config.rollout.replicas * config.rollout.tp
        self.unlogged |= timed.metrics(groups, num_gpus, self.trainer.peak_memory(), self.sampler.peak_memory())

    def save_if_due(self, step_seconds: float) -> None:
        """An evaluation may take any time, so the step is saved before one."""
        is_kept = self.is_due(self.config.save_every)
        will_evaluate = bool(self.task.eval_prompts) and self.is_due(self.config.eval_every)
        if is_kept or will_evaluate or self.saver.is_overdue(step_seconds):
            self.announce("saving")
            self.saver.save(self.position, self.unlogged, is_temporary=not is_kept)

    def conclude(self) -> None:
        """Evaluate and log the last step."""
        step = self.position.step
        scores = self.producer.evaluate(self.announce) if step == 0 or self.is_due(self.config.eval_every) else {}
        with uninterrupted():
            row = {"step": step, **self.first_metrics, **(self.unlogged or {}), **scores}
            self.folder.write_metrics(row)
            self.unlogged = None
            self.first_metrics = {}
            self.report(row)
        if step == 0 or self.is_due(self.config.save_every):
            self.folder.write_report()

    def save_before_stopping(self) -> None:
        """A failure here must not hide what stopped the run."""
        if self.is_updating:
            return
        self.announce("saving")
        try:
            self.saver.save(self.position, self.unlogged)
        except (RunError, OSError) as error:
            log.warning("Step %d was not saved: %s", self.position.step, error)

    def restore(self) -> None:
        """Give both sides the last checkpoint's adapter, or the one to start from."""
        saved = self.folder.saved
        state = saved.trainer if saved else TrainerState(FlatTensors.of(self.task.first_adapter(), torch.float32))
        state = replace(state, earlier=state.earlier[: self.config.max_staleness])
        to_megatron = self.task.model.names.to_megatron
        if self.config.loss.kl_coef and self.task.given:
            self.trainer.load_reference(FlatTensors.of(self.task.first_adapter(), torch.bfloat16).renamed(to_megatron))
        self.trainer.load_state(state.renamed(to_megatron))
        self.log_perplexity()
        for age in range(len(state.earlier), 0, -1):
            self.producer.publish(self.earlier_adapter(state, age))
            self.producer.order_steps()
        self.publish(self.position.step)

    def earlier_adapter(self, state: TrainerState, age: int) -> AdapterUpdate:
        """The MTP head's pairs are the present ones if the run did not draft with them then."""
        tensors = state.masters.tensors() | state.earlier[age - 1].tensors()
        served = {name: tensors[name].bfloat16() for name in self.served_adapter().shapes()}
        return AdapterUpdate.of(self.position.step - age, FlatTensors.of(served, torch.bfloat16))

    def log_perplexity(self) -> None:
        """The bitwise check shows that the two sides agree. This shows that the model they agree on can read."""
        chat = self.task.chat
        tokens = text_tokens(chat, self.task.model.geometry.max_positions)
        perplexity = measure_perplexity(chat, tokens, self.trainer.score_text(tokens))
        log.info("Perplexity on the built-in text: %s.", perplexity)
        if perplexity.problem and self.expects_english:
            log.warning("%s Unless its weights are random, run `lockstep verify`.", perplexity.problem)
        if self.position.step == 0:
            self.first_metrics = {"base/perplexity": perplexity.per_token}

    def publish(self, version: int) -> None:
        self.producer.publish(gather_adapter(self.trainer, self.task.model.names, self.served_adapter(), version))

    def served_adapter(self) -> AdapterSpec:
        return self.task.adapter.served(self.config.rollout.speculate > 0)

    def export_state(self) -> TrainerState:
        state = self.trainer.export_state().renamed(self.task.model.names.to_serving)
        return replace(state, earlier=self.producer.adapters_before(self.position.step))

    def is_due(self, every: int) -> bool:
        return self.position.step == self.config.steps or (every > 0 and self.position.step % every == 0)
