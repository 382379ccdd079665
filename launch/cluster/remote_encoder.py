"""The vision tower's actor as an encoder. It holds no state, so a replacement simply encodes the image again."""

import threading

import numpy as np

from lockstep.launch.cluster.actor_group import ActorGroup, load_side_by_side, measure_side_by_side
from lockstep.launch.memory.estimate import Estimate
from lockstep.launch.memory.footprint import tower_bytes, tower_limit
from lockstep.rl.errors import UserError, WorkerLost
from lockstep.rl.memory.units import GIB
from lockstep.rl.protocols import Encoder
from lockstep.rl.task.model import PolicyModel


class RemoteEncoder:
    """An `rl.protocols.Encoder`. A tower that was not planned for starts at the first image, if there is room."""

    def __init__(self, actor: ActorGroup[Encoder], model: PolicyModel, estimate: Estimate) -> None:
        self._actor = actor
        self._model = model
        self._estimate = estimate
        self._is_started = estimate.tower is not None
        self._one_call_at_a_time = threading.Lock()

    def encode(self, patches: np.ndarray, rows: int, columns: int, for_teacher: bool = False) -> np.ndarray:
        with self._one_call_at_a_time:
            if not self._is_started:
                self._start()
            while True:
                try:
                    call = self._actor.submit(Encoder.encode, patches, rows, columns, for_teacher)
                    return self._actor.result(call, "encoding an image").copy()  # or it would pin Ray's object store
                except WorkerLost as error:
                    self._is_started = False
                    self._actor.replace(error)
                    self._is_started = True

    def _start(self) -> None:
        towers = self._model.towers()
        needed = tower_bytes(towers, self._actor.reservation.placement.device) / GIB
        spare = self._estimate.available - self._estimate.peak
        if self._estimate.tower is None and needed > spare:
            raise UserError(
                f"An image needs {needed:.1f} GiB for the vision tower, and the memory plan has left {spare:.1f}. "
                "Start again with --images, or images=True, which makes room for it."
            )
        self._actor.plan = tower_limit(towers)
        measure_side_by_side([self._actor])
        load_side_by_side([self._actor])
        self._is_started = True
