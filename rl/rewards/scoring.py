"""Finds a reward and calls it in the pool. A reward that fails is shown and counted: it is never taken for a 0."""

import difflib
import functools
import inspect
import operator
import pickle
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rl.errors import UserError
from rl.pool import Pool
from rl.pool.user_code import FILES, pickled
from rl.rewards.loading import load_object, resolve_spec
from rl.rewards.miles import miles_args, miles_sample
from rl.rewards.results import Result, keyed, summed
from rl.samples import Sample, Scored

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
            self._call = _Deferred(_unpickle_once, pickled(functools.partial(_call, function, args, read)))
        except Exception as error:
            fix = "Define it in a file, and name it as file.py:function"
            raise UserError(f"The reward cannot be sent to a worker process: {error}. {fix}.") from None
        pool.warm(self._call)

    def source(self) -> bytes:
        """The text that defines the user's reward, for noticing that it has changed."""
        return self._source

    def submit(self, sample: Sample) -> Future[Scored]:
        """The future never fails: a failure is in its result."""
        return _scored(sample, self._pool.submit(operator.call, self._call, sample))


def score_with(function: Callable[[Sample], Any], sample: Sample, pool: Pool) -> Future[Scored]:
    """As `Scorer.submit`, for a reward that differs from sample to sample, such as an environment's method."""
    return _scored(sample, pool.submit(_call, function, None, summed, sample))


def source_of(found: Any) -> bytes:
    """The user's file if `found` was loaded from one. Otherwise its own lines, since a script also holds settings."""
    while isinstance(found, functools.partial):
        found = found.func
    if file := FILES.get(getattr(found, "__module__", "")):
        return file.source
    with suppress(OSError, TypeError):
        return inspect.getsource(found if inspect.isroutine(found) or inspect.isclass(found) else type(found)).encode()
    return b""


def _scored(sample: Sample, call: Future[Result]) -> Future[Scored]:
    scored: Future[Scored] = Future()
    scored.set_running_or_notify_cancel()

    def finish(_: object) -> None:
        error = call.exception()
        scored.set_result(Scored(sample, None, {}, str(error)) if error else Scored(sample, *call.result()))

    call.add_done_callback(finish)
    return scored


@dataclass(frozen=True)
class _Deferred:
    """Unpickles as `make(argument)`, which so counts as a worker's import and not as part of a call."""

    make: Callable[[Any], Any]
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, (self.argument,)


@functools.cache
def _unpickle_once(data: bytes) -> Any:
    """A function from a notebook travels with its globals, which thus last from call to call as a module's do."""
    return pickle.loads(data)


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
    """A spec stands for the whole file that it names."""
    if not isinstance(reward, str):
        return source_of(function)
    location = resolve_spec(reward).rpartition(":")[0]
    path = location if location.endswith(".py") else getattr(sys.modules[location], "__file__", None)
    return Path(path).read_bytes() if path and Path(path).is_file() else b""
