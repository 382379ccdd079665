"""One episode: the model's turns, with the environment's answers between them."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from lockstep.rl.chat.stop_strings import finish_reason
from lockstep.rl.errors import SyncError, UserError
from lockstep.rl.pool import CallFailed
from lockstep.rl.protocols import Completion, Request, Sampler, SamplingParams
from lockstep.rl.rewards.failures import IN_A_STEP
from lockstep.rl.rewards.results import Result
from lockstep.rl.rewards.weighted import Scores
from lockstep.rl.samples import Messages, Prompt, Sample, Scored, Span
from lockstep.rl.task.environment import Environment, take_step
from lockstep.rl.task.task import Task


@dataclass(eq=False)
class Episode:
    sample: Sample  # so far
    environment: Environment | None
    group: int
    completions: list[Completion] = field(default_factory=list)  # one for each of the model's turns
    failure: str | None = None  # why the environment or the agent failed
    is_paused: bool = False  # partial rollouts have more of its response to draw
    scores: Scores = field(default_factory=dict)  # from the rewards of single samples, once it has ended
    scored: Scored | None = None  # their total; the rewards of groups join it once the group is whole
    result: Result | None = None  # an agent's own reward, which takes the place of the run's rewards
    num_repeated_calls: int = 0  # these two are as in `Rollout`
    num_prefilled_again: int = 0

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
        columns=prompt.row.columns,
        placed_images=prompt.images,
    )


async def play(episode: Episode, task: Task, sampler: Sampler, params: SamplingParams) -> Episode:
    """Sample one turn or, with an environment, all of the episode's."""
    if episode.environment is None:
        await _sample_turn(episode, task, sampler, params)
        return episode
    try:
        return await _play_turns(episode, task, sampler, params)
    finally:
        sampler.end_episode(episode.sample.seed)


async def _play_turns(episode: Episode, task: Task, sampler: Sampler, params: SamplingParams) -> Episode:
    """Sample turns until the environment ends the episode, or it runs out of tokens or turns."""
    num_earlier = 0  # tokens, up to the end of the last reply
    while True:
        num_prompt_tokens = len(episode.sample.prompt_tokens) + len(episode.sample.response_tokens)
        await _sample_turn(episode, task, sampler, params)
        completion = episode.completions[-1]
        episode.num_prefilled_again += completion.num_prefilled_again(num_earlier, num_prompt_tokens)
        num_earlier = num_prompt_tokens + len(completion.tokens)
        if episode.sample.truncated:
            return episode

        try:
            step = task.pool.submit(take_step, episode.environment, episode.sample.for_users())
            episode.environment, messages = await asyncio.wrap_future(step)
        except CallFailed as failure:
            episode.failure = f"{IN_A_STEP}{failure}"
            return episode
        if not messages:
            return episode

        try:
            observation = task.chat.observation(messages, after=episode.sample.response_tokens[-1])
        except UserError as error:
            raise UserError(f"{episode.sample.source}: the environment's answer cannot be shown. {error}") from None
        is_out_of_tokens = len(episode.sample.response_tokens) + len(observation) >= params.max_new_tokens
        if is_out_of_tokens or len(episode.completions) >= task.config.max_turns:
            episode.sample = replace(episode.sample, truncated=True)
            return episode
        episode.append(observation, [0.0] * len(observation), messages, is_sampled=False)
        images = episode.sample.placed_images + task.chat.place_images(messages)
        episode.sample = replace(episode.sample, placed_images=images)


async def play_span(episode: Episode, task: Task, sampler: Sampler, params: SamplingParams, limit: Span) -> Episode:
    """Draw at most the tokens of `limit` for a paused episode of one turn. Any other episode stays as it is."""
    if not episode.is_paused:
        return episode
    num_drawn = len(episode.sample.response_tokens)
    num_left = params.max_new_tokens - num_drawn
    span_params = replace(params, max_new_tokens=min(limit.num_tokens, num_left))
    completion = await _complete(episode, sampler, span_params, limit.weight_version, num_drawn)
    span = replace(limit, num_tokens=len(completion.tokens))
    append_spans(episode, completion.tokens.tolist(), completion.logprobs.tolist(), [span], task, params)
    return episode


def append_spans(
    episode: Episode,
    tokens: Sequence[int],
    logprobs: Sequence[float],
    spans: Sequence[Span],
    task: Task,
    params: SamplingParams,
) -> None:
    """Add to a response of one turn, and end it at a stop or the length limit. A step's spans become one."""
    episode.append(tokens, logprobs, turns=(), is_sampled=True)
    sample = episode.sample
    joined = list(sample.spans)
    for span in spans:
        num_earlier = joined.pop().num_tokens if joined and joined[-1].step == span.step else 0
        joined.append(replace(span, num_tokens=num_earlier + span.num_tokens))
    has_stopped = finish_reason(sample.response_tokens, params, task.chat.codec.decode) != "length"
    episode.is_paused = not has_stopped and len(sample.response_tokens) < params.max_new_tokens
    episode.sample = replace(sample, spans=tuple(joined))
    if not episode.is_paused:
        text = task.chat.decode(list(sample.response_tokens))
        episode.sample = replace(episode.sample, response=text, truncated=not has_stopped)


async def _sample_turn(episode: Episode, task: Task, sampler: Sampler, params: SamplingParams) -> None:
    sample = episode.sample
    turn_params = replace(params, max_new_tokens=params.max_new_tokens - len(sample.response_tokens))
    completion = await _complete(episode, sampler, turn_params, sample.weight_version, num_drawn=0)
    tokens = completion.tokens.tolist()
    text = task.chat.decode(tokens)
    episode.sample = replace(sample, response=text, truncated=completion.finish_reason == "length")
    episode.append(tokens, completion.logprobs.tolist(), [{"role": "assistant", "content": text}], is_sampled=True)


async def _complete(
    episode: Episode, sampler: Sampler, params: SamplingParams, weight_version: int, num_drawn: int
) -> Completion:
    """Draw what follows the response so far. A stop string may begin in the `num_drawn` tokens that this turn has."""
    sample = episode.sample
    request = Request(
        prompt_tokens=np.array(sample.prompt_tokens + sample.response_tokens),
        params=params,
        seed=sample.seed,
        group=episode.group,
        num_response_tokens=num_drawn,
        images=sample.placed_images,
        episode=sample.seed if episode.environment else None,
    )
    completion = await sampler.sample(request)
    if completion.weight_version != weight_version:
        raise SyncError(f"A sample came from adapter version {completion.weight_version}, not {weight_version}.")
    episode.completions.append(completion)
    return completion
