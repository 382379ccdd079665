"""Counts the work of whole steps and of partial rollouts on 8 x 8 responses of log-normal lengths. Needs no GPU.

python -m tests.rl.sampling.work
"""

import heapq
import random
from dataclasses import dataclass
from functools import cache

from lockstep.rl.config import Config
from tests.rl.sampling.scripted import ScriptedPolicy, sample_steps

PROMPT_LENGTH = 128
MAX_NEW_TOKENS = 6000


@dataclass(frozen=True)
class Work:
    decode_steps: float  # for each training step
    resumed_tokens: float  # for each trained token, as is the next
    forward_only_tokens: float
    staleness: float  # the mean of `rollout/staleness`


def dealt_lengths():
    """Return `length_of(seed)`. Every 64 seeds get the same lengths, of mean 1,760 and at most 4,570, reshuffled."""
    generator = random.Random(3)
    lengths = [int(generator.lognormvariate(7.2, 0.7)) for _ in range(64)]
    deck = []

    @cache
    def length_of(seed):
        if not deck:
            deck.extend(generator.sample(lengths, len(lengths)))
        return deck.pop()

    return length_of


def num_decode_steps(lengths, max_batch):
    """Return how long a batch takes if each request starts as soon as a place is free."""
    ends = [0] * max_batch
    for length in lengths:
        heapq.heapreplace(ends, ends[0] + length)
    return max(ends)


def count_work(num_steps, max_batch, **settings):
    """Count a run's work. That includes the groups which its last step leaves untrained."""
    config = Config(partial_rollouts=True, max_new_tokens=MAX_NEW_TOKENS, **settings)
    policy = ScriptedPolicy(dealt_lengths(), PROMPT_LENGTH)
    rollouts = [rollout for rollout, _ in sample_steps(policy, config, num_steps)]
    decode_steps = sum(num_decode_steps([length for _, length in requests], max_batch) for requests in policy.rounds)
    num_trained = sum(len(sample.response_tokens) for rollout in rollouts for sample in rollout.samples)
    num_forward_only = 0
    staleness = 0
    for step, rollout in enumerate(rollouts, 1):
        checked = [sample for sample in rollout.waiting if sample.spans[-1].step == step]
        num_forward_only += sum(PROMPT_LENGTH + len(sample.response_tokens) for sample in checked)
        staleness += step - 1 - min(sample.weight_version for sample in rollout.samples)
    return Work(
        decode_steps=decode_steps / num_steps,
        resumed_tokens=sum(rollout.partial.num_resumed_tokens for rollout in rollouts) / num_trained,
        forward_only_tokens=num_forward_only / num_trained,
        staleness=staleness / num_steps,
    )


if __name__ == "__main__":
    print("whole steps:", count_work(100, 64, max_wait_steps=0))
    for max_batch in (256, 64):
        print(f"partial rollouts, a batch of {max_batch}:", count_work(100, max_batch))
    print("a wait of 1 step, a batch of 128:", count_work(100, 128, max_wait_steps=1))
    print("spans of 1,760, a batch of 256:", count_work(100, 256, span_tokens=1760))
