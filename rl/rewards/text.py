"""What the text rewards share: which part of a response they grade, and what a label stands for."""

import unicodedata
from decimal import Decimal
from typing import Any

from rl.samples import Sample


def final_text(sample: Sample) -> str:
    """What follows the thinking, or nothing if that never ended. It may have been opened by the prompt."""
    _, closed, answer = sample.response.rpartition("</think>")
    still_open = "<think>" in answer or (not closed and sample.rendered_prompt.rstrip().endswith("<think>"))
    return "" if still_open else answer


def right_answers(label: Any) -> list[str]:
    """A list means any of its items. A float has no exponent, and a whole one is right with or without its `.0`."""
    if isinstance(label, list | tuple):
        return [answer for item in label for answer in right_answers(item)]
    if label is None or not str(label).strip():
        raise ValueError(f"the label is {label!r}, so there is nothing to compare with")
    if isinstance(label, float):
        return [str(int(label))] * label.is_integer() + [format(Decimal(str(label)), "f")]
    return [str(label).strip()]


def is_right(answer: str, label: Any) -> bool:
    """Equal but for the space around it and how Unicode composes its accents."""
    rights = [unicodedata.normalize("NFC", right) for right in right_answers(label)]
    return unicodedata.normalize("NFC", answer.strip()) in rights
