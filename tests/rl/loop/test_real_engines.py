"""The loop on a real trainer and a real sampler, which stay up for all these tests."""

from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from unittest import mock

import pytest
import torch

from lockstep.launch.cluster.residency import Residency
from lockstep.rl.config import LossConfig, RolloutConfig
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.peft_format import write_adapter
from lockstep.rl.task.task import UserCode, open_task
from lockstep.rl.verify.perplexity import text_tokens
from tests import peft_reference
from tests.fakes import as_workers
from tests.hosts import Host, as_sampler, make_server, make_trainer
from tests.models import model_spec, random_adapter
from tests.rl.loop import agents
from tests.rl.loop.common import (
    FREQUENT_STOP_TOKENS,
    PARTIAL,
    check_partial_run,
    check_that_a_failed_step_leaves_the_good_ones_saved,
    make_run,
    run_episodes,
    with_no_finite_gradient,
)
from tests.rl.loop.environments import Chatty
from tests.runs import contents, outcome, read_jsonl

CONTEXT = 240
OWN_GRPO = Path(__file__).parents[3] / "examples/own_grpo.py"


@pytest.fixture(scope="module")
def new_trainer(config, trainer_host, device):
    spec = model_spec(Path(config.model))
    return lambda: make_trainer(trainer_host, spec, device, spec.adapter.fresh(0))


@pytest.fixture(scope="module")
def run(config, new_trainer, device):
    trainer = new_trainer()
    rollout = RolloutConfig(max_batch=8)
    with closing(Host()) as host:
        server = make_server(host, model_spec(Path(config.model)), device, rollout, CONTEXT)
        yield make_run(config, lambda *_, **__: nullcontext(as_workers(trainer, as_sampler(server))))


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


def test_every_step_is_exact_and_a_resumed_run_ends_in_the_same_files(run, unbroken, tmp_path):
    for row in read_jsonl(unbroken / "metrics.jsonl")[1:]:
        assert row["train/train_rollout_logprob_max_diff"] == 0 < row["train/grad_norm"]
        assert row["train/checked_tokens"] == row["train/sampled_tokens"]
    run(tmp_path, steps=3)
    assert outcome(run(tmp_path)) == outcome(unbroken)


def test_an_agents_branches_are_exact_as_a_tree_and_its_turns_are_prefilled_once(run, tmp_path):
    settings = dict(reward=(), steps=2, max_new_tokens=200, eval_data=(), prompts_per_step=1, lr=1e-2)
    settings["loss"] = LossConfig(kl_coef=0.1)
    rows = read_jsonl(run(tmp_path, agent=f"{agents.__file__}:forking_late", **settings) / "metrics.jsonl")
    for row in rows:
        assert row["train/train_rollout_logprob_max_diff"] == 0 < row["train/grad_norm"]
        assert row["train/checked_tokens"] == row["train/sampled_tokens"]
        assert (row["rollout/branches/mean"], row["perf/tokens_prefilled_again"]) == (3, 0)
    assert rows[0]["train/kl_loss"] == 0 < rows[1]["train/kl_loss"]


def test_stale_samples_are_checked_under_the_version_that_drew_them_and_resume_exactly(run, tmp_path):
    settings = dict(max_staleness=2, lr=1e-2, eval_data=())
    whole = run(tmp_path / "whole", steps=5, **settings)
    steps = read_jsonl(whole / "metrics.jsonl")
    assert [row["rollout/staleness"] for row in steps] == [0, 1, 2, 2, 2]
    assert [row["train/train_rollout_logprob_max_diff"] for row in steps] == [0] * 5
    assert abs(steps[0]["train/pg_loss"]) < 1e-6 < abs(steps[4]["train/pg_loss"]), "a stale sample's ratio is not 1"
    assert steps[0]["train/checked_tokens"] == steps[0]["train/sampled_tokens"]
    assert all(0 < row["train/checked_tokens"] < row["train/sampled_tokens"] for row in steps[1:])
    for last_step in (3, 5):
        run(tmp_path / "parts", steps=last_step, **settings)
    assert outcome(tmp_path / "parts") == outcome(whole)


