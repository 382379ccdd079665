"""From a step's scored groups to the data that the policy is trained on."""

from bisect import bisect_left
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import accumulate, chain

import numpy as np

from lockstep.rl.algorithms.table import Algorithm, algorithm_of
from lockstep.rl.config import AlgorithmConfig
from lockstep.rl.datum import Datum
from lockstep.rl.samples import Group, Sample


@dataclass(frozen=True)
class Batch:
    data: list[Datum]  # one for each sample, or each branch of an agent's. Those not trained on are still checked.
    owners: list[int]  # for each datum, the index of its sample
    advantages: list[float | None]  # None for a sample that was left out, or whose group was dropped
    minibatches: list[list[int]]  # for each optimizer step, the indices of the data that have a gradient
    num_dropped_groups: int

    @property
    def trained(self) -> list[int]:
        """The indices of the data that count in the loss, with or without a gradient."""
        return [index for index, owner in enumerate(self.owners) if self.advantages[owner] is not None]

    @property
    def names(self) -> list[str]:
        """What messages call each datum."""
        branches = [index - bisect_left(self.owners, owner) for index, owner in enumerate(self.owners)]
        return [
            f"sample {owner}, branch {branch}" if branch else f"sample {owner}"
            for owner, branch in zip(self.owners, branches, strict=True)
        ]


def has_variance(group: Group) -> bool:
    return len({scored.reward for scored in group} - {None}) > 1


def groups_to_train(groups: Sequence[Group], config: AlgorithmConfig) -> list[int]:
    """Return the indices of the groups to train on. Dynamic sampling passes over those whose rewards are all equal."""
    keeps_all = not algorithm_of(config).dynamic_sampling
    indices = [index for index, group in enumerate(groups) if keeps_all or has_variance(group)]
    return indices[: config.prompts_per_step]


def make_batch(
    groups: Sequence[Group],
    config: AlgorithmConfig,
    max_new_tokens: int,
    step: int = 1,
    algorithm: Algorithm | None = None,
) -> Batch:
    """Compute the advantages, and deal the groups out to the step's minibatches in turn.

    By default the algorithm is the table's row.
    """
    algorithm = algorithm or algorithm_of(config)
    samples = [scored.sample for group in groups for scored in group]
    group_starts = list(accumulate(map(len, groups), initial=0))
    trained_groups = groups_to_train(groups, config)

    advantages: dict[int, float] = {}  # by the sample's index
    members: list[list[int]] = [[] for _ in range(config.updates_per_step)]  # of each minibatch
    for turn, group_index in enumerate(trained_groups):
        numbered = enumerate(groups[group_index], group_starts[group_index])
        rewards = {index: scored.reward for index, scored in numbered if scored.reward is not None}
        if rewards:
            advantages.update(zip(rewards, algorithm.advantages(list(rewards.values())), strict=True))
            members[turn % config.updates_per_step] += [index for index in rewards if samples[index].response_tokens]
    while len(members) > 1 and not members[-1]:
        members.pop()

    weights: dict[int, float] = {}
    for indices in members:
        lengths = [samples[index].num_sampled_tokens for index in indices]
        weights.update(zip(indices, algorithm.token_weights(lengths, max_new_tokens), strict=True))

    data = []
    owners = []
    for index, scored in enumerate(chain(*groups)):
        for datum in to_data(scored.sample, step, advantages.get(index, 0.0), weights.get(index, 0.0)):
            datum.rewards = float(scored.reward or 0)
            data.append(datum)
            owners.append(index)
    has_gradient = {i for i in advantages if algorithm.teacher_coef or algorithm.loss.has_gradient(advantages[i])}
    return Batch(
        data=data,
        owners=owners,
        advantages=[advantages.get(index) for index in range(len(samples))],
        minibatches=[_data_of(has_gradient.intersection(indices), owners) for indices in members],
        num_dropped_groups=len(groups) - len(trained_groups),
    )


def to_data(sample: Sample, step: int, advantage: float = 0.0, weight: float = 0.0) -> list[Datum]:
    """Return a datum for each branch of a sample. Each sampled token is scored in exactly one."""
    if not sample.response_tokens:
        return []
    branches = [
        Datum(
            branch.prompt_tokens,
            branch.response_tokens,
            mask=branch.loss_mask,
            images=sample.placed_images,
            sampled_logprobs=branch.logprobs,
            advantages=float(advantage),
            weights=weight,
        )
        for branch in sample.branches
    ]
    return [to_datum(sample, step, advantage, weight), *branches]


def to_datum(sample: Sample, step: int, advantage: float = 0.0, weight: float = 0.0) -> Datum:
    """Return a sample as this step gives it to the trainer. The tokens of earlier steps are not checked again."""
    datum = Datum(
        sample.prompt_tokens,
        sample.response_tokens,
        mask=sample.loss_mask or None,
        images=sample.placed_images,
        sampled_logprobs=sample.logprobs,
        advantages=float(advantage),
        weights=weight,
    )
    if num_earlier := sample.num_tokens_before(step):
        datum.already_checked = np.arange(len(sample.response_tokens)) < num_earlier
    return datum


def _data_of(samples: Set[int], owners: Sequence[int]) -> list[int]:
    return [index for index, owner in enumerate(owners) if owner in samples]
