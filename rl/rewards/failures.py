"""Shows why samples have no reward: each cause once, however many samples share it."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence

from rl.errors import UserError
from rl.samples import Scored

log = logging.getLogger(__name__)

CAUSES_SHOWN = 5
LONGEST_CAUSE = 6000  # characters
FRAME = re.compile(r'^ +(File ".*", line \d+).*\n(?:    .*\n)*([\w.]*)', re.MULTILINE)


def report_failures(scored: Sequence[Scored], max_share: float, what: str) -> None:
    """Warns of the samples of `what`, such as "step 3", that have no reward, and stops the run if they are too many."""
    causes: dict[str, list[Scored]] = defaultdict(list)
    for one in scored:
        if one.failure is not None:
            causes[_cause(one.failure)].append(one)
    if not causes:
        return
    groups = sorted(causes.values(), key=len, reverse=True)
    num_failed = sum(map(len, groups))
    lines = [f"The reward failed on {num_failed} of {len(scored)} samples of {what}."]
    for group in groups[:CAUSES_SHOWN]:
        sample, text = group[0].sample, group[0].failure or ""
        if len(text) > LONGEST_CAUSE:
            text = f"{text[: LONGEST_CAUSE // 2]}\n...\n{text[-LONGEST_CAUSE // 2 :]}"
        hint = " (--reward-timeout)" if text.startswith("timed out") else ""
        lines.append(f"{len(group)} like the response {sample.response[:200]!r} to {sample.source}:\n{text}{hint}")
    if rest := groups[CAUSES_SHOWN:]:
        lines.append(f"{sum(map(len, rest))} more, of {len(rest)} other causes.")
    if num_failed == len(scored):
        raise UserError("\n".join([*lines, "No sample has a reward, so the run cannot go on."]))
    if num_failed / len(scored) > max_share:
        raise UserError("\n".join([*lines, f"That is more than --reward-max-failures {max_share:g} allows."]))
    log.warning("\n".join(lines))


def _cause(failure: str) -> str:
    """The frames and the exception's type, without its message, which often quotes the sample."""
    return str(FRAME.findall(failure) or failure.partition(":")[0])
