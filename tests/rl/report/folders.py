"""Run folders to make reports of, and what a report says, read without a browser."""

import json
import re

import tomli_w

from lockstep.rl.run.report import REPORT, write_report
from lockstep.rl.run.status import Status, write_status
from tests.runs import write_jsonl

DIFFERENCE = "train/train_rollout_logprob_max_diff"
TRACEBACK = (
    'Traceback (most recent call last):\n  File "reward.py", line 3, in reward\nZeroDivisionError: division by zero'
)
TURNS = [
    {"role": "assistant", "content": "<tool_call>17 * 3</tool_call>"},
    {"role": "tool", "content": "51"},
    {"role": "assistant", "content": "The answer is 51."},
]


def metrics(step):
    row = {"step": step, "rollout/step": step, "rollout/raw_reward": step / 8, "rollout/reward/format": step / 16}
    return row | {"rollout/response_len/mean": 100 - step, DIFFERENCE: 0.0, "train/entropy": 1 / step}


def scores(step, score):
    return {"step": step, "eval/step": step, "eval/test": score}


def sample(group, reward, response="text", **rest):
    line = dict(prompt=f"question {group}", label=f"label {group}", group=group, source=f"train.jsonl:{group + 1}")
    return line | dict(response=response, reward=reward, truncated=False, response_tokens=[7] * len(response)) | rest


def make_run(folder, rows=(), files=None, state="finished", cause=None, **settings):
    """Without a `state`, the folder is as one of format 1."""
    write_jsonl(folder / "metrics.jsonl", rows)
    if state:
        write_status(folder, Status(state, cause))
    (folder / "config.toml").write_text(tomli_w.dumps({"model": "Qwen/Qwen3.5-4B", "steps": 10} | settings))
    for name, lines in (files or {}).items():
        write_jsonl(folder / f"{name}.jsonl", lines)
    return folder


def ordinary_run(folder):
    rows = [{"step": 0, "eval/step": 0, "eval/test": 0.25, "eval/test/pass@4": 0.5}, *map(metrics, range(1, 5))]
    rows[-1] |= {"eval/step": 4, "eval/test": 0.75, "eval/test/pass@4": 0.875}
    chat = [{"role": "system", "content": "Use the calculator."}, {"role": "user", "content": "What is 17 * 3?"}]
    last = [
        sample(0, 0.0, "a guess (1+1)", advantage=-1.0, truncated=True),
        sample(0, 0.5, "worked out", advantage=1.0, reward_parts={"format": 0.5}),
        sample(1, None, "oops", prompt=chat, failure=TRACEBACK),
        sample(1, 1.0, "all turns", prompt=chat, turns=TURNS, loss_mask=[1, 1, 1, 0, 0, 0, 0, 1, 1]),
    ]
    files = {"samples/step-000001": [sample(0, 0.0, "early")], "samples/step-000004": last}
    files["eval/step-000004-test"] = [sample(group, 1.0, "held out") for group in range(30)]
    return make_run(folder, rows, files, lora={"rank": 8})


def content(run):
    """Writes the run's report, and returns the data in it."""
    write_report(run)
    return page_data(run)


def page_data(run):
    """The data in the report that the run's folder has now. Its `banner` is the status, as the page words it."""
    page = (run / REPORT).read_text("utf-8")
    return json.loads(re.search(r'<script id="data" type="application/json">([^<]*)</script>', page)[1])


def tile(data, title):
    """The headline's tile whose title holds `title`: its `value`, `details` and `tone`, which is "good" for green."""
    (found,) = [tile for tile in data["headline"] if title in tile["title"]]
    return found


def batches(data, evaluation=None):
    """The samples of training, or of that evaluation, by step."""
    (series,) = [series for series in data["series"] if series["evaluation"] == evaluation]
    return {batch["step"]: batch for batch in series["batches"]}
