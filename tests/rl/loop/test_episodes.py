"""Multi-turn tasks: their limits, their failures and their pace."""

import asyncio

import pytest

from lockstep.rl.errors import UserError
from lockstep.rl.task.environment import Environment
from tests.rl.loop.common import run_episodes
from tests.rl.loop.environments import Flaky


@pytest.mark.parametrize(("limit", "turns"), [({"max_turns": 2}, 3), ({"max_new_tokens": 25}, 1)])
def test_an_episode_that_runs_out_of_turns_or_tokens_is_truncated(run, tmp_path, limit, turns):
    samples, _ = run_episodes(run, tmp_path, steps=1, **limit)
    assert {(len(one["turns"]), one["truncated"], one["loss_mask"][-1]) for one in samples} == {(turns, True, 1)}


def test_an_environment_that_fails_is_penalised_shown_and_counted_and_too_often_stops_the_run(run, tmp_path, said):
    samples, metrics = run_episodes(run, tmp_path / "lenient", Flaky, steps=1, reward_max_failures=1)
    failed = [sample for sample in samples if sample["seed"] % 3 == 0]
    assert [sample for sample in samples if "failure" in sample] == failed
    assert {sample["reward"] for sample in failed} == {0} and min(sample["advantage"] for sample in failed) < 0
    assert metrics["rollout/reward_failures"] == len(failed) > 0 and "step returned 7" in "".join(said)
    with pytest.raises(UserError, match="--reward-max-failures"):
        run_episodes(run, tmp_path / "strict", Flaky, steps=1, reward_max_failures=0)
    assert not (tmp_path / "strict/checkpoints").exists()


def test_rewards_run_while_other_samples_are_still_drawn(run, tmp_path):
    """One group's episodes go on only once the other group has been scored."""
    mark = tmp_path / "scored"

    class Waiting(Environment):
        async def step(self, sample):
            while sample.prompt.endswith("0") and not mark.exists():
                await asyncio.sleep(0.01)
            return "more" if sample.prompt.endswith("0") and len(sample.turns) == 1 else None

        def reward(self, sample):
            mark.touch()
            return len(sample.turns)

    samples, _ = run_episodes(run, tmp_path / "run", Waiting, steps=1, prompts_per_step=5, reward_timeout=20)
    assert {(sample["prompt"].endswith("0"), sample["reward"]) for sample in samples} == {(True, 3), (False, 1)}
