"""Checks the tokens of a step that its backward pass cannot check."""

from lockstep.rl.algorithms.batch import to_datum
from lockstep.rl.exactness import Check, choose_checked, indices_to_check
from lockstep.rl.policy import Policy
from lockstep.rl.samples import Rollout


def check_stale_and_waiting(policy: Policy, rollout: Rollout, step: int, stale_share: float, seed: int) -> list[Check]:
    """Check the new tokens of the samples that wait for a later step, in a forward pass. A difference raises.

    If the step sampled under an earlier adapter, its own samples need such a pass too, and only a share is checked.
    """
    is_stale = rollout.weight_version != policy.weight_version
    by_noun = {"sample": rollout.samples if is_stale else (), "waiting sample": rollout.waiting}
    checks = []
    for noun, samples in by_noun.items():
        data = [to_datum(sample, step) for sample in samples]
        indices = indices_to_check(data)
        if is_stale:
            indices = [indices[chosen] for chosen in choose_checked(len(indices), stale_share, seed, step)]
        if indices:
            checks.append(policy.check_stale(data, rollout.weight_version, indices, noun))
    return checks
