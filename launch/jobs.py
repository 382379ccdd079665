"""RL and supervised fine-tuning in the one form that `train`, `sft`, `check` and `eval` take."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from lockstep.launch.memory.planner import Workload
from lockstep.launch.settings.resolve import DEMO
from lockstep.rl import loop, sft
from lockstep.rl.config import Config
from lockstep.rl.data.example_survey import ExampleSurvey
from lockstep.rl.data.prompts import Survey
from lockstep.rl.policy import Policy
from lockstep.rl.run import progress
from lockstep.rl.run.best import Criterion
from lockstep.rl.run.metrics import Metrics
from lockstep.rl.run.state import RunState
from lockstep.rl.sampling.evaluation import evaluate
from lockstep.rl.task.supervised import SupervisedTask, open_supervised_task
from lockstep.rl.task.task import Task, UserCode, open_task

type Job = RlJob | SftJob


@dataclass(frozen=True)
class RlJob:
    task: Task

    @property
    def workload(self) -> Workload:
        return Workload.of(self.task.config, self.task.context, self.task.has_images)

    @property
    def rewarded(self) -> Task:
        """The task whose prompts the sampler answers. Without one, no sampler is started."""
        return self.task

    @property
    def evaluates_on_trainer(self) -> bool:
        return self.task.config.has_teacher

    @property
    def shown_metrics(self) -> Mapping[str, str]:
        return progress.SHOWN

    def survey(self) -> Survey:
        return self.task.prompts.survey()

    def digests(self) -> dict[str, str]:
        """Hash the inputs, but for the demo's reward: that is in a file of Lockstep's, which a release may change."""
        digests = self.task.digests()
        if self.task.config.reward == DEMO.reward:
            del digests["reward's file"]
        return digests

    def criteria(self) -> list[Criterion]:
        """Each evaluation's mean reward, if that has a weight, and then its KL to the teacher, if there is one."""
        evaluations = [f"eval/{name}" for name in self.task.eval_prompts]
        criteria = [Criterion(name) for name in evaluations if self.task.rewards.has_weight]
        if self.task.config.has_teacher:
            criteria += [Criterion(f"{name}/teacher_kl", is_lower_better=True) for name in evaluations]
        return criteria

    def train(self, policy: Policy, run: RunState, config: Config) -> None:
        loop.train(policy, self.task, run, config)

    def evaluate(self, policy: Policy, out: Path, announce: Callable[[str], None]) -> Metrics:
        return evaluate(policy, self.task, self.task.config, self.task.config, out, announce)


@dataclass(frozen=True)
class SftJob:
    task: SupervisedTask

    @property
    def workload(self) -> Workload:
        workload = Workload.of(self.task.config, self.task.context, self.task.has_images)
        return replace(workload, step_tokens=math.inf, longest_example=self.task.longest_example)

    @property
    def rewarded(self) -> Task | None:
        return self.task.rewarded

    @property
    def evaluates_on_trainer(self) -> bool:
        return bool(self.task.held_out)

    @property
    def shown_metrics(self) -> Mapping[str, str]:
        return progress.SHOWN_IN_SFT

    def survey(self) -> ExampleSurvey:
        return self.task.examples.survey()

    def digests(self) -> dict[str, str]:
        return self.task.digests()

    def criteria(self) -> list[Criterion]:
        """Each evaluation's mean reward, if there is one, and then its loss."""
        rewards = RlJob(self.rewarded).criteria() if self.rewarded else []
        return rewards + [Criterion(f"eval/{name}/loss", is_lower_better=True) for name in self.task.held_out]

    def train(self, policy: Policy, run: RunState, config: Config) -> None:
        sft.fine_tune(policy, self.task, run, config)

    def evaluate(self, policy: Policy, out: Path, announce: Callable[[str], None]) -> Metrics:
        return sft.evaluate(policy, self.task, out, announce)


@contextmanager
def open_job(config: Config, code: UserCode | None, with_weights: bool = True) -> Iterator[Job]:
    """Open and check the inputs of the method that the settings name."""
    if config.method == "sft":
        with open_supervised_task(config, code, with_weights) as supervised:
            yield SftJob(supervised)
    else:
        with open_task(config, code, with_weights) as task:
            yield RlJob(task)
