import random
from copy import deepcopy
from itertools import combinations
from statistics import fmean
from typing import get_args, get_type_hints

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.algorithms.losses import LossInputs, policy_loss
from lockstep.rl.algorithms.table import ALGORITHMS, DECAYS, algorithm_of, learning_rate, to_examples
from lockstep.rl.config import Config, LossConfig
from lockstep.rl.run.metrics import eval_metrics, pass_at, rollout_metrics
from lockstep.trainer.batching import pack
from tests.papers import paper_loss
from tests.samples import scored


def groups_of(*rewards):
    return [[scored(reward) for reward in group] for group in rewards]


def test_every_choice_of_the_settings_has_its_row():
    hints = get_type_hints(Config)
    assert (get_args(hints["algorithm"]), get_args(hints["lr_decay"])) == (tuple(ALGORITHMS), tuple(DECAYS))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(seed=st.integers(0, 1 << 30), budget=st.integers(1, 40))
def test_each_loss_and_gradient_is_the_papers_however_the_samples_are_cut(algorithm, seed, budget):
    """Off-policy, so that the clips bite. The paper's gradient is taken by finite differences."""
    draw = random.Random(seed)
    config = Config(algorithm=algorithm, max_new_tokens=9)
    drift = 1e-3 if algorithm == "gspo" else 0.4
    rewards = [[0.0, 1.0, draw.random()], [0.5] * 3, [draw.random() for _ in range(3)]]
    old = [[[-3 * draw.random() for _ in range(draw.randint(1, 6))] for _ in group] for group in rewards]
    new = [[[value + draw.uniform(-drift, drift) for value in sample] for sample in group] for group in old]
    examples = to_examples([list(map(scored, *pair)) for pair in zip(rewards, old, strict=True)], config)

    leaves = [torch.tensor(sample, dtype=torch.float64, requires_grad=True) for group in new for sample in group]
    total = 0
    for indices in pack(list(map(len, leaves)), budget):
        columns = [(p, e.advantage, e.weight) for e in (examples[i] for i in indices) for p in e.logprobs]
        known = torch.tensor(columns, dtype=torch.float64).T
        lengths = [len(leaves[i]) for i in indices]
        x = LossInputs(torch.cat([leaves[i] for i in indices]), *known, lengths)
        total = total + policy_loss(x, algorithm_of(config).objective).loss
    total.backward()

    def moved(group, sample, token, by):
        values = deepcopy(new)
        values[group][sample][token] += by
        return paper_loss(algorithm, rewards, values, old, 9)

    places = [(g, s, t) for g, group in enumerate(new) for s, sample in enumerate(group) for t in range(len(sample))]
    slopes = [(moved(*place, 1e-8) - moved(*place, -1e-8)) / 2e-8 for place in places]
    assert total.item() == pytest.approx(paper_loss(algorithm, rewards, new, old, 9), abs=1e-12)
    assert torch.cat([leaf.grad for leaf in leaves]).tolist() == pytest.approx(slopes, abs=1e-7)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@given(reward=st.floats(-1e6, 1e6), size=st.integers(2, 16))
def test_equal_rewards_give_exactly_no_advantage(algorithm, reward, size):
    assert ALGORITHMS[algorithm].advantages([reward] * size) == [0.0] * size


def test_a_sample_without_a_reward_is_left_out_of_its_group_and_the_loss_and_is_counted():
    groups = groups_of([1, None, 3], [None, None, 7], [None, None, None])
    examples = to_examples(groups, Config(algorithm="dr_grpo", max_new_tokens=1))
    assert [e.advantage for e in examples] == [-1, 0, 1, 0, 0, 0, 0, 0, 0]
    assert [3 * e.weight for e in examples] == [1, 0, 1, 0, 0, 1, 0, 0, 0]
    metrics = rollout_metrics(1, groups, 3, 0)
    assert (metrics["rollout/raw_reward"], metrics["rollout/reward_failures"]) == (11 / 3, 6)


def test_dynamic_sampling_trains_on_the_first_groups_that_differ():
    groups = groups_of([1, 1], [0, 1], [0, None], [2, 0], [1, 0])
    examples = to_examples(groups, Config(algorithm="dapo", prompts_per_step=2))
    assert [4 * e.weight for e in examples] == [0, 0, 1, 1, 0, 0, 1, 1, 0, 0]
    assert not any(e.weight for e in to_examples(groups[:1], Config(dynamic_sampling=True)))
    assert all(e.weight for e in to_examples(groups[:1], Config(algorithm="dapo", dynamic_sampling=False)))


def test_each_update_has_whole_groups_and_weights_of_its_own():
    examples = to_examples(groups_of(*[[0, 1]] * 3), Config(updates_per_step=2))
    assert [(e.update, e.weight) for e in examples[::2]] == [(0, 0.25), (1, 0.5), (0, 0.25)]


def test_observations_count_in_no_length():
    group = [scored(0, (-1, 0, 0, -1), loss_mask=(1, 0, 0, 1)), scored(1)]
    assert [e.weight for e in to_examples([group], Config())] == [0.25, 0.5]
    assert rollout_metrics(1, [group], 1, 0)["rollout/response_len/mean"] == 1.5


@pytest.mark.parametrize(
    ("algorithm", "loss", "clips"),
    [("dapo", {}, (0.2, 0.28)), ("gspo", {"clip": 0.1}, (0.1, 0.1)), ("grpo", {"clip_high": 0.0}, (0.2, 0.0))],
)
def test_the_settings_override_an_algorithms_clips(algorithm, loss, clips):
    objective = algorithm_of(Config(algorithm=algorithm, loss=LossConfig(**loss))).objective
    assert (objective.clip_low, objective.clip_high) == clips


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [8, 8, 8, 8, 8]),
        ({"warmup_steps": 4}, [2, 4, 6, 8, 8]),
        ({"warmup_steps": 2, "lr_decay": "linear"}, [4, 8, 6, 4, 2]),
        ({"lr_decay": "cosine", "lr_decay_steps": 3, "min_lr": 4}, [8, 7, 5, 4, 4]),
        ({"warmup_steps": 8, "lr_decay": "linear"}, [1, 2, 3, 4, 5]),
    ],
)
def test_warm_up_and_decay(settings, rates):
    assert [learning_rate(Config(lr=8, steps=5, **settings), step) for step in range(1, 6)] == pytest.approx(rates)


@given(passes=st.lists(st.booleans(), min_size=1, max_size=8), data=st.data())
def test_pass_at_k_is_the_mean_over_every_choice_of_k_samples(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert pass_at(k, passes) == pytest.approx(fmean(map(any, combinations(passes, k))))


def test_an_evaluation_reports_pass_at_k_and_its_failures():
    metrics = eval_metrics(0, "t", groups_of([1.2, 0.2, 0.2], [0, None, 0]), pass_reward=1)
    wanted = {"": 0.32, "/pass@1": 1 / 6, "/pass@2": 1 / 3, "/pass@3": 1 / 2, "/reward_failures": 1}
    wanted |= {"/left_out": 1, "/truncated_ratio": 0}
    assert metrics == pytest.approx({"eval/step": 0} | {f"eval/t{key}": value for key, value in wanted.items()})
