"""The `math` reward: 1 if the final answer equals the label, by math-verify, else 0."""

from decimal import Decimal
from typing import Any

from math_verify import parse, verify

from rl.samples import Sample


def final_text(sample: Sample) -> str:
    """What follows the thinking, or nothing if that never ended. It may have been opened by the prompt."""
    _, closed, answer = sample.response.rpartition("</think>")
    opened = sample.rendered_prompt.rstrip().endswith("<think>") or "<think>" in sample.response
    return "" if opened and not closed else answer


def parse_label(label: Any) -> list[Any]:
    text = format(Decimal(repr(label)), "f") if isinstance(label, float) else str(label).strip().strip("$")
    return parse(text if "\\boxed" in text else f"\\boxed{{{text}}}")


def reward(sample: Sample) -> float:
    return float(verify(parse_label(sample.label), parse(final_text(sample))))
