"""The groups in flight: how many may start, which must end now, and which a step takes."""

from collections.abc import Sequence
from dataclasses import dataclass

from lockstep.rl.algorithms.batch import has_variance
from lockstep.rl.algorithms.table import algorithm_of
from lockstep.rl.config import AlgorithmConfig
from lockstep.rl.sampling.episodes import Episode
from lockstep.rl.sampling.rollout import as_group


@dataclass(frozen=True, eq=False)
class QueuedGroup:
    data_position: int  # from which the stream of prompts gave its prompt
    first_step: int
    episodes: Sequence[Episode]

    @property
    def is_whole(self) -> bool:
        return all(episode.scored for episode in self.episodes)


class GroupQueue:
    """Holds the groups in the order of their starts. Each one is taken within `max_wait_steps` steps of its start."""

    def __init__(self, config: AlgorithmConfig, groups: Sequence[QueuedGroup]) -> None:
        self.groups = list(groups)
        self._config = config
        self._drops_equal_rewards = algorithm_of(config).dynamic_sampling
        self._capacity = (1 + config.max_wait_steps) * config.prompts_per_step

    def num_to_start(self, step: int) -> int:
        """Return how many groups a round starts: all that can still be trained on in time."""
        room = self._capacity - len(self._candidates())
        return max(0, min(room, self._num_tries_left(step)))

    def due(self, step: int) -> list[QueuedGroup]:
        """Return the oldest groups, as many as this step must train on so that no group waits too long.

        Among groups of one age, the whole ones come first.
        """
        per_step = self._config.prompts_per_step
        candidates = sorted(self._candidates(), key=lambda group: (group.first_step, not group.is_whole))
        num_due = 0
        for count, group in enumerate(candidates, 1):
            num_later_steps = group.first_step + self._config.max_wait_steps - step
            num_due = max(num_due, count - per_step * num_later_steps)
        return candidates[: min(num_due, per_step)]  # more are due only after a resume with other settings

    def is_ready(self, step: int) -> bool:
        """Whether the step can train: on enough groups or, once dynamic sampling has tried enough, on fewer."""
        per_step = self._config.prompts_per_step
        are_whole = [group.is_whole for group in self._candidates()]
        has_enough = sum(are_whole) >= per_step
        has_tried_enough = all(are_whole) and not self._num_tries_left(step)
        return (has_enough or has_tried_enough) and all(group.is_whole for group in self.due(step))

    def take(self) -> list[QueuedGroup]:
        """Remove and return the oldest whole groups to train on, with all that dynamic sampling drops."""
        candidates = self._candidates()
        trained = [group for group in candidates if group.is_whole][: self._config.prompts_per_step]
        waiting = set(candidates) - set(trained)
        taken = [group for group in self.groups if group not in waiting]
        self.groups = [group for group in self.groups if group in waiting]
        return taken

    def _num_tries_left(self, step: int) -> int:
        """Return how many more groups dynamic sampling lets this step start. Without it, there is no limit."""
        if not self._drops_equal_rewards:
            return self._capacity
        num_started = sum(group.first_step == step for group in self.groups)
        return self._config.max_sampling_rounds * self._config.prompts_per_step - num_started

    def _candidates(self) -> list[QueuedGroup]:
        """Return the groups that may yet be trained on."""
        return [group for group in self.groups if not self._is_dropped(group)]

    def _is_dropped(self, group: QueuedGroup) -> bool:
        return self._drops_equal_rewards and group.is_whole and not has_variance(as_group(group.episodes))
