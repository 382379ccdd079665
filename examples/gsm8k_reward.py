"""A reward in two parts, which the run reports separately."""

import re
from fractions import Fraction

from rl.samples import Sample

NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
ENDING = re.compile(rf"\S\s+The answer is:? \$?{NUMBER}\.?\s*$")


def reward(sample: Sample) -> dict[str, float]:
    """`format`: the response stops by itself, on the sentence asked for. `correct`: its last number is the label."""
    numbers = re.findall(NUMBER, sample.response)
    is_correct = bool(numbers) and not sample.truncated and _value(numbers[-1]) == _value(sample.label)
    return {
        "format": 0.2 * (not sample.truncated and bool(ENDING.search(sample.response))),
        "correct": float(is_correct),
    }


def _value(number: str) -> Fraction:
    return Fraction(number.replace(",", ""))
