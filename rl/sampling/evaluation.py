"""Scoring the sampler's present adapter on the held-out prompts."""

from collections.abc import Callable
from pathlib import Path
from threading import Event

from lockstep.rl.config import Config
from lockstep.rl.protocols import Sampler
from lockstep.rl.rewards.failures import report_failures
from lockstep.rl.run.metrics import Metrics, eval_metrics
from lockstep.rl.run.sample_files import write_evaluation
from lockstep.rl.samples import Sampling
from lockstep.rl.sampling.episodes import Rollout
from lockstep.rl.task.task import Task


def evaluate(
    config: Config, task: Task, sampler: Sampler, step: int, announce: Callable[[str], None], stop: Event | None = None
) -> Metrics:
    """The seeds do not depend on the step, so a score moves only when the adapter does."""
    assert config.out is not None
    temperature = config.temperature if config.eval_temperature is None else config.eval_temperature
    sampling = Sampling(config.max_new_tokens, temperature, task.chat.stop_tokens, config.eval_top_p, config.eval_top_k)
    metrics: Metrics = {}
    for name, prompts in task.eval_prompts.items():
        announce(f"evaluating {name}")
        rollout = Rollout(task, prompts, config.eval_samples_per_prompt, sampling, (config.seed, "eval", name), step)
        rollout.sample(sampler, stop)
        groups = rollout.groups()
        write_evaluation(Path(config.out), step, name, groups)
        report_failures(
            [one for group in groups for one in group], config.reward_max_failures, f"the evaluation {name}"
        )
        metrics |= eval_metrics(step, name, groups, config.eval_pass_reward)
    return metrics
