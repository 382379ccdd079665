"""Samples the steps of partial rollouts, in rounds.

A round fills the queue with new groups, and draws one span of every unfinished response. A decode step costs much the
same for a few requests as for dozens, so several steps that share one round also share the wait for its longest span.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from lockstep.rl.config import AlgorithmConfig
from lockstep.rl.formats.backlog import Backlog
from lockstep.rl.formats.run_checkpoint import Position
from lockstep.rl.policy import Policy
from lockstep.rl.protocols import SamplingParams
from lockstep.rl.samples import PartialStep, Rollout, Span
from lockstep.rl.sampling.episodes import Episode, play_span
from lockstep.rl.sampling.partial.queue import GroupQueue, QueuedGroup
from lockstep.rl.sampling.partial.resume import restore_groups, to_waiting
from lockstep.rl.sampling.rollout import Player, RolloutPlan, as_group, new_episodes, play_and_score
from lockstep.rl.sampling.scoring import BatchScorer
from lockstep.rl.task.task import Task

# A span's tokens over the mean length. A paused response is prefilled and checked again, and its group keeps a place in
# the queue, so only those far out in the tail are worth pausing.
SPAN_FACTOR = 6


class PartialRollouts:
    """Keeps the groups in flight from one step to the next. Steps must be sampled one at a time, in order."""

    def __init__(
        self,
        policy: Policy,
        task: Task,
        config: AlgorithmConfig,
        params: SamplingParams,
        seed: int,
        start: Position,
        on_sampled: Callable[[], None] | None,
    ) -> None:
        self._policy = policy
        self._task = task
        self._config = config
        self._params = params
        self._seed = seed
        self._on_sampled = on_sampled
        self._data_position = start.data
        self._mean_length: float | None = None  # of the last step's batch
        groups = []
        if start.backlog:
            groups = restore_groups(start.backlog, task, params, config.samples_per_prompt, seed)
            self._mean_length = start.backlog.mean_length if start.backlog.params == params else None
        self._queue = GroupQueue(config, groups)

    async def sample_step(self, step: int, weight_version: int) -> tuple[Rollout, Position]:
        """Sample rounds until the step can train. Return its rollout, and the run's position after it."""
        limit = Span(step, weight_version, self._span_tokens())
        costs = await self._score_restored(limit)
        num_rounds = 0
        num_started_groups = 0
        num_resumed_tokens = 0
        while not self._queue.is_ready(step):
            num_rounds += 1
            num_resumed_tokens += self._num_paused_tokens()
            due = self._queue.due(step)  # first, since any of the new groups may turn out whole
            for _ in range(self._queue.num_to_start(step)):
                self._start_group(step, weight_version, index=num_started_groups)
                num_started_groups += 1
            costs += await self._sample_round(limit, due)

        groups = [as_group(group.episodes) for group in self._queue.take()]
        self._mean_length = fmean(scored.sample.num_sampled_tokens for group in groups for scored in group)
        partial_step = PartialStep(
            step=step,
            weight_version=weight_version,
            waiting=[episode.sample for episode in self._episodes()],
            waiting_scored=[episode.scored for episode in self._episodes() if episode.scored],
            num_waiting_groups=len(self._queue.groups),
            num_started_groups=num_started_groups,
            num_rounds=num_rounds,
            span_tokens=limit.num_tokens,
            num_resumed_tokens=num_resumed_tokens,
        )
        backlog = Backlog(self._params, self._mean_length, tuple(map(to_waiting, self._queue.groups)))
        return replace(costs, groups=groups, partial=partial_step), Position(step, self._data_position, backlog)

    def _span_tokens(self) -> int:
        """Return the most tokens that a response draws in a round. While no length is known, none is paused."""
        longest = self._params.max_new_tokens
        automatic = math.ceil(SPAN_FACTOR * self._mean_length) if self._mean_length else longest
        return min(self._config.span_tokens or automatic, longest)

    def _start_group(self, step: int, weight_version: int, index: int) -> None:
        """Queue the next prompt. Its seeds are those that a whole step gives the group of this index."""
        prompts, next_position = self._task.prompts.take(self._data_position, 1, self._seed)
        plan = RolloutPlan(
            prompts=prompts,
            group_size=self._config.samples_per_prompt,
            params=self._params,
            weight_version=weight_version,
            seed_stream=(self._seed, step),
            first_group=index,
        )
        episodes = [replace(episode, is_paused=True) for episode in new_episodes(self._task, plan)]
        self._queue.groups.append(QueuedGroup(self._data_position, step, episodes))
        self._data_position = next_position

    async def _sample_round(self, limit: Span, due: Sequence[QueuedGroup]) -> Rollout:
        """Draw a span of every paused response. Those of the groups that are due go on to their ends."""
        to_the_end = replace(limit, num_tokens=self._params.max_new_tokens)
        players: list[Player] = []
        for index, group in enumerate(group for group in self._queue.groups if not group.is_whole):
            for episode in group.episodes:
                if episode.is_paused:
                    episode.group = index  # consecutive numbers share the groups evenly among the replicas
                    players.append(self._player(episode, to_the_end if group in due else limit))
        return await self._play(players, limit.weight_version)

    async def _score_restored(self, limit: Span) -> Rollout:
        """Score the finished responses that came from a checkpoint."""
        unscored = [episode for episode in self._episodes() if not episode.is_paused and not episode.scored]
        if not unscored:
            return Rollout()
        return await self._play([self._player(episode, limit) for episode in unscored], limit.weight_version)

    def _player(self, episode: Episode, limit: Span) -> Player:
        episode.completions.clear()  # an earlier round has counted them
        return partial(play_span, episode, self._task, params=self._params, limit=limit)

    async def _play(self, players: Sequence[Player], weight_version: int) -> Rollout:
        # In a round of a few responses, one time-out of the reward must not count for more than in a whole step.
        num_samples = max(len(players), self._config.prompts_per_step * self._config.samples_per_prompt)
        groups = [group.episodes for group in self._queue.groups]
        scorer = BatchScorer(self._task.rewards, groups, num_samples, self._task.config.reward_max_failures)
        return await play_and_score(self._policy, players, scorer, weight_version, self._on_sampled)

    def _num_paused_tokens(self) -> int:
        paused = [episode.sample for episode in self._episodes() if episode.is_paused]
        return sum(len(sample.prompt_tokens) + len(sample.response_tokens) for sample in paused)

    def _episodes(self) -> list[Episode]:
        return [episode for group in self._queue.groups for episode in group.episodes]
