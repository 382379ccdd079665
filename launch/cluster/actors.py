"""Objects on Ray actors, called with a deadline."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed import DistError

from lockstep.rl.errors import RunError, UserError, WorkerFailed, WorkerLost
from lockstep.rl.flat_tensors import FlatTensors

FETCH_TIMEOUT = 600.0
MAX_CPU_THREADS = 8
DEATH_NOTICE_SECONDS = 5.0  # by which the news of a rank's death may trail the errors that it causes in the others
# It leaves the worker's process tree, which SGLang kills, and removes the folder once the worker's pipe closes.
JANITOR = 'trap "" TERM; exec 3<&0; (read -r _ <&3; rm -rf "$0") &'


def _host_class(name: str) -> Any:
    """Defined in here so that Ray sends it whole: a worker may not be able to import this project yet."""

    class Worker:
        def __init__(self, root: str, gpus: Sequence[Any], sharers: int, max_threads: int) -> None:
            # Ray puts the working directory first, and the worker must run the same Lockstep as the driver.
            sys.path.insert(0, root)
            os.environ["OMP_NUM_THREADS"] = str(max(1, min(len(os.sched_getaffinity(0)) // sharers, max_threads)))
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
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

        def start(self, factory: Callable[..., Any], *args: Any) -> None:
            self.hosted = factory(*args)

        def call(self, method: str, args: Sequence[Any]) -> Any:
            return getattr(self.hosted, method)(*args)

    Worker.__name__ = Worker.__qualname__ = name  # for `ps` and Ray's logs; a busy actor goes by the second
    return ray.remote(Worker)


def new_actor(name: str, where: PlacementGroupSchedulingStrategy, gpus: Sequence[Any], sharers: int) -> Any:
    """The placement group holds the GPUs. Ray itself cannot let two actors share several."""
    # Ray's head would keep a record of every call.
    options = _host_class(name).options(num_cpus=0, scheduling_strategy=where, enable_task_events=False)
    return options.remote(str(Path(__file__).parents[3]), gpus, sharers, MAX_CPU_THREADS)


@dataclass(frozen=True)
class _Stored(FlatTensors):
    """A bundle that is in Ray's object store already. It goes on as a reference, and its bytes once to each node."""

    origin: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return _fetch, (self.shapes, self.origin)


def _fetch(shapes: Any, origin: Any) -> FlatTensors:
    return replace(ray.get(origin, timeout=FETCH_TIMEOUT), shapes=shapes)


def results(references: Sequence[Any], role: str, activity: str, timeout: float, origin: str = "") -> list[Any]:
    """Fails with the first call that does, since the others may be waiting for its worker."""
    deadline = time.monotonic() + timeout
    pending = list(references)
    found = {}
    try:
        while pending:
            ready, pending = ray.wait(pending, timeout=max(0, deadline - time.monotonic()))
            if not ready:
                raise WorkerLost(f"The {role} did not finish {activity} in {timeout:g} s{origin}.")
            found[ready[0]] = ray.get(ready[0], timeout=FETCH_TIMEOUT)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | RunError):
            raise error.cause from None
        is_lost = isinstance(error.cause, DistError | TimeoutError) or _has_a_death(pending)
        raise (WorkerLost if is_lost else WorkerFailed)(f"The {role} failed in {activity}:\n{error}") from None
    except ray.exceptions.RayError as error:
        raise WorkerLost(f"The {role} died in {activity}; its last output is above.\n{error}") from None
    return [_Stored(**vars(found[r]), origin=r) if isinstance(found[r], FlatTensors) else found[r] for r in references]


def _has_a_death(references: list[Any]) -> bool:
    for reference in ray.wait(references, num_returns=len(references), timeout=DEATH_NOTICE_SECONDS)[0]:
        try:
            ray.get(reference, timeout=FETCH_TIMEOUT)
        except ray.exceptions.RayTaskError:
            continue
        except ray.exceptions.RayError:
            return True
    return False
