"""Tries a task's reward and its environment on made-up responses, for `lockstep check`."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from lockstep.rl.chat.pieces import opens_thinking
from lockstep.rl.images.parts import images_in
from lockstep.rl.samples import Prompt, Sample
from lockstep.rl.sampling.episodes import blank_sample
from lockstep.rl.task.environment import take_step
from lockstep.rl.task.task import Task

log = logging.getLogger(__name__)

WRONG = "I do not know."


@dataclass(frozen=True)
class Trial:
    """What the reward gave for a made-up response."""

    response: str
    reward: float | None
    failure: str | None
    logged: Mapping[str, float]  # each reward of several, before its weight, and what else they log

    def __str__(self) -> str:
        if self.failure:
            outcome = "failed"
        elif self.reward is None:
            outcome = "left out"
        else:
            outcome = f"{self.reward:g}"
        logged = ", ".join(f"{name} {value:g}" for name, value in self.logged.items())
        return f"{outcome} for {self.response!r:.100}" + (f" ({logged})" if logged else "")


def try_task(task: Task, prompt: Prompt) -> tuple[list[Trial], list[str]]:
    """Return what the reward gave, and the failures that would stop a run."""
    trials = _try_reward(task, prompt)
    failed = [trial for trial in trials if trial.failure]
    problems = [f"The reward failed on {trial.response!r:.100}:\n{trial.failure}" for trial in failed[:1]]
    problems += _try_step(task, prompt)
    is_indifferent = len(trials) > 1 and all(trial.reward == trials[-1].reward for trial in trials)
    if is_indifferent and task.rewards.has_weight and not problems:
        log.warning("The reward scores the label as it does a wrong answer. Is that meant?")
    return trials, problems


def _try_reward(task: Task, prompt: Prompt) -> list[Trial]:
    """Score the label as a response, bare and boxed, and then a wrong answer."""
    if not task.rewards.names:
        return []
    label = prompt.row.label[0] if isinstance(prompt.row.label, list) and prompt.row.label else prompt.row.label
    answers = [WRONG] if label is None else [str(label), f"The answer is \\boxed{{{label}}}.", WRONG]
    closing = "</think>\n\n" if opens_thinking(prompt.rendered) else ""
    samples = [_sample(task, prompt, closing + answer) for answer in answers]
    results = task.rewards.score_now(samples, task.environment)
    return [Trial(scored.sample.response, scored.reward, scored.failure, scored.metrics) for scored in results]


def _try_step(task: Task, prompt: Prompt) -> list[str]:
    """Have the environment answer a wrong response, and return the problem if it fails."""
    if not task.environment:
        return []
    step = task.pool.submit(take_step, task.environment, _sample(task, prompt, WRONG))
    if failure := step.exception():
        return [f"The environment's step failed on {WRONG!r}:\n{failure}"]
    _, messages = step.result()
    reason = task.chat.images.why_blind() if images_in(messages) else None
    return [f"The environment answers with an image. {reason}"] if reason else []


def _sample(task: Task, prompt: Prompt, response: str) -> Sample:
    """A sample with this response, as if the model had drawn it."""
    tokens = task.chat.encode(response) + task.chat.stop_tokens[-1:]
    sample = replace(
        blank_sample(prompt, 0, 0).for_users(),
        response=response,
        response_tokens=tokens,
        logprobs=(-1.0,) * len(tokens),
    )
    turns = [{"role": "assistant", "content": response}]
    return replace(sample, turns=turns, loss_mask=(1,) * len(tokens)) if task.environment else sample
