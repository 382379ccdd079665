"""What it means when the reward, the environment or the agent fails: the sample is penalized, shown and counted."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from lockstep.rl.errors import UserError
from lockstep.rl.samples import Group, Scored

log = logging.getLogger(__name__)

CAUSES_SHOWN = 5
LONGEST_CAUSE = 6000  # characters
LONGEST_LINE = 300
FRAME = re.compile(r'^ +(File ".*", line \d+).*\n(?:    .*\n)*([\w.]*)', re.MULTILINE)
IN_A_STEP = "In the environment's step: "  # starts the failure of a step
IN_THE_AGENT = "In the agent: "
PLACE = re.compile(rf"\A(?:{IN_A_STEP}|{IN_THE_AGENT}|In the reward \S+: )?")
OVERRUN = "The agent failed on {} of {} samples of {} after a call beyond --max-new-tokens or --max-turns, most with {}"
PERHAPS_NO_RETURN = (
    "The reward returned None for %d of %d samples of %s, which leaves them out, and %g for all others. "
    "Does it lack a `return` for wrong answers?"
)


def penalize_failures(group: Group) -> Group:
    """Gives each failed sample the lower of 0 and the group's worst reward, so that breaking the grader never pays.

    A sample that an unreachable service never got is not to blame, and stays without a reward.
    """
    penalty = min([0.0, *_given_rewards(group)])
    return tuple(one if one.failure is None or one.unreachable else replace(one, reward=penalty) for one in group)


def report_failures(
    scored: Sequence[Scored], max_share: float, what: str, waiting: Sequence[Scored] = (), has_waited: bool = False
) -> None:
    """Warns of the failed samples of `what`, such as "step 3", and stops the run if they are too many.

    Partial rollouts tend to put long responses in the same step. So their failures must also be too many among
    `scored` and the finished samples that are `waiting`. And a step may lack any reward, if one of those has one or if
    a part of it `has_waited`.
    """
    failed = [one for one in scored if one.failure is not None]
    given = _given_rewards(scored)
    num_declined = len(scored) - len(failed) - len(given)
    broken = [one for one in failed if not _has_overrun(one)]
    lines = _describe(broken, len(scored), what) if broken else []
    if overrun := list(filter(_has_overrun, failed)):
        last_line = (_by_cause(overrun)[0][0].failure or "").splitlines()[-1]
        lines.append(OVERRUN.format(len(overrun), len(scored), what, last_line[:LONGEST_LINE]))
    if not given and not overrun:
        if num_declined:
            lines.append(f"The reward returned None for {num_declined} of {len(scored)} samples of {what}.")
        if not (has_waited or _given_rewards(waiting)):
            raise UserError("\n".join([*lines, "No sample has a reward, so the run cannot go on."]))
    if min(_failed_share(scored), _failed_share([*scored, *waiting])) > max_share:
        raise _too_many(lines, max_share)
    if lines:
        log.warning("\n".join(lines))
    if num_declined and len(set(given)) == 1 and given[0] > 0:
        log.warning(PERHAPS_NO_RETURN, num_declined, len(scored), what, given[0])


def in_reward(name: str) -> str:
    """Return the words that start the failure of one reward among several."""
    return f"In the reward {name}: "


def is_agents_failure(scored: Scored) -> bool:
    return (scored.failure or "").startswith(IN_THE_AGENT)


def has_timed_out(scored: Scored) -> bool:
    return PLACE.sub("", scored.failure or "").startswith("timed out")


def limit_time_outs(timed_out: Sequence[Scored], num_samples: int, max_share: float) -> None:
    """Stops the run once the time-outs alone are too many, since each further one would take as long again."""
    if len(timed_out) / num_samples > max_share:
        raise _too_many(_describe(timed_out, num_samples, "a batch, and the rest was not waited for"), max_share)


def _failed_share(scored: Sequence[Scored]) -> float:
    return sum(one.failure is not None and not _has_overrun(one) for one in scored) / len(scored)


def _has_overrun(scored: Scored) -> bool:
    """Whether an agent failed once the model had used up its tokens or turns. That is for the model to unlearn."""
    return scored.sample.trace is not None and scored.sample.trace.has_overrun


def _given_rewards(scored: Sequence[Scored]) -> list[float]:
    """The rewards that are no penalties."""
    return [one.reward for one in scored if one.reward is not None and one.failure is None]


def _too_many(lines: list[str], max_share: float) -> UserError:
    return UserError("\n".join([*lines, f"That is more than --reward-max-failures {max_share:g} allows."]))


def _describe(failed: Sequence[Scored], num_samples: int, what: str) -> list[str]:
    """Lines that show each cause once, however many samples share it."""
    commonest_first = _by_cause(failed)
    culprits = " or ".join(sorted({"agent" if is_agents_failure(scored) else "reward" for scored in failed}))
    lines = [f"The {culprits} failed on {len(failed)} of {num_samples} samples of {what}."]
    for alike in commonest_first[:CAUSES_SHOWN]:
        sample = alike[0].sample
        text = alike[0].failure or ""
        if len(text) > LONGEST_CAUSE:
            text = f"{text[: LONGEST_CAUSE // 2]}\n...\n{text[-LONGEST_CAUSE // 2 :]}"
        limit = "--agent-timeout" if is_agents_failure(alike[0]) else "--reward-timeout"
        hint = f" ({limit})" if has_timed_out(alike[0]) else ""
        lines.append(f"{len(alike)} like the response {sample.response[:200]!r} to {sample.source}:\n{text}{hint}")
    rest = commonest_first[CAUSES_SHOWN:]
    if rest:
        lines.append(f"{sum(map(len, rest))} more, of {len(rest)} other causes.")
    return lines


def _by_cause(failed: Sequence[Scored]) -> list[list[Scored]]:
    """Group samples by the causes of their failures, the commonest first."""
    by_cause: dict[str, list[Scored]] = defaultdict(list)
    for scored in failed:
        by_cause[_cause(scored.failure or "")].append(scored)
    return sorted(by_cause.values(), key=len, reverse=True)


def _cause(failure: str) -> str:
    """What failures of one cause share: the frames and the exception's type. The message often quotes the sample."""
    message = PLACE.sub("", failure)
    return str(FRAME.findall(failure) or failure.removesuffix(message) + message.partition(":")[0])
