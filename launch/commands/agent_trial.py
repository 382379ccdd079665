"""Runs the agent for one episode against made-up replies, for `lockstep check`."""

from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from lockstep.launch.commands.trials import WRONG
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.endpoint.answers import ends_in_thinking
from lockstep.rl.event_loop import BackgroundLoop
from lockstep.rl.protocols import Completion, FinishReason, OnTokens, Request, SamplingParams
from lockstep.rl.samples import Prompt
from lockstep.rl.sampling.episodes import Episode, blank_sample
from lockstep.rl.sampling.rollout import players_of
from lockstep.rl.task.task import Task


@dataclass(frozen=True)
class AgentTrial:
    name: str
    num_calls: int
    num_branches: int
    reward: float | None  # None leaves it to --reward
    failure: str | None
    has_overrun: bool
    max_new_tokens: int

    @property
    def problems(self) -> list[str]:
        """An agent that only runs out of turns or tokens on these replies would not stop a run."""
        is_fine = self.failure is None or self.has_overrun
        return [] if is_fine else [f"The agent failed when the model's every reply was {WRONG!r}.\n{self.failure}"]

    def __str__(self) -> str:
        outcome = "no reward of its own" if self.reward is None else f"reward {self.reward:g}"
        if self.failure:
            last_line = self.failure.splitlines()[-1]
            outcome = f"out of turns or tokens, with {last_line:.200}" if self.has_overrun else "failed"
        return (
            f"{self.name}\n"
            f"if every reply is {WRONG!r}: calls {self.num_calls}, branches {self.num_branches}, {outcome}\n"
            f"all replies and tool results of a conversation must fit in --max-new-tokens {self.max_new_tokens:,}"
        )


def try_agent(task: Task, prompt: Prompt) -> tuple[AgentTrial, Prompt]:
    """Return how the episode went, and the prompt as the agent sent it."""
    config = task.config
    params = SamplingParams(config.max_new_tokens, config.temperature, task.chat.stop_tokens, stop=config.stop)
    episode = Episode(blank_sample(prompt, config.seed, weight_version=0), environment=None, group=0)

    async def play() -> None:
        async with players_of([episode], task, params) as (player,):
            await player(_MadeUpReplies(task.chat))  # type: ignore[arg-type]

    with closing(BackgroundLoop()) as loop:
        loop.run(play())
    sample = episode.sample
    trial = AgentTrial(
        name=str(config.agent),
        num_calls=len(episode.completions),
        num_branches=bool(episode.completions) + len(sample.branches),
        reward=episode.result.reward if episode.result else None,
        failure=episode.failure,
        has_overrun=sample.trace is not None and sample.trace.has_overrun,
        max_new_tokens=config.max_new_tokens,
    )
    return trial, replace(prompt, rendered=sample.rendered_prompt, tokens=sample.prompt_tokens)


@dataclass(frozen=True)
class _MadeUpReplies:
    """Stands in for the sampler."""

    chat: ChatFormat

    async def sample(self, request: Request, on_tokens: OnTokens | None = None) -> Completion:
        is_thinking = ends_in_thinking(self.chat, request.prompt_tokens)
        whole = self.chat.encode(f"</think>\n\n{WRONG}" if is_thinking else WRONG) + self.chat.stop_tokens[-1:]
        tokens = np.array(whole[: request.params.max_new_tokens])
        reason: FinishReason = "stop_token" if len(tokens) == len(whole) else "length"
        return Completion(tokens, np.full(len(tokens), -1, np.float32), weight_version=0, finish_reason=reason)

    def end_episode(self, episode: int) -> None:
        pass
