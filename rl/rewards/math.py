"""The `math` reward: 1 if the final answer equals the label, by math-verify, else 0."""

import itertools
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException

from rl.rewards.text import final_text, right_answers
from rl.samples import Sample

SECONDS = 5  # for each parse and each comparison


def parse_label(text: str) -> list[Any]:
    text = text.strip("$")
    return parse(text if "\\boxed" in text else f"\\boxed{{{text}}}", parsing_timeout=SECONDS, raise_on_error=True)


def reward(sample: Sample) -> float:
    try:
        rights = [form for answer in right_answers(sample.label) for form in parse_label(answer)]
        given = parse(final_text(sample), parsing_timeout=SECONDS, raise_on_error=True)
        return float(any(itertools.starmap(_equal, itertools.product(rights, given))))
    except TimeoutException:
        raise TimeoutError(f"math-verify timed out after {SECONDS} s") from None


def _equal(right: Any, given: Any) -> bool:
    try:
        return verify(right, given, timeout_seconds=SECONDS, raise_on_error=True)
    except Exception:
        return False
