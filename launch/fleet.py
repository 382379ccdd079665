"""The sampler's replicas as one sampler. A sample depends on its seed alone, so any replica can draw it again."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from launch.crews import Crew
from rl.errors import WorkerLost
from rl.samples import Completion, Request, Sampling
from rl.sync.bundle import Shipment

ANSWER_MARGIN = 10.0  # beyond the stall timeout, so that a replica that can still answer says what is wrong


@dataclass
class _Replica:
    crew: Crew
    owed: dict[int, Request] = field(default_factory=dict)  # all that it has not returned
    unsent: dict[int, Request] = field(default_factory=dict)
    call: Any = None
    deadline: float = 0.0


class Fleet:
    """Implements `rl.workers.Sampler`."""

    def __init__(self, crews: Sequence[Crew], stall_timeout: float) -> None:
        self.replicas, self.patience, self.peak = list(map(_Replica, crews)), stall_timeout + ANSWER_MARGIN, 0
        self.adapter: Shipment

    def advance(self, new: Mapping[int, Request], sampling: Sampling, wait: float) -> dict[int, Completion]:
        for key, request in new.items():
            replica = self.replicas[request.group % len(self.replicas)]
            replica.owed[key] = replica.unsent[key] = request
        busy, done = [replica for replica in self.replicas if replica.owed], dict[int, Completion]()
        for replica in (replica for replica in busy if replica.call is None):
            (replica.call,) = replica.crew.submit("advance", replica.unsent, sampling, wait)
            replica.unsent, replica.deadline = {}, time.monotonic() + wait + self.patience
        answered = ray.wait([replica.call for replica in busy], timeout=2 * wait + 1)[0]
        for replica in busy:
            if replica.call in answered or time.monotonic() > replica.deadline:
                done |= self._collect(replica)
        return done

    def load_adapter(self, adapter: Shipment) -> None:
        self.adapter, self.replicas = adapter, [_Replica(replica.crew) for replica in self.replicas]
        for replica, calls in [(replica, self._send_adapter(replica)) for replica in self.replicas]:
            try:
                self._confirm(replica, calls)
            except WorkerLost as error:
                self._replace(replica, error)

    def peak_memory(self) -> int:
        return self.peak

    def _collect(self, replica: _Replica) -> dict[int, Completion]:
        call, replica.call = replica.call, None
        try:
            silence = f", after {self.patience:g} s without an answer; see --rollout.stall-timeout"
            (done,) = replica.crew.wait([call], "sampling", ANSWER_MARGIN, silence)
        except WorkerLost as error:
            self._replace(replica, error)
            return {}
        for key in done:
            del replica.owed[key]
        return done

    def _send_adapter(self, replica: _Replica) -> list[Any]:
        return replica.crew.submit("load_adapter", self.adapter) + replica.crew.submit("peak_memory")

    def _confirm(self, replica: _Replica, calls: list[Any]) -> None:
        self.peak = max(self.peak, replica.crew.wait(calls, "loading the adapter", self.patience)[1])

    def _replace(self, replica: _Replica, error: WorkerLost) -> None:
        while True:
            replica.crew.replace(error)
            try:
                self._confirm(replica, self._send_adapter(replica))
                break
            except WorkerLost as again:
                error = again
        replica.unsent = dict(replica.owed)
