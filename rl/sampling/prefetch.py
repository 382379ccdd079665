"""The sampler's side of the loop: loading adapters, sampling steps and evaluating, in the order asked for.

With --max-staleness that happens on a thread, beside training. The order alone decides which adapter a step is sampled
under, so timing changes nothing.
"""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

from lockstep.rl.algorithms.table import algorithm_of, groups_to_train
from lockstep.rl.config import Config
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.run_checkpoint import Position
from lockstep.rl.protocols import Sampler
from lockstep.rl.run.metrics import Metrics, Stopwatch
from lockstep.rl.samples import Group, Sampling
from lockstep.rl.sampling.episodes import Rollout
from lockstep.rl.sampling.evaluation import evaluate
from lockstep.rl.task.task import Task


@dataclass(frozen=True)
class Batch:
    position: Position  # its step, and the data position after it
    version: int
    rollouts: list[Rollout]  # whose rewards may still be worked out
    times: Metrics

    def groups(self) -> list[Group]:
        return [group for rollout in self.rollouts for group in rollout.groups()]


class Producer:
    def __init__(self, config: Config, task: Task, sampler: Sampler, start: Position) -> None:
        self.config = config
        self.task = task
        self.sampler = sampler
        self.thread = ThreadPoolExecutor(1, "sampling") if config.max_staleness else None
        self.stop = threading.Event()
        self.loads = deque[Future[None]]()
        self.batches = deque[Future[Batch]]()
        self.version = -1
        self.last_ordered = start.step
        self.data_position = start.data
        self.published = deque[AdapterUpdate](maxlen=config.max_staleness + 1)  # the latest last

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        if self.thread:
            self.thread.shutdown(cancel_futures=True)

    def publish(self, adapter: AdapterUpdate) -> None:
        """Whatever is asked for from now on is sampled under this adapter."""
        self.version = adapter.version
        self.published.append(adapter)
        self.loads.append(self._in_turn(self.sampler.load_adapter, adapter))

    def take(self, step: int) -> Batch:
        """Also starts on the steps that may be sampled under the present adapter."""
        assert step == self.version + 1
        self.order_steps()
        return self._result(self.batches.popleft())

    def order_steps(self) -> None:
        """Start on the steps that are sampled under the present adapter."""
        while self.last_ordered < min(self.version + 1 + self.config.max_staleness, self.config.steps):
            self.last_ordered += 1
            self.batches.append(self._in_turn(self._sample, self.last_ordered, self.version))

    def adapters_before(self, version: int) -> tuple[FlatTensors, ...]:
        """Those that the steps after this version are still sampled under, the latest first."""
        earlier = [adapter for adapter in reversed(self.published) if adapter.version < version]
        return tuple(FlatTensors.joined(adapter.buckets) for adapter in earlier[: self.config.max_staleness])

    def evaluate(self, announce: Callable[[str], None]) -> Metrics:
        return self._result(
            self._in_turn(evaluate, self.config, self.task, self.sampler, self.version, announce, self.stop)
        )

    def _in_turn[T](self, work: Callable[..., T], *args: Any) -> Future[T]:
        if self.thread:
            return self.thread.submit(work, *args)
        (done := Future[T]()).set_result(work(*args))
        return done

    def _result[T](self, future: Future[T]) -> T:
        """A load that failed is the cause of whatever follows it. All that the thread waits for has a deadline."""
        future.exception()
        while self.loads and self.loads[0].done():
            self.loads.popleft().result()
        return future.result()

    def _sample(self, step: int, version: int) -> Batch:
        """Only dynamic sampling needs the rewards at once, and more than one round."""
        config = self.config
        task = self.task
        rollouts = list[Rollout]()
        timed = Stopwatch(lambda phase: None)
        sampling = Sampling(config.max_new_tokens, config.temperature, task.chat.stop_tokens)
        count = config.prompts_per_step
        for done in range(config.max_sampling_rounds if algorithm_of(config).dynamic_sampling else 1):
            with timed("reward"):
                groups = [group for rollout in rollouts for group in rollout.groups()]
            if len(groups_to_train(groups, config)) == count:
                break
            prompts, self.data_position = task.prompts.take(self.data_position, count, config.seed)
            stream = config.seed, step
            rollouts.append(Rollout(task, prompts, config.samples_per_prompt, sampling, stream, version, done * count))
            with timed("rollout"):
                rollouts[-1].sample(self.sampler, self.stop)
        return Batch(Position(step, self.data_position), version, rollouts, timed.times)
