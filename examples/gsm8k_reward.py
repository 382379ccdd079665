"""A reward in two parts, which the run reports separately."""

import re

from lockstep import Sample
from lockstep.rl.rewards import math

ENDING = re.compile(r"\S\s+The answer is:? \$?-?\d+(?:,\d{3})*(?:\.\d+)?\.?\s*$")


def reward(sample: Sample) -> dict[str, float]:
    """`format`: the response stops by itself, on the sentence asked for. `correct`: it ends on the label's value."""
    if sample.truncated:
        return {"format": 0.0, "correct": 0.0}
    return {
        "format": 0.2 * bool(ENDING.search(sample.response)),
        "correct": math.reward(sample),
    }
