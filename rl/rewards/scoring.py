"""Finds a reward and calls it in the pool."""

import functools
import inspect
import operator
import pickle
import pkgutil
import sys
from argparse import Namespace
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.rl.errors import UserError
from lockstep.rl.pool import Pool
from lockstep.rl.pool.user_code import pickled
from lockstep.rl.redaction import hide_secrets, looks_like_url
from lockstep.rl.rewards.forms import Form, form_of
from lockstep.rl.rewards.loading import did_you_mean, load_object, resolve_spec
from lockstep.rl.rewards.miles import miles_args, miles_sample
from lockstep.rl.rewards.results import Result, read_result
from lockstep.rl.rewards.sources import find_sources, source_of
from lockstep.rl.samples import Sample, Scored

BUILT_IN = {  # each compares with the label, and only the workers import it
    "math": "lockstep.rl.rewards.math:reward",
    "exact": "lockstep.rl.rewards.exact:reward",
    "f1": "lockstep.rl.rewards.f1:reward",
}
BY_PREFIX = {  # built-in too: each makes, of the whole spec, a reward that has `needs_label`
    "regex:": "lockstep.rl.rewards.regex:build",
}
SCHEMES = ("http://", "https://")
SPECS = f"{', '.join(BUILT_IN)}, regex:PATTERN, an http:// or https:// URL, file.py:function or package.module:function"


def resolve_reward(spec: str) -> str:
    """The same reward, named in a way that holds in any working directory."""
    if spec.startswith(tuple(BY_PREFIX)) or _is_service(spec):
        return spec
    return resolve_spec(spec)


class Scorer:
    """Scores samples with the run's reward, which is a --reward or a function."""

    def __init__(self, reward: str | Callable[..., Any], pool: Pool, settings: Mapping[str, Any]) -> None:
        self.needs_label = False
        self._pool = pool
        self._is_built_in = False
        self._source = b""
        self._imported_sources = b""
        if isinstance(reward, str) and (reward in BUILT_IN or reward.startswith(tuple(BY_PREFIX))):
            call = self._open_built_in(reward)
        elif isinstance(reward, str) and _is_service(reward):
            from lockstep.rl.rewards import service  # aiohttp is slow to import

            call = service.build(reward, pool.timeout)
        else:
            call = self._open_function(reward, settings)
        try:
            self._call = _Deferred(_unpickle_once, pickled(call))
        except Exception as error:
            fix = "Define it in a file, and name it as file.py:function"
            raise UserError(f"The reward cannot be sent to a worker process: {error}. {fix}.") from None
        pool.warm(self._call)

    def source(self) -> bytes:
        """The text that defines the user's reward, for noticing that it has changed."""
        return self._source

    def imported_sources(self) -> bytes:
        """A digest of the user's reward with the files that it imports and the values that it holds."""
        return self._imported_sources

    def submit(self, sample: Sample) -> Future[Scored]:
        """Starts to score a sample. The future never fails: a failure is in its result."""
        if self._is_built_in and sample.truncated:  # whatever it ends on is not its answer
            scored: Future[Scored] = Future()
            scored.set_result(Scored(sample, 0.0, {}))
            return scored
        return _scored(sample, self._pool.submit(operator.call, self._call, sample))

    def _open_built_in(self, spec: str) -> Callable[[Sample], Any]:
        self._is_built_in = True
        if spec in BUILT_IN:
            function: Any = _Deferred(pkgutil.resolve_name, BUILT_IN[spec])
            self.needs_label = True
        else:
            prefix = next(filter(spec.startswith, BY_PREFIX))
            build = pkgutil.resolve_name(BY_PREFIX[prefix])
            function = build(spec)
            self.needs_label = function.needs_label
        return functools.partial(_call, function, None)

    def _open_function(self, reward: str | Callable[..., Any], settings: Mapping[str, Any]) -> Callable[[Sample], Any]:
        if isinstance(reward, str):
            function = _load(reward)
            form = form_of(function, f"--reward {reward}")
            self._source = _named_file(reward)
        else:
            function = reward
            form = form_of(function, "The reward")
            self._source = source_of(function)
        sources = find_sources(reward, "--reward")
        self._pool.pin(sources.files)
        self._imported_sources = sources.digest
        args = miles_args(settings) if form is Form.MILES else None
        return functools.partial(_call, function, args)


def prepare_environment(environment: Any, given: Any, pool: Pool) -> bytes:
    """Check an environment's reward and pin its files in the pool. Return a digest of its code and values.

    `given` is the spec, the class or the instance that `environment` was loaded from. Call this before the pool is
    sent the environment.
    """
    if hasattr(environment, "reward"):
        form_of(environment.reward, "The environment's `reward`", allowed=(Form.SAMPLE,))
    sources = find_sources(given, "--environment")
    pool.pin(sources.files)
    return sources.digest


def score_with(function: Callable[[Sample], Any], sample: Sample, pool: Pool) -> Future[Scored]:
    """Start to score a sample with a reward that differs from sample to sample, such as an environment's method."""
    return _scored(sample, pool.submit(_call, function, None, sample))


def _scored(sample: Sample, call: Future[Result]) -> Future[Scored]:
    """Turn a call's result or failure into the scored sample. Cancelling that future cancels the call."""
    scored: Future[Scored] = Future()

    def finish(_: object) -> None:
        if not scored.set_running_or_notify_cancel():
            return
        error = call.exception()
        result = Result(None, failure=str(error)) if error else call.result()
        scored.set_result(Scored(sample, result.reward, result.parts, result.failure, result.unreachable))

    scored.add_done_callback(lambda _: call.cancel())
    call.add_done_callback(finish)
    return scored


@dataclass(frozen=True)
class _Deferred:
    """Unpickles as `make(argument)`. That work thus counts as a worker's import, outside the call's time limit."""

    make: Callable[[Any], Any]
    argument: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.make, (self.argument,)


@functools.cache
def _unpickle_once(data: bytes) -> Any:
    """Unpickle a reward once in each worker, so that a notebook function's globals last from call to call."""
    return pickle.loads(data)


def _call(function: Callable[..., Any], args: Namespace | None, sample: Sample) -> Result | Awaitable[Result]:
    """Calls a reward in a worker, in Miles' form if there are `args`."""

    async def finish(pending: Awaitable[Any]) -> Result:
        return read_result(await pending)

    returned = function(sample) if args is None else function(args, miles_sample(sample))
    return finish(returned) if inspect.isawaitable(returned) else read_result(returned)


def _is_service(spec: str) -> bool:
    """Whether a spec is a service's URL. A mistyped one is refused here, since the file loader would print it whole."""
    if spec.lower().startswith(SCHEMES):
        return True
    if looks_like_url(spec):
        raise UserError(f"--reward {hide_secrets(spec)} must be {SPECS}.")
    return False


def _load(spec: str) -> Any:
    if ":" not in spec:
        raise UserError(f"--reward {spec} must be {SPECS}.{did_you_mean(spec.lower(), BUILT_IN)}")
    return load_object(spec, "--reward")


def _named_file(spec: str) -> bytes:
    """The text of the whole file that a spec names."""
    location = resolve_spec(spec).rpartition(":")[0]
    path = location if location.endswith(".py") else getattr(sys.modules[location], "__file__", None)
    return Path(path).read_bytes() if path and Path(path).is_file() else b""
