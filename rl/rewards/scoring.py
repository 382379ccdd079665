"""Finds a reward and calls it in the pool. A reward that fails is shown and counted: it is never taken for a 0."""

import difflib
import functools
import inspect
import logging
import operator
import pickle
import pkgutil
import re
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from rl.errors import UserError
from rl.pool import Pool
from rl.rewards.loading import load_object, resolve_spec
from rl.rewards.miles import miles_args, miles_sample
from rl.rewards.results import Result, keyed, summed
from rl.samples import Sample, Scored

log = logging.getLogger(__name__)

BUILT_IN = {  # each compares with the label, and only the workers import it
    "math": "rl.rewards.math:reward",
    "exact": "rl.rewards.exact:reward",
    "f1": "rl.rewards.f1:reward",
}
BY_PREFIX = {  # each makes, of the whole spec, a reward that has `needs_label`
    "regex:": "rl.rewards.regex:build",
    "http://": "rl.rewards.service:build",
    "https://": "rl.rewards.service:build",
}
CAUSES_SHOWN = 3
LONGEST_CAUSE = 6000  # characters


def resolve_reward(spec: str) -> str:
    """The same reward, named in a way that holds in any working directory."""
    return spec if spec.startswith(tuple(BY_PREFIX)) else resolve_spec(spec)


class Scorer:
    def __init__(self, reward: str | Callable[..., Any], pool: Pool, settings: Mapping[str, Any]) -> None:
        self._pool, self._source, self.needs_label = pool, b"", False
        args, read = None, summed
        if isinstance(reward, str) and reward in BUILT_IN:
            function: Any = _Deferred(pkgutil.resolve_name, BUILT_IN[reward])
            self.needs_label = True
        elif isinstance(reward, str) and (prefix := next(filter(reward.startswith, BY_PREFIX), None)):
            function = pkgutil.resolve_name(BY_PREFIX[prefix])(reward)
            self.needs_label, read = function.needs_label, keyed
        else:
            function, name = (
                (_load(reward), f"--reward {reward}") if isinstance(reward, str) else (reward, "The reward")
            )
            if _has_miles_form(function, name):
                args, read = miles_args(settings), keyed
            self._source = _source(function, reward)
        try:
            self._call = _Deferred(_unpickle_once, cloudpickle.dumps(functools.partial(_call, function, args, read)))
        except Exception as error:
            fix = "Define it in a file, and name it as file.py:function"
            raise UserError(f"The reward cannot be sent to a worker process: {error}. {fix}.") from None
        pool.warm(self._call)

    def source(self) -> bytes:
        """The text that defines the user's reward, for noticing that it has changed."""
        return self._source

    def submit(self, sample: Sample) -> Future[Scored]:
        """The future never fails: a failure is in its result."""
        scored: Future[Scored] = Future()
        scored.set_running_or_notify_cancel()

        def finish(call: Future[Result]) -> None:
            error = call.exception()
            scored.set_result(Scored(sample, None, {}, str(error)) if error else Scored(sample, *call.result()))

        self._pool.submit(operator.call, self._call, sample).add_done_callback(finish)
        return scored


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
    for index, (first, *others) in enumerate(groups[: 4 * CAUSES_SHOWN]):
        sample, text = first.sample, first.failure or ""
        if index >= CAUSES_SHOWN:
            text = text.rpartition("\n")[2][:200]
        elif len(text) > LONGEST_CAUSE:
            text = f"{text[: LONGEST_CAUSE // 2]}\n...\n{text[-LONGEST_CAUSE // 2 :]}"
        lines.append(
            f"{1 + len(others)} like this, on the response {sample.response[:200]!r} to {sample.source}:\n{text}"
        )
    if rest := groups[4 * CAUSES_SHOWN :]:
        lines.append(f"{sum(map(len, rest))} more, with {len(rest)} other causes.")
    if any("timed out after" in cause and "math-verify" not in cause for cause in causes):
        lines.append("If the reward needs longer, raise --reward-timeout.")
    if num_failed == len(scored):
        raise UserError("\n".join([*lines, "No sample has a reward, so the run cannot go on."]))
    if num_failed / len(scored) > max_share:
        raise UserError("\n".join([*lines, f"That is more than --reward-max-failures {max_share:g} allows."]))
    log.warning("\n".join(lines))


def _cause(failure: str) -> str:
    """A traceback's frames and its exception's type. The message is left out, since it often quotes the sample."""
    frames = re.findall(r'^ +File ".*", line \d+.*\n(?: .*\n)*([\w.]*)', failure, re.MULTILINE)
    places = re.findall(r'^ +File ".*", line \d+', failure, re.MULTILINE)
    return "\n".join(places + frames) if places else re.sub(r"'.*'|\".*\"", "", failure)


@dataclass(frozen=True)
class _Deferred:
    """Unpickles as `make(argument)`, which so counts as a worker's import and not as part of a call."""

    make: Callable[[Any], Any]
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, (self.argument,)


@functools.cache
def _unpickle_once(pickled: bytes) -> Any:
    """A function from a notebook travels with its globals, which thus last from call to call as a module's do."""
    return pickle.loads(pickled)


def _call(function: Callable[..., Any], args: Namespace | None, read: Callable[[Any], Result], sample: Sample) -> Any:
    async def finish(pending: Awaitable[Any]) -> Result:
        return read(await pending)

    returned = function(sample) if args is None else function(args, miles_sample(sample))
    return finish(returned) if inspect.isawaitable(returned) else read(returned)


def _load(spec: str) -> Any:
    if ":" not in spec:
        forms = f"{', '.join(BUILT_IN)}, regex:PATTERN, a URL, file.py:function or package.module:function"
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(spec.lower(), BUILT_IN, 1))
        raise UserError(f"--reward {spec} must be {forms}.{hint}")
    return load_object(spec, "--reward")


def _has_miles_form(function: Any, name: str) -> bool:
    if callable(function) and not inspect.isclass(function):
        with suppress(TypeError, ValueError):
            signature = inspect.signature(function)
            if list(signature.parameters)[:2] != ["args", "sample"]:
                with suppress(TypeError):
                    signature.bind(None)
                    return False
            signature.bind(None, None)
            return True
    raise UserError(f"{name} must be a function of (sample), or of (args, sample) as in Miles.")


def _source(function: Any, reward: str | Callable[..., Any]) -> bytes:
    """A spec stands for its whole file. A callable stands for its own lines, since its file also holds settings."""
    while isinstance(function, functools.partial):
        function = function.func
    with suppress(OSError, TypeError):
        if not isinstance(reward, str):
            return inspect.getsource(function if inspect.isroutine(function) else type(function)).encode()
        location = resolve_spec(reward).rpartition(":")[0]
        return Path(location if location.endswith(".py") else inspect.getfile(sys.modules[location])).read_bytes()
    return b""
