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

from rl.algorithms import algorithm_of, groups_to_train
from rl.collect import Rollout
from rl.config import Config
from rl.evaluation import evaluate
from rl.run.checkpoints import Position
from rl.run.metrics import Metrics, Stopwatch
from rl.samples import Group, Sampling
from rl.sync.bundle import Bundle, Shipment
from rl.task import Task
from rl.workers import Sampler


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
        self.config, self.task, self.sampler = config, task, sampler
        self.thread = ThreadPoolExecutor(1, "sampling") if config.max_staleness else None
        self.stop, self.loads, self.batches = threading.Event(), deque[Future[None]](), deque[Future[Batch]]()
        self.version, self.last_ordered, self.data_position = -1, start.step, start.data
        self.published = deque[Shipment](maxlen=config.max_staleness + 1)  # the latest last

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop.set()
        if self.thread:
            self.thread.shutdown(cancel_futures=True)

    def publish(self, adapter: Shipment) -> None:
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

    def adapters_before(self, version: int) -> tuple[Bundle, ...]:
        """Those that the steps after this version are still sampled under, the latest first."""
        earlier = [adapter for adapter in reversed(self.published) if adapter.version < version]
        return tuple(Bundle.joined(adapter.buckets) for adapter in earlier[: self.config.max_staleness])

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
        config, task, rollouts, timed = self.config, self.task, list[Rollout](), Stopwatch(lambda phase: None)
        sampling, count = (
            Sampling(config.max_new_tokens, config.temperature, task.chat.stop_tokens),
            config.prompts_per_step,
        )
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
