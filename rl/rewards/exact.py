"""The `exact` reward: 1 if the final text is the label, else 0."""

from lockstep.rl.rewards.text import final_text, is_right
from lockstep.rl.samples import Sample


def reward(sample: Sample) -> float:
    return float(is_right(final_text(sample), sample.label))
