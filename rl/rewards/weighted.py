"""A run's rewards, and their weighted sum."""

import asyncio
import logging
import math
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Self

from lockstep.rl.errors import UserError
from lockstep.rl.event_loop import BackgroundLoop
from lockstep.rl.pool import Pool
from lockstep.rl.rewards.columns import check_columns
from lockstep.rl.rewards.failures import in_reward
from lockstep.rl.rewards.forms import Form
from lockstep.rl.rewards.scoring import Scorer, score_with
from lockstep.rl.rewards.specs import Reward, expand, logged_names
from lockstep.rl.rewards.trl import RunLength
from lockstep.rl.samples import Row, Sample, Scored

log = logging.getLogger(__name__)

type Scores = Mapping[str, Scored]  # of one sample, by the rewards' names

ENVIRONMENT = "environment"
ONLY_LOGGED_FAILED = (
    "The reward %s failed. Its weight is 0, so the run goes on, and only the sample files will show its later "
    "failures.\n%s"
)


class Rewards:
    """Scores with any number of rewards. Some take each sample as it ends, and others a group once it is whole."""

    def __init__(
        self, given: Sequence[Reward], weights: Sequence[float], pool: Pool, settings: Mapping[str, Any]
    ) -> None:
        rewards = [reward for entry in given for reward in expand(entry)]
        names = logged_names(rewards)
        if weights and len(weights) != len(rewards):
            listed = ", ".join(names) or "there is none"
            raise UserError(f"--reward-weights needs one weight for each reward ({listed}), and has {len(weights)}.")
        self._pool = pool
        self._rewards = dict(zip(names, rewards, strict=True))
        self._weights = dict(zip(names, weights or [1.0] * len(names), strict=True))
        self._scorers = {name: Scorer(one, pool, settings, f"The reward {name}") for name, one in self._rewards.items()}
        self._length = RunLength()
        self._is_of_environment = False
        self._is_behind_agent = False
        self._warned_of: set[str] = set()

    @classmethod
    def of_environment(cls, pool: Pool) -> Self:
        """Return the rewards of a run whose environment scores its own episodes."""
        rewards = cls((), (), pool, {})
        rewards._weights = {ENVIRONMENT: 1.0}
        rewards._is_of_environment = True
        return rewards

    def leave_to_agent(self) -> None:
        """Say that an agent scores its own episodes, and these rewards only those for which it returns None."""
        self._is_behind_agent = True

    @property
    def names(self) -> list[str]:
        return list(self._weights)

    @property
    def has_weight(self) -> bool:
        """Whether any reward counts. Otherwise every sample's is 0."""
        return self._is_behind_agent or any(self._weights.values())

    @property
    def specs_with_labels(self) -> list[str]:
        """The built-in rewards that compare with the label."""
        return [str(self._rewards[name]) for name, scorer in self._scorers.items() if scorer.needs_label]

    def source(self) -> bytes:
        return b"\0".join(scorer.source() for scorer in self._scorers.values())

    def imported_sources(self) -> bytes:
        return b"\0".join(scorer.imported_sources() for scorer in self._scorers.values())

    def set_length(self, num_steps: int, steps_per_epoch: float) -> None:
        """Say how long the run is, for TRL's `trainer_state`."""
        self._length = RunLength(max(1, num_steps), steps_per_epoch)

    def check_columns(self, rows: Sequence[Row], data: str) -> None:
        """Refuse the rows of the data set `data` if they lack a column that a reward needs."""
        for name, scorer in self._scorers.items():
            _wait_for(check_columns(scorer, name, rows, data, self._length))

    async def score_sample(self, sample: Sample, environment: Any) -> Scores:
        """Call the rewards of single samples."""
        pending = {name: scorer.submit(sample) for name, scorer in self._scorers.items() if not scorer.takes_groups}
        if self._is_of_environment:
            pending[ENVIRONMENT] = score_with(environment.reward, sample, self._pool)
        results = await asyncio.gather(*map(asyncio.wrap_future, pending.values()))
        return dict(zip(pending, results, strict=True))

    async def score_group(self, samples: Sequence[Sample]) -> list[Scores]:
        """Call the rewards of groups, on one prompt's samples."""
        scorers = {name: scorer for name, scorer in self._scorers.items() if scorer.takes_groups and samples}
        results = await asyncio.gather(*(scorer.score_group(samples, self._length) for scorer in scorers.values()))
        by_name = dict(zip(scorers, results, strict=True))
        return [{name: group[index] for name, group in by_name.items()} for index in range(len(samples))]

    def score_now(self, samples: Sequence[Sample], environment: Any) -> list[Scored]:
        """Score samples as one group with every reward, and wait for that."""

        async def score() -> list[Scored]:
            singly = await asyncio.gather(*(self.score_sample(sample, environment) for sample in samples))
            jointly = await self.score_group(samples)
            return [self.total(one, {**a, **b}) for one, a, b in zip(samples, singly, jointly, strict=True)]

        return _wait_for(score())

    def total(self, sample: Sample, scores: Scores) -> Scored:
        """Sum the scores that a sample has so far. It fails if a reward that has a weight failed on it."""
        if list(self._weights.values()) == [1] and scores:
            (only,) = scores.values()
            return replace(only, sample=sample)  # the reward had its own view of it
        scores = {name: scores[name] for name in self._weights if name in scores}
        scored = self._logged(sample, scores)
        failed = [name for name, one in scores.items() if one.failure is not None and self._weights[name]]
        if not failed:
            return replace(scored, reward=self._sum(scores))
        name = min(failed, key=lambda name: scores[name].unreachable)  # an outage excuses no other failure
        failure = f"{in_reward(name)}{scores[name].failure}"
        return replace(scored, parts={}, failure=failure, unreachable=scores[name].unreachable)

    def _sum(self, scores: Scores) -> float | None:
        """None leaves out a reward for TRL, and from any other reward it leaves out the sample."""
        counted = {name: one.reward for name, one in scores.items() if self._weights[name]}
        terms = [self._weights[name] * reward for name, reward in counted.items() if reward is not None]
        declined = [name for name, reward in counted.items() if reward is None]
        if declined and (not terms or any(self._scorers[name].form is not Form.TRL for name in declined)):
            return None
        return math.fsum(terms)

    def _logged(self, sample: Sample, scores: Scores) -> Scored:
        """Return the sample with all that its rewards log, each under its own name, and with no reward yet."""
        parts: dict[str, float] = {}
        metrics: dict[str, float] = {}
        extras: dict[str, Any] = {}
        for name, one in scores.items():
            if one.reward is not None:
                metrics[name] = one.reward
            parts |= {f"{name}/{key}": value for key, value in one.parts.items()}
            metrics |= {f"{name}/{key}": value for key, value in one.metrics.items()}
            extras |= {f"{name}/{key}": value for key, value in one.extras.items()}
            if one.failure is not None and not self._weights[name]:
                extras[f"{name}/failure"] = one.failure
                self._warn_once(name, one.failure)
        return Scored(sample, None, parts, metrics=metrics, extras=extras)

    def _warn_once(self, name: str, failure: str) -> None:
        if name not in self._warned_of:
            self._warned_of.add(name)
            log.warning(ONLY_LOGGED_FAILED, name, failure)


def _wait_for[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on another thread, since this one may have an event loop already, as in a notebook."""
    with closing(BackgroundLoop()) as loop:
        return loop.run(coroutine)
