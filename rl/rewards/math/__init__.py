"""The `math` reward: 1 if the answer that the response ends on equals the label, else 0.

`marks` and `prose` find the answer. `spelling` rewrites it and the label alike, `reading` turns each into one of the
`values`, and `comparison` compares those. What cannot be read whole is compared as text, never in part.
"""

from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from lockstep.rl.rewards.math.comparison import is_equal
from lockstep.rl.rewards.math.marks import final_answer, label_answer
from lockstep.rl.rewards.math.units import without_asked_scale
from lockstep.rl.rewards.text import final_text, right_answers, visible
from lockstep.rl.samples import Sample

SECONDS = 5  # for one response


def reward(sample: Sample) -> float:
    """Scores 1 or 0. An answer that takes too long to work out, such as a tower of powers, raises TimeoutError."""
    text = visible(final_text(sample))
    labels = right_answers(sample.label)
    try:
        return float(timeout(SECONDS)(_is_right)(text, labels, sample.rendered_prompt))
    except TimeoutException:
        raise TimeoutError(f"the math reward gave up on the answer after {SECONDS} s") from None


def _is_right(text: str, labels: list[str], question: str) -> bool:
    if text in labels:
        return True
    written = final_answer(text)
    wordings = dict.fromkeys([*written, *(without_asked_scale(wording, question) for wording in written)])
    return any(is_equal(label_answer(label), given) for label in labels for given in wordings)
