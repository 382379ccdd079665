"""The comparison's models and works, their floors, and the micro-batches of the training peer."""

import json
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch

from benchmarks.comparison.floors import Card, Cost, rollout_cost, train_cost
from benchmarks.comparison.loop import stop_probability
from benchmarks.comparison.peft_trainer import MicroBatch, Peft, group_by_length
from benchmarks.comparison.workload import Model
from benchmarks.comparison.works import WORKS, Work
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.safetensors_files import StoredTensor
from lockstep.rl.model.geometry import parse_geometry
from lockstep.rl.model.names import NameTable

# Of Qwen3.5-4B.
STEP_BYTES = 2 * 4.206e9
STATE_BYTES = 24 * 2**20  # read in bf16
TOKEN_BYTES = 2**15
PROJECTION_WEIGHTS = 3.569e9
HEAD_WEIGHTS = 0.636e9


def headers_of(folder, kind, num_layers):
    config = Model(folder, kind, num_layers, None).config
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {n: s for entry in NameTable(parse_geometry(config)).trunk.values() for n, s in entry.tensors().items()}
    return Checkpoint(folder, {name: StoredTensor(folder, name, "BF16", shape) for name, shape in shapes.items()})


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return headers_of(tmp_path_factory.mktemp("dense"), "dense", 32)


@pytest.mark.parametrize(("name", "kind", "layers"), [("4B", "dense", 32), ("35B-A3B", "moe", 40)])
def test_the_models_have_the_published_geometry(real, tmp_path, name, kind, layers):
    published = parse_geometry(json.loads((real / f"configs/Qwen3.5-{name}/config.json").read_text()))
    assert parse_geometry(Model(tmp_path, kind, layers, None).config) == replace(published, num_mtp_layers=0)


def test_thinking_has_the_documented_lengths():
    lengths = WORKS["thinking"].response_lengths
    assert (len(lengths), sum(lengths), max(lengths)) == (64, 112_674, 4570)


def test_samples_share_their_groups_prompt_and_nothing_else():
    work = Work("small", 3, 5, (1, 2, 3, 4, 5, 6))
    prompts = work.prompts(7)
    responses = work.responses(7)
    assert prompts[::2] == prompts[1::2] and len({prompt[0] for prompt in prompts}) == 3
    assert tuple(map(len, responses)) == work.response_lengths and len({tokens[0] for tokens in responses}) == 6


def test_stop_tokens_give_the_mean_length_of_thinking():
    lengths = WORKS["thinking"].response_lengths
    drawn = np.random.default_rng(0).geometric(stop_probability(WORKS["thinking"]), 100_000)
    assert drawn.clip(max=max(lengths)).mean() == pytest.approx(fmean(lengths), rel=0.01)


def test_the_floors_of_4b_match_a_count_by_hand(dense):
    rollout = rollout_cost(dense, WORKS["short_64"], packed=False)
    assert rollout.num_bytes == pytest.approx(512 * (STEP_BYTES + 64 * (STATE_BYTES + 512 * TOKEN_BYTES)), rel=0.002)
    assert rollout.num_operations == pytest.approx(64 * 256 * 2 * PROJECTION_WEIGHTS, rel=0.01)
    expected = 64 * 4 * (768 * PROJECTION_WEIGHTS + 512 * HEAD_WEIGHTS)
    assert train_cost(dense, WORKS["short_64"]).num_operations == pytest.approx(expected, rel=0.01)
    assert Card("", "", 80, 3e12, 8e14).seconds(Cost(6e12, 4e14)) == 2.5


def test_floors_count_a_shared_prompt_once_and_a_response_until_it_ends(dense):
    work = Work("tail", 1, 4096, (10, 30))
    keys = 30 * 4096 + sum(range(10)) + sum(range(30))
    expected = 30 * STEP_BYTES + 40 * STATE_BYTES + keys * TOKEN_BYTES
    assert rollout_cost(dense, work, packed=False).num_bytes == pytest.approx(expected, rel=0.001)
    attention = 3 * 8 * 4 * 16 * 256 * (4096**2 / 2 + 40 * 4096)
    expected = 4 * ((4096 + 40) * PROJECTION_WEIGHTS + 40 * HEAD_WEIGHTS) + attention
    assert train_cost(dense, work).num_operations == pytest.approx(expected, rel=0.002)


def test_the_floor_of_a_moe_counts_the_experts_that_a_token_uses(tmp_path):
    work = Work("one", 1, 100, (1,))
    num_weights = rollout_cost(headers_of(tmp_path, "moe", 40), work, packed=False).num_operations / 200
    assert num_weights == pytest.approx(2.4e9, rel=0.02)  # of its 3 billion active ones, the head has 0.5


def test_the_training_peer_gets_every_sample_once_with_little_padding():
    work = WORKS["thinking"]
    batches = group_by_length(work)
    padded = [len(batch) * (128 + max(work.response_lengths[index] for index in batch)) for batch in batches]
    assert sorted(index for batch in batches for index in batch) == list(range(64))
    assert sum(padded) < 1.05 * work.num_tokens() and max(padded) <= 8704
    assert set(map(len, group_by_length(WORKS["short_64"]))) == {8}
    assert set(map(len, group_by_length(WORKS["long_prompt"]))) == {2}


def test_a_micro_batch_scores_the_responses_alone():
    batch = MicroBatch.of([(1, 2, 3, 4, 5), (1, 2, 6)], prompt_length=2, device="cpu")
    assert batch.tokens.flatten()[batch.rows + 1].tolist() == [3, 4, 5, 6]


@pytest.mark.slow
def test_padding_changes_no_logprob_of_the_training_peer(tmp_path):
    work = Work("small", 1, 5, (9, 3))
    peer = Peft(Model(tmp_path, "dense", 4, None, is_tiny=True), True, work)
    peer.network.float()
    (batch,) = peer.micro_batches(work)
    expected = []
    for padded, length in zip(batch.tokens, work.response_lengths, strict=True):
        tokens = padded[: 5 + length]
        logits = peer.network(tokens[None]).logits[0, 4:-1]
        expected.append(logits.log_softmax(-1).gather(1, tokens[5:, None])[:, 0])
    torch.testing.assert_close(peer.logprobs(batch), torch.cat(expected))
