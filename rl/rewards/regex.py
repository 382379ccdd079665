"""The `regex:PATTERN` reward: 1 if the final text matches and, given a group, the last match captures the label."""

import re
from dataclasses import dataclass

from rl.errors import UserError
from rl.rewards.text import final_text, is_right
from rl.samples import Sample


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
        return float(is_right(matches[-1][1] or "", sample.label))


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
