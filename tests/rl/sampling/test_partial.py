"""Which groups partial rollouts start, pause and train on. tests/rl/loop/test_partial_rollouts.py has whole runs."""

import random
from collections import Counter
from dataclasses import replace
from functools import cache

import pytest

from lockstep.rl.algorithms.batch import groups_to_train
from lockstep.rl.config import Config
from lockstep.rl.errors import UserError
from lockstep.rl.formats.backlog import read_backlog, write_backlog
from lockstep.rl.rewards.failures import report_failures
from lockstep.rl.samples import Scored
from tests.rl.sampling.scripted import STOP, ScriptedPolicy, sample_steps
from tests.rl.sampling.work import Work, count_work

NUM_STEPS = 12
CONFIG = Config(partial_rollouts=True, prompts_per_step=2, samples_per_prompt=3, max_new_tokens=40)


def long_tailed(seed):
    return 1 + int(random.Random(seed).lognormvariate(1.5, 1.2))


def random_config(seed):
    generator = random.Random(seed)
    return Config(
        seed=seed,
        partial_rollouts=True,
        prompts_per_step=generator.randint(1, 4),
        samples_per_prompt=generator.randint(2, 4),
        max_new_tokens=generator.choice([1, 10, 60]),
        span_tokens=generator.choice([None, None, 1, 5]),
        max_wait_steps=generator.randint(1, 4),
        dynamic_sampling=generator.random() < 0.5,
        max_sampling_rounds=generator.randint(1, 3),
    )


def without_timings(steps):
    return [(rollout.groups, rollout.partial, position) for rollout, position in steps]


@pytest.mark.parametrize("seed", range(30))
def test_every_group_is_drawn_once_and_is_trained_on_whole_and_in_time(seed):
    config = random_config(seed)
    policy = ScriptedPolicy(long_tailed)
    steps = sample_steps(policy, config, NUM_STEPS)
    for step, (rollout, _) in enumerate(steps, 1):
        has_enough = len(groups_to_train(rollout.groups, config)) == config.prompts_per_step
        if config.dynamic_sampling:
            assert has_enough or len(rollout.groups) >= config.max_sampling_rounds * config.prompts_per_step
        else:
            assert len(rollout.groups) == config.prompts_per_step
        assert rollout.partial.num_waiting_groups <= config.max_wait_steps * config.prompts_per_step
        assert all(step - sample.spans[0].step < config.max_wait_steps for sample in rollout.waiting)
        for sample in rollout.samples:
            length = long_tailed(sample.seed)
            drawn_under = [span.weight_version for span in sample.spans for _ in range(span.num_tokens)]
            assert len(sample.response_tokens) == len(drawn_under) == min(length, config.max_new_tokens)
            assert [token - 1 for token in sample.response_tokens[:-1]] == drawn_under[:-1]
            assert sample.truncated == (length > config.max_new_tokens) == (sample.response_tokens[-1] != STOP)
            assert sample.weight_versions == [span.step - 1 for span in sample.spans]
            assert sample.response == f"{len(drawn_under)} tokens"

    last_rollout, last_position = steps[-1]
    samples = [sample for rollout, _ in steps for sample in rollout.samples] + list(last_rollout.waiting)
    sizes = Counter(sample.label for sample in samples)
    assert sizes == dict.fromkeys(range(last_position.data), config.samples_per_prompt)
    assert len({sample.seed for sample in samples}) == len(samples)
    num_drawn = sum(length for requests in policy.rounds for _, length in requests)
    assert num_drawn == sum(len(sample.response_tokens) for sample in samples)


@pytest.mark.parametrize("seed", range(30))
def test_neither_the_order_of_completions_nor_a_resume_changes_a_step(seed, tmp_path):
    config = random_config(seed)
    unbroken = sample_steps(ScriptedPolicy(long_tailed), config, NUM_STEPS)
    first = sample_steps(ScriptedPolicy(long_tailed, order_seed=1), config, last_step=1 + seed % (NUM_STEPS - 1))
    _, position = first[-1]
    write_backlog(tmp_path / "backlog", position.backlog)
    stored = replace(position, backlog=read_backlog(tmp_path / "backlog"))
    assert stored == position
    rest = sample_steps(ScriptedPolicy(long_tailed, order_seed=2), config, NUM_STEPS, start=stored)
    assert without_timings(first + rest) == without_timings(unbroken)


