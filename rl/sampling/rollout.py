"""From prompts to scored groups. Each episode moves at its own pace, so rewards and tools run beside sampling."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import batched

from lockstep.rl.policy import Policy
from lockstep.rl.protocols import SamplingParams
from lockstep.rl.rewards.failures import has_timed_out, limit_time_outs, penalize_failures
from lockstep.rl.samples import Prompt, Rollout, Scored
from lockstep.rl.sampling.episodes import Episode, blank_sample, play, score
from lockstep.rl.seeds import derive_seed
from lockstep.rl.task.task import Task


@dataclass(frozen=True)
class RolloutPlan:
    """What to sample. A seed comes from `seed_stream`, the group's index and the sample's index in its group."""

    prompts: Sequence[Prompt]
    group_size: int
    params: SamplingParams
    weight_version: int
    seed_stream: tuple[int | str, ...]
    first_group: int = 0


async def roll_out(
    policy: Policy, task: Task, plan: RolloutPlan, on_sampled: Callable[[], None] | None = None
) -> Rollout:
    """Play and score a group of episodes for each prompt. The first error cancels all the others."""
    episodes = _new_episodes(task, plan)
    timed_out: list[Scored] = []

    async def score_when_played(playing: Awaitable[Episode]) -> Scored:
        scored = await score(await playing, task)
        if has_timed_out(scored):
            timed_out.append(scored)
            limit_time_outs(timed_out, len(episodes), task.config.reward_max_failures)
        return scored

    try:
        async with asyncio.TaskGroup() as tasks:
            async with policy.serving(plan.weight_version) as sampler:
                started_at = time.perf_counter()
                playing = [tasks.create_task(play(episode, task, sampler, plan.params)) for episode in episodes]
                scoring = [tasks.create_task(score_when_played(one)) for one in playing]
                await asyncio.wait(playing)
            sampled_at = time.perf_counter()  # the sampler is free while the last rewards are worked out
            if on_sampled:
                on_sampled()
    except BaseExceptionGroup as errors:
        raise errors.exceptions[0] from None

    groups = batched((one.result() for one in scoring), plan.group_size)
    drafted = [turn for episode in episodes for turn in episode.completions if turn.num_verifications]
    return Rollout(
        groups=[penalize_failures(group) for group in groups],
        sampling_seconds=sampled_at - started_at,
        reward_seconds=time.perf_counter() - sampled_at,
        num_verifications=sum(turn.num_verifications for turn in drafted),
        num_verified_tokens=sum(len(turn.tokens) - 1 - turn.num_retractions for turn in drafted),
    )


def _new_episodes(task: Task, plan: RolloutPlan) -> list[Episode]:
    episodes = []
    for group, prompt in enumerate(plan.prompts, plan.first_group):
        for index in range(plan.group_size):
            seed = derive_seed(*plan.seed_stream, group, index)
            episodes.append(Episode(blank_sample(prompt, seed, plan.weight_version), task.environment, group))
    return episodes
