"""Scores the reference answers of GSM8K and MATH-500 with the `math` reward, and near misses made from them.

    python benchmarks/math_reward.py train.jsonl test.jsonl math500_test.json math500_gpt_answers.json

A file is JSONL or a JSON array: GSM8K's rows, MATH-500's, or `{answer, prediction}`, whose zeros are listed.
Of the MATH-500 answers in reasoning-from-scratch, 481 by GPT and 299 by Qwen3 score 1, none wrongly. 19 right answers
by GPT score 0, because their LaTeX lost its braces. Right and wrong are model-labelled.
"""

import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from lockstep.rl.rewards.math import reward
from lockstep.rl.samples import Sample

type Case = tuple[str, str, float]  # a response, a label and the reward that it should get

SWAPPED = re.compile(r"(\(|\\frac\{)(-?\d+)(, ?|\}\{)(?!\2\b)(-?\d+)")  # two coordinates, or a fraction's parts


def read(path: Path) -> list[dict[str, str]]:
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.split("\n") if line]


def near_misses(label: str) -> list[str]:
    """The label with one thing changed: a digit, the sign, an order, a bracket, a scale, a factor or a second guess."""
    misses = [
        re.sub(r"\d", _next_digit, label, count=1),
        re.sub(r"\d(?=\D*$)", _next_digit, label),
        SWAPPED.sub(r"\1\4\3\2", label, count=1),
        re.sub(r"^(\\left)?\((?=.*,)", r"\1[", label) if label.count(",") == 1 else label,
        re.sub(r"(?<=^\\text\{)[A-Za-z]+", lambda word: word[0][::-1], label),
    ]
    if "infty" not in label:
        misses.append(rf"{label} \text{{ or }} 12345")
    if label != "0":
        misses.append(label[1:] if label.startswith("-") else f"-{label}")
    # Zero times anything is zero, and what follows an option's letter is its content.
    if not re.fullmatch(r"(.*= )?0|\\text\{\(.\)\}", label):
        misses.append(rf"{label} \text{{ million}}")
        misses.append(f"{label}t")
    return [miss for miss in dict.fromkeys(misses) if miss != label]


def cases(row: Mapping[str, str]) -> Iterator[Case]:
    """The worked solution and the marked label are right, and each near miss is wrong."""
    if "prediction" in row:
        yield row["prediction"], row["answer"], 1.0
        return
    working, marker, label = row["answer"].rpartition("#### ")
    yield row.get("solution", row["answer"]), label, 1.0
    yield rf"\boxed{{{label}}}", label, 1.0
    yield f"Answer: {label}", label, 1.0
    misses = near_misses(label)
    for miss in misses:
        yield rf"\boxed{{{miss}}}", label, 0.0
    if marker:
        yield working + marker + misses[0], label, 0.0


def score(response: str, label: str) -> float:
    return reward(Sample("", "", response, label, {}, False, (), (), (), 0, 0, ""))


def disagreements(rows: Sequence[Mapping[str, str]]) -> list[Case]:
    """The cases that get another reward than they should."""
    return [case for row in rows for case in cases(row) if score(case[0], case[1]) != case[2]]


def main(names: Sequence[str]) -> None:
    for name in names:
        rows = read(Path(name))
        found = disagreements(rows)
        for response, label, expected in found:
            print(f"  not {expected:g}: {response[-100:]!r} for {label!r}")
        num_responses = sum(len(list(cases(row))) for row in rows)
        print(f"{name}: {len(rows)} rows, {num_responses} responses, {len(found)} listed")


def _next_digit(digit: re.Match[str]) -> str:
    return str(int(digit[0]) % 9 + 1)


if __name__ == "__main__":
    main(sys.argv[1:])
