"""The demo with Ray and an MTP head that was taught with its model. `-m slow` runs it."""

import random
from statistics import fmean

import pytest

from lockstep.rl.config import MtpConfig
from tests.launch.faults import survive
from tests.launch.isolated import Isolated
from tests.launch.taught import demo_command
from tests.rl.loop.common import check_partial_run
from tests.runs import outcome, read_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
FLAGS = {"plain": "", "frozen": "--rollout.speculate 3", "trained": "--rollout.speculate 3 --mtp.train"}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    return demo_command(tmp_path_factory.mktemp("taught"), mtp=MtpConfig(train=True))


@pytest.fixture(scope="module")
def runs(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, flags in FLAGS.items():
        with Isolated(train(folder / name, flags), folder) as command:
            command.finish()
    return folder


def test_neither_flag_changes_a_sample_or_the_policys_adapter(runs):
    plain, frozen, trained = (outcome(runs / name) for name in FLAGS)
    kept = [name for name in plain if name.startswith(("samples/", "eval/"))] + ["adapter/adapter_model.safetensors"]
    assert len(kept) > 20 and [name for name in kept if not plain[name] == frozen[name] == trained[name]] == []
    assert "adapter/mtp/adapter_model.safetensors" in trained.keys() - frozen.keys()


def test_a_head_that_trains_along_keeps_more_of_its_drafts(runs):
    def by_quarter(name):
        lengths = [row["rollout/spec_accept_length"] for row in read_jsonl(runs / name / "metrics.jsonl")[1:]]
        return [round(fmean(lengths[i * len(lengths) // 4 : (i + 1) * len(lengths) // 4]), 2) for i in range(4)]

    frozen = by_quarter("frozen")
    trained = by_quarter("trained")
    print(f"accept length by quarter of the run: {frozen} frozen, {trained} trained")
    assert all(1.5 < without < along for without, along in zip(frozen, trained, strict=True))


def test_faults_change_neither_adapter_nor_the_accept_length(train, runs, tmp_path):
    arguments = train(tmp_path / "run", f"{FLAGS['trained']} --save-every 3")
    survive(arguments, tmp_path, ["trainer", "scheduler", "driver"], random.Random(0))
    assert outcome(tmp_path / "run") == outcome(runs / "trained")


def test_drafts_replicas_and_faults_change_no_sample_of_partial_rollouts(train, tmp_path):
    flags = "--partial-rollouts true --span-tokens 5 --steps 16 --save-every 3 --eval-prompts 20"
    with Isolated(train(tmp_path / "plain", flags), tmp_path) as command:
        command.finish()
    arguments = train(tmp_path / "run", f"{flags} {FLAGS['trained']} --rollout.replicas 2")
    survive(arguments, tmp_path, ["trainer", "scheduler", "driver"], random.Random(0))
    check_partial_run(tmp_path / "run")
    found = outcome(tmp_path / "run")
    assert [name for name, digest in outcome(tmp_path / "plain").items() if found[name] != digest] == ["metrics"]
