"""The `math` reward: 1 if the final answer equals the label, by math-verify, else 0."""

import re
from typing import Any

from math_verify import parse, verify
from math_verify.errors import TimeoutException

from rl.rewards.text import final_text, right_answers
from rl.samples import Sample

SECONDS = 5  # for each parse and each comparison
SMALL = 1e-3  # below this, math-verify's six decimals would make different numbers equal
GSM8K_ENDING = re.compile(r"^#### *(\\?\$?-?[\d,./]+)\s*\Z", re.MULTILINE)
BASE = re.compile(r"\d+_\{?(\d+)\}?")
SPELLINGS = {  # that math-verify misreads
    r"(?<![A-Za-z\\])pi(?![A-Za-z])": r"\\pi ",
    r"√\s*(?:(\d+(?:\.\d+)?)|\(([^()]*)\))": r"\\sqrt{\1\2}",
    r"(?<=\d)\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?(?:\\? ?(?:grade|\\text\{ ?grade\}))?": "",
}

type Forms = list[Any]  # an answer as a sympy object, if it could be read as one, and then as text


def reward(sample: Sample) -> float:
    text = final_text(sample)
    if "\\boxed" not in text and (ending := GSM8K_ENDING.search(text)):
        text = _boxed(ending[1])
    try:
        given = _parse(text)
        return float(any(_equal(_parse(_boxed(right)), given) for right in right_answers(sample.label)))
    except TimeoutException:
        raise TimeoutError(f"math-verify gave up on the answer after {SECONDS} s") from None


def _boxed(answer: str) -> str:
    return answer if "\\boxed" in answer else f"\\boxed{{{answer.strip('$')}}}"


def _parse(text: str) -> Forms:
    """Text that cannot be read is no answer. A timeout is not an Exception, so it passes."""
    for spelling, latex in SPELLINGS.items():
        text = re.sub(spelling, latex, text)
    try:
        return parse(text, parsing_timeout=SECONDS, raise_on_error=True)
    except Exception:
        return []


def _equal(rights: Forms, givens: Forms) -> bool:
    bases = {match[1] for form in (*rights, *givens) if isinstance(form, str) and (match := BASE.fullmatch(form))}
    return len(bases) < 2 and any(_same_value(right, given) for right in rights for given in givens)


def _same_value(right: Any, given: Any) -> bool:
    """Forms that cannot be compared, such as a matrix and a set, differ."""
    try:
        if not verify(right, given, timeout_seconds=SECONDS, raise_on_error=True):
            return False
        if all(getattr(form, "is_number", False) and form.is_finite for form in (right, given)):
            size = abs(right.doit()).evalf()
            return not 0 < size < SMALL or bool(abs((given - right).doit()).evalf() < SMALL * size)
    except Exception:
        return False
    return True
