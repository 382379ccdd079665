"""The demo with Ray on a GPU, unbroken and through twenty faults. Its runs share it."""

import os
import random
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import batched
from types import SimpleNamespace

import psutil
import pytest
import torch

from benchmarks.cards import find_cards, holders_of
from tests.launch.faults import EARLY, VICTIMS, survive
from tests.launch.taught import demo_command
from tests.runs import outcome, read_jsonl

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(1800)]
FLAGS = "--device cuda --steps 40 --save-every 3 --max-restarts 6 --rollout.stall-timeout 20"
FAULTS = list(batched(random.Random(4).sample([*VICTIMS, *EARLY * 4], 20), 2))  # of each broken run
GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def holders_of_gpu_memory():
    return {pid for card in find_cards() for pid in holders_of(card)}


def runs_in(folder, pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).environ().get("HOME") == str(folder / "home")
    return False


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    train = demo_command(tmp_path_factory.mktemp("taught"))
    folder = tmp_path_factory.mktemp("runs")
    plans = {folder / f"run-{index}": own for index, own in enumerate([(), *FAULTS])}
    holders = set()
    with ThreadPoolExecutor(len(plans)) as pool:
        calls = [
            pool.submit(survive, train(out, FLAGS), folder, own, random.Random(seed), 0.2, CUDA_VISIBLE_DEVICES=GPU)
            for seed, (out, own) in enumerate(plans.items())
        ]
        while wait(calls, 1).not_done:
            holders |= {pid for pid in holders_of_gpu_memory() if runs_in(folder, pid)}
    unbroken, *broken = plans
    return SimpleNamespace(unbroken=unbroken, broken=broken, holders=holders, outputs=[call.result() for call in calls])


def test_the_demo_learns_exactly(runs):
    rows = read_jsonl(runs.unbroken / "metrics.jsonl")
    assert "1 shared GPU" in runs.outputs[0] and "cuda graphs" in runs.outputs[0]
    assert rows[-1]["eval/heldout"] > rows[0]["eval/heldout"] + 0.4
    assert {row["train/train_rollout_logprob_max_diff"] for row in rows[1:]} == {0}


def test_every_fault_was_felt(runs):
    for faults, output in zip(FAULTS, runs.outputs[1:], strict=True):
        num_workers = sum(VICTIMS[fault][0] is not None for fault in faults)
        assert output.count("Replacing it") >= num_workers, output
        assert output.count("Starting the Megatron trainer") == 1 + len(faults) - num_workers, output


def test_faults_change_nothing(runs):
    assert [outcome(out) for out in runs.broken] == [outcome(runs.unbroken)] * len(FAULTS)


def test_no_gpu_memory_is_left(runs):
    """A zombie with a thread stuck in the driver counts as ended, and still holds its memory."""
    torch.ones(1, device="cuda")
    if os.getpid() not in holders_of_gpu_memory():
        pytest.skip("in a container the driver may name processes by the host's ids")
    print(f"{len(runs.holders)} processes have held GPU memory")
    assert len(runs.holders) > 2 * len(runs.outputs) and runs.holders & holders_of_gpu_memory() == set()
