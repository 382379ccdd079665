"""A small task, and runs of it on the fake engines. test_real_engines.py runs it on the real ones."""

import logging

import pytest

from lockstep.rl.config import Config, LoraConfig, WandbConfig
from tests.fakes import fake_workers
from tests.rl.loop.common import make_run
from tests.runs import write_jsonl


@pytest.fixture(scope="package")
def config(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    for name, count in (("train", 5), ("test", 2)):
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": f"{name} {i}"} for i in range(count)])
    (folder / "reward.py").write_text("def reward(s): return {'odd': sum(t % 2 for t in s.response_tokens), 'one': 1}")
    return Config(
        model=str(models("real-heads", "awq")),
        reward=f"{folder}/reward.py:reward",
        data=str(folder / "train.jsonl"),
        eval_data=(str(folder / "test.jsonl"),),
        steps=4,
        save_every=2,
        eval_every=3,
        prompts_per_step=2,
        samples_per_prompt=3,
        max_prompt_tokens=40,
        max_new_tokens=4,
        temperature=0.7,
        lr=1e-3,
        split=1,
        lora=LoraConfig(rank=4, alpha=8.0, targets=("all-linear",)),
        wandb=WandbConfig(mode="disabled"),
    )


@pytest.fixture(scope="package")
def run(config):
    return make_run(config, fake_workers)


@pytest.fixture(scope="package")
def unbroken(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def said():
    """What the run logs, each line after its level."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname}: {record.getMessage()}")
    logger = logging.getLogger("lockstep")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)
