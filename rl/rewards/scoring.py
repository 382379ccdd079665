"""Finds a reward function and calls it. A reward that fails stops the run: it is never taken for a 0."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rl.errors import UserError
from rl.rewards.watchdog import OutOfTime, watchdog
from rl.samples import Row, Sample, Scored

BUILT_IN = {"math": "rl.rewards.math:reward"}


def resolve_reward(spec: str) -> str:
    """The same reward, named in a way that holds in any working directory."""
    location, _, name = spec.rpartition(":")
    return f"{Path(location).expanduser().resolve()}:{name}" if location.endswith(".py") else spec


def load_reward(spec: str) -> Callable[[Sample], Any]:
    location, _, name = BUILT_IN.get(spec, spec).rpartition(":")
    if not location or not name:
        raise UserError(f"--reward {spec} must be {', '.join(BUILT_IN)}, file.py:function or package.module:function.")
    if location.endswith(".py") and not Path(location).is_file():
        raise UserError(f"--reward {spec}: there is no file {location}.")
    try:
        module = _import(location)
    except (Exception, SystemExit) as error:
        raise UserError(f"--reward {spec} cannot be imported:\n{_own_traceback(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"--reward {spec}: {location} has no function {name}.")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise UserError(f"--reward {spec} must take one argument, the sample.") from None
    return function


def _import(location: str) -> ModuleType:
    """The user's folder goes last on the path, so that its files can be imported and shadow nothing."""
    sys.path.append(str(Path(location).parent if location.endswith(".py") else Path.cwd()))
    if not location.endswith(".py"):
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"lockstep_reward_{Path(location).stem}", location)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Scorer:
    def __init__(self, spec: str, timeout: float) -> None:
        self.spec, self.function, self.timeout = spec, load_reward(spec), timeout
        self.runner = asyncio.Runner()  # one loop for the run, since clients and semaphores bind to theirs

    def source(self) -> bytes:
        """The file that defines the user's reward, for noticing that it has changed."""
        path = getattr(inspect.getmodule(self.function), "__file__", None)
        return Path(path).read_bytes() if path and self.spec not in BUILT_IN else b""

    def check_labels(self, rows: Sequence[Row]) -> None:
        """The built-in rewards compare with a label. The user's own may not need one."""
        for row in rows if self.spec in BUILT_IN else ():
            if not (row.label.strip() if isinstance(row.label, str) else _is_finite_number(row.label)):
                problem = f"{row.source} has the label {row.label!r}, and the {self.spec} reward needs text or a number"
                raise UserError(f"{problem}. Name the label's column with --label-key.")

    def __call__(self, samples: Sequence[Sample]) -> list[Scored]:
        """Plain functions are called in turn, async ones all at once. Some call has to finish within each timeout."""
        results: dict[int, Any] = {}

        async def finish(index: int, pending: Awaitable[Any]) -> None:
            with self._reporting(samples[index]):
                results[index] = await pending
            made_progress()

        async def finish_all() -> None:
            await asyncio.gather(*(finish(index, pending) for index, pending in awaited.items()))

        try:
            with watchdog(self.timeout) as made_progress:
                awaited: dict[int, Any] = {}
                for index, sample in enumerate(samples):
                    with self._reporting(sample):
                        result = self.function(sample)
                    made_progress()
                    (awaited if inspect.isawaitable(result) else results)[index] = result
                if awaited:
                    self.runner.run(finish_all())
        except OutOfTime:
            stuck = next((sample for index, sample in enumerate(samples) if index not in results), samples[-1])
            limit = f"--reward-timeout is {self.timeout:g} s"
            raise UserError(f"The reward {self.spec} timed out {_where(stuck)}; {limit}.") from None
        return [self._scored(sample, results[index]) for index, sample in enumerate(samples)]

    @contextmanager
    def _reporting(self, sample: Sample) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            raise UserError(f"The reward {self.spec} failed {_where(sample)}:\n{_own_traceback(error)}") from None

    def _scored(self, sample: Sample, result: Any) -> Scored:
        values = result.values() if isinstance(result, Mapping) else [result]
        if not values or not all(map(_is_finite_number, values)):
            wanted = "a finite number or a dict of them"
            raise UserError(f"The reward {self.spec} returned {result!r} for {sample.source}, not {wanted}.")
        parts = {str(name): float(value) for name, value in result.items()} if isinstance(result, Mapping) else {}
        return Scored(sample, math.fsum(values), parts)


def _where(sample: Sample) -> str:
    return f"on a response to {sample.source} ({sample.response[:200]!r})"


def _is_finite_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, RuntimeError):
        return False


def _own_traceback(error: BaseException) -> str:
    """Only the frames of the user's code."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [f for f in summary.stack if f.filename != __file__ and "importlib" not in f.filename]
    return "".join(summary.format()).rstrip()