def test_partial_rollouts_are_exact_under_each_adapter_and_resume_exactly(run, tmp_path):
    settings = PARTIAL | dict(loss=LossConfig(kl_coef=0.1), eval_data=())
    whole = run(tmp_path / "whole", steps=3, **settings)
    rows = check_partial_run(whole)
    assert rows[-1]["train/kl_loss"] > 0 and abs(rows[-1]["train/pg_loss"]) > 1e-6, "an earlier span's ratio is not 1"
    for last_step in (2, 3):
        run(tmp_path / "parts", steps=last_step, **settings)
    assert outcome(tmp_path / "parts") == outcome(whole)


def test_under_one_adapter_a_response_that_pauses_is_the_one_that_does_not(run, tmp_path):
    def responses(out, **changes):
        run(out, **PARTIAL | dict(steps=1, eval_data=()) | changes)
        samples = read_jsonl(out / "samples/step-000001.jsonl")
        return {sample["seed"]: (sample["response_tokens"], sample["logprobs"]) for sample in samples}

    paused = responses(tmp_path / "paused")
    assert max(len(tokens) for tokens, _ in paused.values()) > PARTIAL["span_tokens"]
    assert paused.items() <= responses(tmp_path / "whole", partial_rollouts=False, prompts_per_step=10).items()


def test_a_gradient_that_is_not_finite_undoes_the_steps_earlier_updates(run, tmp_path):
    check_that_a_failed_step_leaves_the_good_ones_saved(
        run, tmp_path, with_no_finite_gradient, num_updates=2, cause="gradient is not finite"
    )


def test_the_kl_term_starts_at_zero_from_a_given_adapter_and_keeps_that_reference_on_resume(
    run, unbroken, new_trainer, tmp_path
):
    settings = dict(adapter=str(unbroken / "adapter"), loss=LossConfig(kl_coef=0.1), eval_data=())
    whole = run(tmp_path / "whole", steps=2, **settings)
    first, second = (row["train/kl_loss"] for row in read_jsonl(whole / "metrics.jsonl"))
    assert first == 0 < second
    run(tmp_path / "parts", steps=1, **settings)
    run(tmp_path / "parts", steps=2, wrap_trainer=lambda _: new_trainer(), **settings)  # it has no reference yet
    assert outcome(tmp_path / "parts") == outcome(whole)


def test_a_run_logs_the_perplexity_at_temperature_one_in_its_first_row(run, unbroken, config, tmp_path, said):
    (first, *others) = read_jsonl(unbroken / "metrics.jsonl")
    assert not any("base/perplexity" in row for row in others)
    (row,) = read_jsonl(run(tmp_path, steps=1, eval_data=()) / "metrics.jsonl")
    assert row["base/perplexity"] == first["base/perplexity"]
    assert any(line.startswith("WARNING") and "lockstep verify" in line for line in said)

    with open_task(config) as task:
        tokens = text_tokens(task.chat, 4096)
    dense = peft_reference.dense_copy(Path(config.model), tmp_path / "dense")
    reference = peft_reference.load(dense, unbroken / "adapter", torch.float32)
    with torch.no_grad(), reference.disable_adapter():
        wanted = -peft_reference.logprobs(reference, tokens[:1], tokens[1:], 1.0).mean()
    assert row["base/perplexity"] == pytest.approx(float(wanted.exp()), rel=0.01)


def test_every_turn_is_exact_and_observations_are_appended_and_masked(run, config, tmp_path):
    samples, metrics = run_episodes(run, tmp_path / "first")
    assert metrics["train/train_rollout_logprob_max_diff"] == 0 < metrics["train/grad_norm"]
    assert metrics["rollout/turns/mean"] == metrics["rollout/reward/count"] == 3
    assert metrics["perf/tokens_prefilled_again"] == 0
    with open_task(config) as task:
        chat = task.chat
        chat.stop_tokens = FREQUENT_STOP_TOKENS
    for sample in samples:
        tokens = zip(sample["loss_mask"], sample["response_tokens"], sample["logprobs"], strict=True)
        runs = [list(zip(*part, strict=True)) for _, part in groupby(tokens, key=lambda token: token[0])]
        assert [turn["role"] for turn in sample["turns"]] == ["assistant", "user", "assistant", "tool", "assistant"]
        assert [chat.decode(ids) for _, ids, _ in runs[::2]] == [turn["content"] for turn in sample["turns"][::2]]
        assert "<|im_start|>user\nturn 1<|im_end|>\n<|im_start|>assistant\n" in chat.decode(runs[1][1])
        assert all(max(logprobs) < 0 if mask[0] else set(logprobs) == {0} for mask, _, logprobs in runs)
        assert sample["response"] == sample["turns"][-1]["content"] and not sample["truncated"]
    drawn = [tuple(sample["response_tokens"][: sample["loss_mask"].index(0)]) for sample in samples]
    assert any(chat.encode(chat.decode(tokens)) != tokens for tokens in drawn), "text would give other tokens"
    run_episodes(run, tmp_path / "again")
    assert contents(tmp_path / "again") == contents(tmp_path / "first")


