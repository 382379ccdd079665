"""Scores the reference answers of GSM8K and MATH-500 with the `math` reward, and wrong answers made from them.

    python benchmarks/math_reward.py train.jsonl test.jsonl math500_test.json math500_gpt_answers.json

A file is JSONL or a JSON array: GSM8K's rows, MATH-500's, or `{answer, prediction}`, whose zeros are listed.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from rl.rewards.math import reward
from rl.samples import Sample

type Case = tuple[str, str, float]  # a response, a label and the reward that it should get


def read(path: Path) -> list[dict[str, str]]:
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.split("\n") if line]


def cases(row: Mapping[str, str]) -> Iterator[Case]:
    """The worked solution and the boxed answer are right. One with its first digit changed is wrong."""
    if "prediction" in row:
        yield row["prediction"], row["answer"], 1.0
        return
    working, marker, label = row["answer"].rpartition("#### ")
    wrong = re.sub(r"\d", lambda digit: str(int(digit[0]) % 9 + 1), label, count=1)
    yield row.get("solution", row["answer"]), label, 1.0
    yield rf"\boxed{{{label}}}", label, 1.0
    yield rf"\boxed{{{wrong if wrong != label else 1}}}", label, 0.0
    if marker:
        yield working + marker + wrong, label, 0.0


def score(response: str, label: str) -> float:
    return reward(Sample("", "", response, label, {}, False, (), (), (), 0, 0, ""))


def disagreements(rows: Sequence[Mapping[str, str]]) -> list[Case]:
    return [case for row in rows for case in cases(row) if score(case[0], case[1]) != case[2]]


if __name__ == "__main__":
    for name in sys.argv[1:]:
        found = disagreements(rows := read(Path(name)))
        for response, label, expected in found:
            print(f"  not {expected:g}: {response[-100:]!r} for {label!r}")
        print(f"{name}: {len(rows)} rows, {sum(len(list(cases(row))) for row in rows)} responses, {len(found)} listed")
