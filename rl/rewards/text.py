"""What the text rewards share: which part of a response they grade, and what a label stands for."""

import re
import unicodedata
from decimal import Decimal
from typing import Any

from lockstep.rl.rewards.numerals import SPACES, plain_number
from lockstep.rl.samples import Sample

# Soft hyphens, zero-width spaces, direction marks and byte-order marks. The joiners stay: they are part of spelling.
INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
SPACE = re.compile(f"[{SPACES}]")
# Programs write an exponent with a sign and two digits. `2e3` may be a code, and `1_000` a name.
MAY_BE_CODE = re.compile(r"[eE](?![+-]\d\d)|_|^[+.]")


def final_text(sample: Sample) -> str:
    """Return the response's text after its thinking, or "" if the thinking never ended."""
    _, closed, answer = sample.response.rpartition("</think>")
    if sample.trace:  # each of an agent's calls has a thinking mode of its own
        opened_by_prompt = sample.trace.starts_in_thinking
    else:
        opened_by_prompt = sample.rendered_prompt.rstrip().endswith("<think>")
    still_open = "<think>" in answer or (opened_by_prompt and not closed)
    return "" if still_open else answer


def visible(text: str) -> str:
    """The text without the differences that no reader sees: hidden marks, kinds of space and composed accents."""
    text = INVISIBLE.sub("", text)
    text = SPACE.sub(" ", text)
    text = text.replace("\r\n", "\n")
    return unicodedata.normalize("NFC", text).strip()


def right_answers(label: Any) -> list[str]:
    """The label as texts. A list means any of its items, and a float has no exponent."""
    if isinstance(label, list | tuple):
        return [answer for item in label for answer in right_answers(item)]
    text = format(Decimal(str(label)), "f") if isinstance(label, float) else visible(str(label))
    if label is None or not text:
        raise ValueError(f"the label is {label!r}, so there is nothing to compare with")
    return [text]


def right_spellings(label: Any) -> list[str]:
    """The right answers, and each number among them also without the format that its file gave it."""
    spellings = [str(label)] if isinstance(label, float) else []  # with an exponent, as JSON has it
    for answer in right_answers(label):
        spellings.append(answer)
        number = plain_number(answer)
        if number and not MAY_BE_CODE.search(answer):
            spellings.append(number)
            spellings.append(number.removesuffix(".0"))
    return spellings


def is_right(answer: str, label: Any) -> bool:
    """Whether the answer reads exactly as the label does."""
    return visible(answer) in right_spellings(label)
