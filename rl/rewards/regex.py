"""The `regex:PATTERN` reward: 1 if the final text matches and, given a group, the last match captures the label."""

import re
from dataclasses import dataclass

from lockstep.rl.errors import UserError
from lockstep.rl.rewards.numerals import MINUS_SIGNS
from lockstep.rl.rewards.text import final_text, is_right
from lockstep.rl.samples import Sample

NUMBER = re.compile(
    rf"""
    (?: (?<![\w)\-]) [\-{MINUS_SIGNS}] )?
    (?: \d{{1,3}} (?:,\d{{3}})+ (?!\d) | \d+ | (?<![\w.]) (?=\.\d) )
    (?: \.\d+ )*
    (?: [eE][+-]?\d+\b )?
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Regex:
    pattern: re.Pattern[str]

    @property
    def needs_label(self) -> bool:
        return self.pattern.groups > 0

    def __call__(self, sample: Sample) -> float:
        text = final_text(sample).strip()
        matches = list(self.pattern.finditer(text)) if text else []
        if not matches or not self.needs_label:
            return float(bool(matches))
        return float(is_right(_captured(matches[-1]), sample.label))


def build(spec: str) -> Regex:
    try:
        pattern = re.compile(spec.removeprefix("regex:"))
    except (re.error, OverflowError, RecursionError) as error:
        raise UserError(f"--reward {spec} is not a regular expression: {error}.") from None
    if not pattern.pattern:
        raise UserError(r"--reward regex: needs a pattern, as in 'regex:Answer: (\w+)'.")
    if pattern.groups > 1:
        raise UserError(f"--reward {spec} has {pattern.groups} groups. Keep the answer's, and write others as (?:...).")
    return Regex(pattern)


def _captured(match: re.Match[str]) -> str:
    """The group's text, with the rest of a number that the match cuts: `(\\d+)` reads neither -5 as 5 nor 3.14 as 14.

    A part of the number that the pattern matches outside its group is left out, since the pattern asks for that.
    """
    if not match[1]:
        return ""
    start, end = match.span(1)
    for number in NUMBER.finditer(match.string):
        if number.start() < start < number.end() and start == match.start():
            start = number.start()
        if number.start() < end < number.end() and end == match.end():
            end = number.end()
    return match.string[start:end]
