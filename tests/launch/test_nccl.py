"""Sharded trainers and samplers over NCCL, with all their ranks on one GPU. The runs go on side by side."""

import os
import sys
from contextlib import ExitStack

import pytest

from tests.launch.isolated import ROOT, Isolated
from tests.runs import read_jsonl, write_jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(1200)]
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
FLAGS = (
    "--data train.jsonl --reward reward.py:reward --steps 3 --prompts-per-step 4 --samples-per-prompt 3 --lr 1e-2 "
    "--max-prompt-tokens 128 --max-new-tokens 12 --temperature 0.7 --lora.rank 4 --lora.targets all-linear experts "
    "--split 2 --rollout.max-batch 8 --wandb.mode disabled --max-restarts 0"
)
LAYOUTS = [
    "--trainer.tp 2 --rollout.tp 2",
    "--trainer.tp 2",
    "--trainer.pp 2 --rollout.replicas 2",
    "--trainer.dp 2 --trainer.ep 2",
]


@pytest.fixture(scope="module")
def runs(models, tmp_path_factory):
    """Each layout's folder, exit status and output. The empty layout has one rank a side."""
    folder = tmp_path_factory.mktemp("nccl")
    write_jsonl(folder / "train.jsonl", [{"prompt": "word " * count} for count in range(1, 13)])
    (folder / "reward.py").write_text("def reward(sample): return sum(token % 2 for token in sample.response_tokens)")
    train = [sys.executable, "-m", "tests.launch.one_card", "train", "--model", models("wide-moe", "awq")]
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    outs = {layout: folder / f"run-{index}" for index, layout in enumerate(["", *LAYOUTS])}
    with ExitStack() as stack:
        commands = {}
        for layout, out in outs.items():
            arguments = [*train, *FLAGS.split(), *layout.split(), "--out", out]
            command = Isolated(arguments, folder, CUDA_VISIBLE_DEVICES=GPU, PYTHONPATH=path)
            commands[layout] = stack.enter_context(command)
        return {layout: (outs[layout], c.process.wait(900), c.log.read_text()) for layout, c in commands.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_exact_and_samples_and_learns_as_one_rank_does(runs, layout):
    for _, status, output in (runs[""], runs[layout]):
        assert status == 0 and "GPUs" in output and "cuda graphs" in output, output
    alone = runs[""][0]
    sharded = runs[layout][0]
    rows = read_jsonl(sharded / "metrics.jsonl")
    assert [(row["train/train_rollout_logprob_max_diff"], row["train/grad_norm"] > 0) for row in rows] == [
        (0, True)
    ] * 3
    assert read_jsonl(sharded / "samples/step-000001.jsonl") == read_jsonl(alone / "samples/step-000001.jsonl")
    wanted = read_jsonl(alone / "metrics.jsonl")[0]["train/grad_norm"]
    assert rows[0]["train/grad_norm"] == pytest.approx(wanted, rel=0.01)