def test_episodes_that_outgrow_the_cache_wait_instead_of_being_prefilled_again(run, tmp_path):
    settings = dict(steps=1, prompts_per_step=5, samples_per_prompt=7)
    _, waiting = run_episodes(run, tmp_path / "waiting", Chatty, **settings)
    with mock.patch.object(Residency, "take_turn", lambda _, request, sample: sample()):
        _, crowding = run_episodes(run, tmp_path / "crowding", Chatty, **settings)
    assert waiting["perf/tokens_prefilled_again"] < crowding["perf/tokens_prefilled_again"] / 2
    assert waiting["train/train_rollout_logprob_max_diff"] == 0
    assert outcome(tmp_path / "waiting") == outcome(tmp_path / "crowding")


def test_grpo_as_a_users_advantage_and_loss_gives_the_same_bytes(run, tmp_path):
    """Some groups' rewards are all equal, and the second update of each step is off-policy."""
    code = UserCode(lambda sample: sum(sample.response_tokens) % 5 if sample.prompt[-1] in "013" else 0.1)
    settings = dict(steps=2, prompts_per_step=5, updates_per_step=2, lr=3e-2, eval_data=())
    built_in = run(tmp_path / "built-in", code, **settings)
    own = dict(advantage=f"{OWN_GRPO}:advantage", loss=LossConfig(function=f"{OWN_GRPO}:loss"))
    users = run(tmp_path / "users", code, **settings, **own)
    assert contents(users) | {"metrics": None} == contents(built_in) | {"metrics": None}
    rows = read_jsonl(built_in / "metrics.jsonl")
    assert all(0 < row["rollout/zero_std_ratio"] < 1 for row in rows) and any(row["train/pg_clipfrac"] for row in rows)
    assert all("train/loss/ratio" in row for row in read_jsonl(users / "metrics.jsonl"))


def test_a_users_loss_gets_the_reference_and_the_entropies_also_where_rewards_are_equal(run, new_trainer, tmp_path):
    def loss(logprobs, datum):
        moved = (logprobs - datum.reference_logprobs).abs().sum()
        return -(datum.weights * datum.entropies).sum(), {"moved": moved}

    trainer = new_trainer()  # the shared one keeps the reference that an earlier test gave it
    out = run(tmp_path, UserCode(lambda sample: 1, loss=loss), wrap_trainer=lambda _: trainer, steps=2, eval_data=())
    first, second = read_jsonl(out / "metrics.jsonl")
    assert first["train/loss/moved"] == 0 < second["train/loss/moved"] and first["train/grad_norm"] > 0


def test_distillation_lowers_the_kl_to_the_teacher(run, config, trainer_host, device, tmp_path):
    spec = model_spec(Path(config.model))
    adapter = {name: 5 * tensor if "lora_B" in name else tensor for name, tensor in random_adapter(spec).items()}
    write_adapter(tmp_path, adapter, spec.adapter, config.model, Checkpoint(spec.folder).geometry.family)
    trainer = make_trainer(trainer_host, replace(spec, teacher=spec), device, spec.adapter.fresh(0))
    settings = dict(steps=3, samples_per_prompt=24, eval_samples_per_prompt=16, lr=2e-3)
    settings |= dict(max_new_tokens=1, temperature=0.3)  # so that a few steps see most of what the teacher knows
    out = run(tmp_path / "run", wrap_trainer=lambda _: trainer, teacher_adapter=str(tmp_path), reward=(), **settings)
    start, *steps = read_jsonl(out / "metrics.jsonl")
    assert all(row["train/train_rollout_logprob_max_diff"] == 0 for row in steps)
    assert steps[-1]["eval/test/teacher_kl"] < 0.5 * start["eval/test/teacher_kl"]
    assert steps[-1]["train/teacher_kl"] < 0.8 * steps[0]["train/teacher_kl"]
