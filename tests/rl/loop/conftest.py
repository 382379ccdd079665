"""`lockstep train` without Ray, on a real trainer and a real sampler that stay up for all these tests."""

import logging
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from lockstep.launch.commands import train as job
from lockstep.rl.config import Config, LoraConfig, RolloutConfig, WandbConfig
from lockstep.rl.task.task import open_task
from lockstep.rollout.actor import start_sampler
from tests.hosts import Host, make_trainer
from tests.models import model_spec
from tests.runs import write_jsonl

CONTEXT = 240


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
def workers(trainer_host, device, models):
    spec = model_spec(models("real-heads", "awq"))
    trainer = make_trainer(trainer_host, spec, device, spec.adapter.fresh(0))
    with closing(Host()) as host:
        engine = RolloutConfig(max_batch=8, memory_fraction=0.4)
        sampler = host.create(start_sampler, spec, engine, CONTEXT, 200.0, device.type)
        yield SimpleNamespace(trainer=trainer, sampler=sampler, site=SimpleNamespace())


@pytest.fixture(scope="package")
def run(config, workers):
    """`run(out, **changes)` trains. `announce` hears of each phase, and `sides` stand in for the workers."""

    def run(out, code=None, stop_tokens=None, announce=lambda _: None, sides=None, **changes):
        @contextmanager
        def with_stop_tokens(*args):
            with open_task(*args) as task:
                task.chat.stop_tokens = stop_tokens or task.chat.stop_tokens
                yield task

        standing_in = SimpleNamespace(**vars(workers) | (sides or {}))
        with (
            mock.patch.multiple(job, ray_cluster=nullcontext, open_task=with_stop_tokens),
            mock.patch("lockstep.launch.cluster.workers.start_workers", lambda *_: nullcontext(standing_in)),
            mock.patch.object(job.ProgressLine, "announce", lambda _, phase: announce(phase)),
            mock.patch("lockstep.rl.run.saver.UNSAVED_SECONDS", changes.pop("unsaved_seconds", 1e9)),
        ):
            job.run_job(replace(config, out=str(out), **changes), code)
        return out

    return run


@pytest.fixture(scope="package")
def unbroken(run, tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def said():
    """What the run logs, each line after its level."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname}: {record.getMessage()}")
    loggers = [logging.getLogger(name) for name in ("lockstep",)]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    yield lines
    for logger in loggers:
        logger.removeHandler(handler)
