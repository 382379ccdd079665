"""Ray actors that host one object each, and the waiting for their calls."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from rich.text import Text
from torch.distributed import DistError

from lockstep.rl.errors import RunError, UserError, WorkerFailed, WorkerLost
from lockstep.rl.flat_tensors import FlatTensors

FETCH_TIMEOUT = 600.0
MAX_CPU_THREADS = 8
DEATH_NOTICE_SECONDS = 5.0  # by which the news of a rank's death may trail the errors that it causes in the others
# It leaves the worker's process tree, which SGLang kills, and removes the folder once the worker's pipe closes.
JANITOR = 'trap "" TERM; exec 3<&0; (read -r _ <&3; rm -rf "$0") &'


def new_actor(
    name: str, bundle: PlacementGroupSchedulingStrategy, gpus: Sequence[Any], num_sharing_cores: int, is_async: bool
) -> Any:
    """Start an empty actor. The placement group holds its GPUs, since Ray cannot let two actors share several."""
    # With task events, Ray's head would keep a record of every call.
    actor_class = _actor_class(name, is_async).options(num_cpus=0, scheduling_strategy=bundle, enable_task_events=False)
    import_root = str(Path(__file__).parents[3])
    return actor_class.remote(import_root, gpus, num_sharing_cores, MAX_CPU_THREADS)


def wait_for(references: Sequence[Any], role: str, activity: str, timeout: float, advice: str = "") -> list[Any]:
    """Return the calls' results. Fail with the first call that does, since the others may be waiting for its worker."""
    deadline = time.monotonic() + timeout
    pending = list(references)
    results = {}
    try:
        while pending:
            ready, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
            if not ready:
                raise timed_out(role, activity, timeout, advice)
            results[ready[0]] = _with_reference(ray.get(ready[0], timeout=FETCH_TIMEOUT), ready[0])
    except ray.exceptions.RayError as error:
        raise translate_error(error, role, activity, other_calls=pending) from None
    return [results[reference] for reference in references]


def timed_out(role: str, activity: str, timeout: float, advice: str) -> WorkerLost:
    return WorkerLost(f"The {role} did not finish {activity} in {timeout:g} s{advice}.")


def translate_error(error: Any, role: str, activity: str, other_calls: Sequence[Any] = ()) -> Exception:
    """Turn one of Ray's errors into ours, which says whether another worker might do better."""
    if not isinstance(error, ray.exceptions.RayTaskError):
        return WorkerLost(f"The {role} died in {activity}; its last output is above.\n{error}")
    if isinstance(error.cause, UserError | RunError):
        return error.cause
    is_lost = isinstance(error.cause, DistError | TimeoutError) or _any_worker_died(other_calls)
    kind = WorkerLost if is_lost else WorkerFailed
    return kind(f"The {role} failed in {activity}:\n{Text.from_ansi(str(error)).plain}")


def _actor_class(name: str, is_async: bool) -> Any:
    """Define the class in here, so that Ray sends it whole: a worker may not be able to import this project yet."""

    class Host:
        def __init__(self, import_root: str, gpus: Sequence[Any], num_sharing_cores: int, max_threads: int) -> None:
            sys.path.insert(0, import_root)  # the worker must run the same Lockstep as the driver
            os.environ["PYTHONSAFEPATH"] = "1"  # or the processes that it starts import from the working directory
            own_cores = len(os.sched_getaffinity(0)) // num_sharing_cores
            os.environ["OMP_NUM_THREADS"] = str(max(1, min(own_cores, max_threads)))
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
            os.environ["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"  # an adapter is fetched while nothing else runs
            # Ray ends a worker without running its exit handlers, and SGLang leaves files behind in any case.
            scratch = tempfile.mkdtemp(prefix="lockstep-")
            os.environ["TMPDIR"] = scratch
            tempfile.tempdir = scratch
            self.janitor = subprocess.Popen(
                ["sh", "-c", JANITOR, scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

        def run(self, function: Callable[..., Any], *args: Any) -> Any:
            return function(*args)

        def start(self, factory: Callable[[], Any]) -> None:
            self.hosted = factory()

    class BlockingHost(Host):
        def call(self, method: str, arguments: tuple[Sequence[Any], Mapping[str, Any]]) -> Any:
            args, kwargs = arguments
            return getattr(self.hosted, method)(*args, **kwargs)

    class AsyncHost(Host):
        async def call(self, method: str, arguments: tuple[Sequence[Any], Mapping[str, Any]]) -> Any:
            args, kwargs = arguments
            return await getattr(self.hosted, method)(*args, **kwargs)

    host = AsyncHost if is_async else BlockingHost
    host.__name__ = name  # for `ps` and Ray's logs
    host.__qualname__ = name  # a busy actor goes by this one
    return ray.remote(host)


@dataclass(frozen=True)
class _StoredTensors(FlatTensors):
    """Tensors that are in Ray's object store already. They go on as a reference, and their bytes once to each node."""

    reference: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, (self.shapes, self.reference)


def _with_reference(result: Any, reference: Any) -> Any:
    if isinstance(result, FlatTensors):
        return _StoredTensors(result.shapes, result.dtype, result.data, reference)
    return result


def _fetch(shapes: Any, reference: Any) -> FlatTensors:
    return replace(ray.get(reference, timeout=FETCH_TIMEOUT), shapes=shapes)


def _any_worker_died(calls: Sequence[Any]) -> bool:
    if not calls:
        return False
    ended, _ = ray.wait(list(calls), num_returns=len(calls), timeout=DEATH_NOTICE_SECONDS)
    for call in ended:
        try:
            ray.get(call, timeout=FETCH_TIMEOUT)
        except ray.exceptions.RayTaskError:
            continue
        except ray.exceptions.RayError:
            return True
    return False
