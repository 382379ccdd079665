"""One episode: the model's turns, with the environment's answers between them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lockstep.rl.errors import SyncError
from lockstep.rl.pool import CallFailed
from lockstep.rl.protocols import Completion, Request, Sampler, SamplingParams
from lockstep.rl.rewards.failures import IN_A_STEP
from lockstep.rl.samples import Messages, Prompt, Sample, Scored
from lockstep.rl.task.environment import Environment, take_step
from lockstep.rl.task.task import Task


@dataclass
class Episode:
    sample: Sample  # so far
    environment: Environment | None
    group: int
    completions: list[Completion] = field(default_factory=list)  # one for each of the model's turns
    failure: str | None = None  # why the environment failed

    def append(self, tokens: Sequence[int], logprobs: Sequence[float], turns: Messages, is_sampled: bool) -> None:
        """Add to the response. Tokens are only ever appended: text that was tokenized again could give others."""
        sample = self.sample
        sample = replace(sample, response_tokens=(*sample.response_tokens, *tokens))
        sample = replace(sample, logprobs=(*sample.logprobs, *logprobs))
        if self.environment:
            sample = replace(sample, turns=(*sample.turns, *turns))
            sample = replace(sample, loss_mask=sample.loss_mask + (int(is_sampled),) * len(tokens))
        self.sample = sample


def blank_sample(prompt: Prompt, seed: int, weight_version: int) -> Sample:
    return Sample(
        prompt=prompt.row.prompt,
        rendered_prompt=prompt.rendered,
        response="",
        label=prompt.row.label,
        metadata=prompt.row.metadata,
        truncated=False,
        prompt_tokens=prompt.tokens,
        response_tokens=(),
        logprobs=(),
        weight_version=weight_version,
        seed=seed,
        source=prompt.row.source,
    )


async def play(episode: Episode, task: Task, sampler: Sampler, params: SamplingParams) -> Episode:
    """Sample turns until the environment ends the episode, or it runs out of tokens or turns."""
    while True:
        await _sample_turn(episode, task, sampler, params)
        if episode.environment is None or episode.sample.truncated:
            return episode

        try:
            step = task.pool.submit(take_step, episode.environment, episode.sample)
            episode.environment, messages = await asyncio.wrap_future(step)
        except CallFailed as failure:
            episode.failure = f"{IN_A_STEP}{failure}"
            return episode
        if not messages:
            return episode

        observation = task.chat.observation(messages, after=episode.sample.response_tokens[-1])
        is_out_of_tokens = len(episode.sample.response_tokens) + len(observation) >= params.max_new_tokens
        if is_out_of_tokens or len(episode.completions) >= task.config.max_turns:
            episode.sample = replace(episode.sample, truncated=True)
            return episode
        episode.append(observation, [0.0] * len(observation), messages, is_sampled=False)


async def score(episode: Episode, task: Task) -> Scored:
    if episode.failure is not None:
        return Scored(episode.sample, reward=None, parts={}, failure=episode.failure)
    return await asyncio.wrap_future(task.score(episode.sample, episode.environment))


async def _sample_turn(episode: Episode, task: Task, sampler: Sampler, params: SamplingParams) -> None:
    sample = episode.sample
    request = Request(
        prompt_tokens=np.array(sample.prompt_tokens + sample.response_tokens),
        params=replace(params, max_new_tokens=params.max_new_tokens - len(sample.response_tokens)),
        seed=sample.seed,
        group=episode.group,
    )
    completion = await sampler.sample(request)
    if completion.weight_version != sample.weight_version:
        raise SyncError(f"A sample came from adapter version {completion.weight_version}, not {sample.weight_version}.")

    tokens = completion.tokens.tolist()
    text = task.chat.decode(tokens)
    episode.completions.append(completion)
    episode.sample = replace(sample, response=text, truncated=tokens[-1] not in params.stop_tokens)
    episode.append(tokens, completion.logprobs.tolist(), [{"role": "assistant", "content": text}], is_sampled=True)