def test_responses_of_about_equal_length_are_never_paused_and_several_steps_share_a_round():
    config = replace(CONFIG, max_wait_steps=2)
    steps = sample_steps(ScriptedPolicy(lambda seed: 20 + seed % 4), config, last_step=6)
    counts = [(rollout.partial.num_rounds, rollout.partial.num_waiting_groups) for rollout, _ in steps]
    assert counts == [(1, 4), (0, 2), (0, 0)] * 2
    assert {len(sample.spans) for rollout, _ in steps for sample in rollout.samples} == {1}


def test_by_default_a_runaway_response_is_paused_and_goes_on_under_a_later_adapter():
    config = replace(CONFIG, max_wait_steps=2, max_new_tokens=1000)
    lengths = iter([5] * 18 + [1000])  # the first response of the second round
    steps = sample_steps(ScriptedPolicy(cache(lambda seed: next(lengths, 5))), config, NUM_STEPS)
    (runaway,) = (sample for rollout, _ in steps for sample in rollout.samples if len(sample.response_tokens) > 5)
    assert [(span.step, span.num_tokens) for span in runaway.spans] == [(4, 30), (6, 970)]


def test_a_group_starts_in_one_round_and_a_rounds_groups_spread_over_the_replicas():
    policy = ScriptedPolicy(long_tailed)
    sample_steps(policy, CONFIG, NUM_STEPS)
    for requests in policy.rounds:
        started = Counter(request.prompt_tokens[0] for request, _ in requests if len(request.prompt_tokens) == 2)
        assert set(started.values()) <= {CONFIG.samples_per_prompt}
        routes = {(request.prompt_tokens[0], request.group) for request, _ in requests}
        assert sorted(group for _, group in routes) == list(range(len({prompt for prompt, _ in routes})))


def test_one_time_out_among_a_few_restored_samples_counts_as_one_of_a_whole_step():
    lengths = iter([1, 30, 30, 30, 30, 30])
    policy = ScriptedPolicy(cache(lambda seed: next(lengths, 1)))
    config = replace(CONFIG, span_tokens=2, max_wait_steps=1)
    ((first, position),) = sample_steps(policy, config, last_step=1)
    finished = next(sample for sample in first.waiting if sample.response)

    def reward(sample):
        return Scored(sample, None, {}, "timed out") if sample.seed == finished.seed else Scored(sample, 1.0, {})

    steps = sample_steps(policy, config, NUM_STEPS, position, reward)
    assert sum(scored.failure is not None for rollout, _ in steps for scored in rollout.scored) == 1
    with pytest.raises(UserError, match="the rest was not waited for"):
        sample_steps(policy, replace(config, reward_max_failures=0.1), NUM_STEPS, position, reward)


def test_on_long_tailed_lengths_a_step_takes_a_quarter_of_the_decode_steps():
    whole = count_work(num_steps=2, max_batch=64, max_wait_steps=0)
    assert whole == Work(decode_steps=4570, resumed_tokens=0, forward_only_tokens=0, staleness=0)
    partial = count_work(num_steps=4, max_batch=256, max_wait_steps=3)
    assert partial.decode_steps == whole.decode_steps / 4
    assert partial.forward_only_tokens < 1 and partial.staleness == 1.5


def test_dynamic_sampling_finishes_the_groups_that_it_started_before_it_gives_up():
    config = replace(CONFIG, dynamic_sampling=True, max_sampling_rounds=2, span_tokens=2)
    lengths = iter([30] * config.samples_per_prompt)  # only the first group is long, and has rewards that differ
    rewards = iter(range(config.samples_per_prompt))
    policy = ScriptedPolicy(cache(lambda seed: next(lengths, 1)))
    ((rollout, position),) = sample_steps(
        policy, config, last_step=1, reward=lambda sample: Scored(sample, 0 if sample.label else next(rewards), {})
    )
    assert groups_to_train(rollout.groups, config) == [0]
    assert position.data == config.max_sampling_rounds * config.prompts_per_step


def test_failures_that_gather_in_one_step_count_among_the_waiting_samples_too():
    steps = sample_steps(ScriptedPolicy(long_tailed), replace(CONFIG, span_tokens=3), NUM_STEPS)
    rollout = max((rollout for rollout, _ in steps), key=lambda rollout: len(rollout.waiting_scored))
    assert [one.sample for one in rollout.waiting_scored] == [sample for sample in rollout.waiting if sample.response]

    def failed(scored):
        return [replace(one, failure="ValueError") for one in scored]

    half_failed = failed(rollout.scored[:3]) + rollout.scored[3:]
    report_failures(half_failed, 0.4, "step 1", rollout.waiting_scored)
    with pytest.raises(UserError, match="more than --reward-max-failures"):
        report_failures(half_failed, 0.4, "step 1", failed(rollout.waiting_scored))
