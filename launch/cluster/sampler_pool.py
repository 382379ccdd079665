"""The sampler's replicas as one sampler. A sample depends on its seed alone, so any replica can draw it again."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from lockstep.launch.cluster.actor_group import ActorGroup
from lockstep.rl.errors import WorkerLost
from lockstep.rl.flat_tensors import AdapterUpdate
from lockstep.rl.samples import Completion, Request, Sampling

ANSWER_MARGIN = 10.0  # beyond the stall timeout, so that a replica that can still answer says what is wrong


@dataclass
class _Replica:
    crew: ActorGroup
    owed: dict[int, Request] = field(default_factory=dict)  # all that it has not returned
    unsent: dict[int, Request] = field(default_factory=dict)
    call: Any = None
    deadline: float = 0.0


class SamplerPool:
    """Implements `rl.protocols.Sampler`."""

    def __init__(self, crews: Sequence[ActorGroup], stall_timeout: float) -> None:
        self.replicas = list(map(_Replica, crews))
        self.patience = stall_timeout + ANSWER_MARGIN
        self.peak = 0
        self.adapter: AdapterUpdate

    def advance(self, new: Mapping[int, Request], sampling: Sampling, wait: float) -> dict[int, Completion]:
        for key, request in new.items():
            replica = self.replicas[request.group % len(self.replicas)]
            replica.owed[key] = replica.unsent[key] = request
        busy = [replica for replica in self.replicas if replica.owed]
        done = dict[int, Completion]()
        for replica in (replica for replica in busy if replica.call is None):
            (replica.call,) = replica.crew.submit("advance", replica.unsent, sampling, wait)
            replica.unsent = {}
            replica.deadline = time.monotonic() + wait + self.patience
        answered = ray.wait([replica.call for replica in busy], timeout=2 * wait + 1)[0]
        for replica in busy:
            if replica.call in answered or time.monotonic() > replica.deadline:
                done |= self._collect(replica)
        return done

    def load_adapter(self, adapter: AdapterUpdate) -> None:
        self.adapter = adapter
        self.replicas = [_Replica(replica.crew) for replica in self.replicas]
        for replica, calls in [(replica, self._send_adapter(replica)) for replica in self.replicas]:
            try:
                self._confirm(replica, calls)
            except WorkerLost as error:
                self._replace(replica, error)

    def peak_memory(self) -> int:
        return self.peak

    def _collect(self, replica: _Replica) -> dict[int, Completion]:
        call = replica.call
        replica.call = None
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
