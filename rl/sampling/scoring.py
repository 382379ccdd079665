"""Scores episodes as they end: each one at once, and a group together once it is whole."""

from collections.abc import Iterable, Sequence

from lockstep.rl.rewards.failures import has_timed_out, limit_time_outs
from lockstep.rl.rewards.weighted import Rewards
from lockstep.rl.samples import Scored
from lockstep.rl.sampling.episodes import Episode


class BatchScorer:
    """Scores the episodes of these groups. It raises once the rewards time out on too many of `num_samples`."""

    def __init__(
        self, rewards: Rewards, groups: Iterable[Sequence[Episode]], num_samples: int, max_failures: float
    ) -> None:
        self._rewards = rewards
        self._group_of = {episode: group for group in groups for episode in group}
        self._num_samples = num_samples
        self._max_failures = max_failures
        self._timed_out: dict[Episode, Scored] = {}

    async def score(self, episode: Episode) -> None:
        """Score an episode that has ended and, if it is the last of its group, the group."""
        if episode.failure is not None:
            self._record(episode, Scored(episode.sample, reward=None, parts={}, failure=episode.failure))
        elif episode.result:
            self._record(episode, episode.result.of(episode.sample))
        else:
            episode.scores = await self._rewards.score_sample(episode.sample.for_users(), episode.environment)
            self._record(episode, self._rewards.total(episode.sample, episode.scores))
        group = self._group_of[episode]
        if all(member.scored for member in group):
            await self._score_group([member for member in group if member.failure is None and not member.result])

    async def _score_group(self, episodes: Sequence[Episode]) -> None:
        group_scores = await self._rewards.score_group([episode.sample.for_users() for episode in episodes])
        for episode, scores in zip(episodes, group_scores, strict=True):
            self._record(episode, self._rewards.total(episode.sample, {**episode.scores, **scores}))

    def _record(self, episode: Episode, scored: Scored) -> None:
        episode.scored = scored
        if has_timed_out(scored):
            self._timed_out[episode] = scored
            limit_time_outs(list(self._timed_out.values()), self._num_samples, self._max_failures)
