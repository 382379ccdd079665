"""Multi-turn tasks on the real trainer and sampler."""

import asyncio
from itertools import groupby

import pytest

from lockstep.rl.errors import UserError
from lockstep.rl.task.environment import Environment
from lockstep.rl.task.task import UserCode, open_task
from tests.runs import contents, read_jsonl

OFTEN = tuple(range(0, 320, 4))  # stop tokens with which a random model ends its turns


class Counting(Environment):
    """Answers until the third turn, in both roles, and some episodes slowly."""

    count = 0

    async def step(self, sample):
        self.count += 1
        await asyncio.sleep(sample.seed % 3 / 50)
        return [f"turn {self.count}", [{"role": "tool", "content": "<|im_end|>"}], None][self.count - 1]

    def reward(self, sample):
        return {"count": self.count, "odd": sum(token % 2 for token in sample.response_tokens)}


def episodes(run, out, environment=Counting, **changes):
    settings = dict(reward="math", steps=2, max_new_tokens=200, eval_data=()) | changes
    run(out, UserCode(environment=environment), OFTEN, **settings)
    return read_jsonl(out / f"samples/step-{settings['steps']:06}.jsonl"), read_jsonl(out / "metrics.jsonl")[-1]


def test_every_turn_is_exact_and_observations_are_appended_and_masked(run, config, tmp_path):
    samples, metrics = episodes(run, tmp_path / "first")
    assert metrics["train/train_rollout_logprob_max_diff"] == 0 < metrics["train/grad_norm"]
    assert metrics["rollout/turns/mean"] == metrics["rollout/reward/count"] == 3
    with open_task(config) as task:
        chat = task.chat
        chat.stop_tokens = OFTEN
    for sample in samples:
        tokens = zip(sample["loss_mask"], sample["response_tokens"], sample["logprobs"], strict=True)
        runs = [list(zip(*part, strict=True)) for _, part in groupby(tokens, key=lambda token: token[0])]
        assert [turn["role"] for turn in sample["turns"]] == ["assistant", "user", "assistant", "tool", "assistant"]
        assert [chat.decode(ids) for _, ids, _ in runs[::2]] == [turn["content"] for turn in sample["turns"][::2]]
        assert "<|im_start|>user\nturn 1<|im_end|>\n<|im_start|>assistant\n" in chat.decode(runs[1][1])
        assert all(max(logprobs) < 0 if mask[0] else set(logprobs) == {0} for mask, _, logprobs in runs)
        assert sample["response"] == sample["turns"][-1]["content"] and not sample["truncated"]
    drawn = [tuple(s["response_tokens"][: s["loss_mask"].index(0)]) for s in samples]
    assert any(chat.encode(chat.decode(tokens)) != tokens for tokens in drawn), "text would give other tokens"
    episodes(run, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "first")


@pytest.mark.parametrize(("limit", "turns"), [({"max_turns": 2}, 3), ({"max_new_tokens": 25}, 1)])
def test_an_episode_that_runs_out_of_turns_or_tokens_is_truncated(run, tmp_path, limit, turns):
    samples, _ = episodes(run, tmp_path, steps=1, **limit)
    assert {(len(s["turns"]), s["truncated"], s["loss_mask"][-1]) for s in samples} == {(turns, True, 1)}


class Flaky(Counting):
    def step(self, sample):
        return None if sample.seed % 3 else 7


def test_an_environment_that_fails_is_penalised_shown_and_counted_and_too_often_stops_the_run(run, tmp_path, said):
    samples, metrics = episodes(run, tmp_path / "lenient", Flaky, steps=1, reward_max_failures=1)
    failed = [sample for sample in samples if sample["seed"] % 3 == 0]
    assert [sample for sample in samples if "failure" in sample] == failed
    assert {sample["reward"] for sample in failed} == {0} and min(sample["advantage"] for sample in failed) < 0
    assert metrics["rollout/reward_failures"] == len(failed) > 0 and "step returned 7" in "".join(said)
    with pytest.raises(UserError, match="--reward-max-failures"):
        episodes(run, tmp_path / "strict", Flaky, steps=1, reward_max_failures=0)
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

    samples, _ = episodes(run, tmp_path / "run", Waiting, steps=1, prompts_per_step=5, reward_timeout=20)
    assert {(sample["prompt"].endswith("0"), sample["reward"]) for sample in samples} == {(True, 3), (False, 1)}
