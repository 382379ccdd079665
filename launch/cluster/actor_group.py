"""Workers that start, fail and are replaced together: the ranks of the trainer, or one replica of the sampler."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from lockstep.launch.cluster.actors import new_actor, results
from lockstep.launch.cluster.model_copies import model_on
from lockstep.launch.cluster.placement import Placement, Slot
from lockstep.launch.cluster.requirements import require_usable_gpus
from lockstep.rl.config import Config
from lockstep.rl.errors import RunError, UserError, WorkerLost
from lockstep.rl.formats.weights import ModelSpec

log = logging.getLogger(__name__)

FREE_GPU_TIMEOUT = 5.0
GROUP_TIMEOUT = 15.0
SEAT_TIMEOUT = 300.0


@dataclass
class Reservation:
    """What a run holds of the cluster, and how many more of its workers may be lost."""

    config: Config
    spec: ModelSpec
    placement: Placement
    group: Any
    num_lost: int = 0  # since the run last got further than ever
    is_open: bool = True

    def count_loss(self, error: WorkerLost) -> None:
        self.num_lost += 1
        if self.num_lost > self.config.max_restarts or not self.is_open:
            raise RunError(f"{error}\nThe run has lost {self.num_lost} workers without getting further, and stops.")
        log.warning("%s\nReplacing it: attempt %d of %d.", error, self.num_lost, self.config.max_restarts)

    def bundle(self, seat: Slot) -> PlacementGroupSchedulingStrategy:
        return PlacementGroupSchedulingStrategy(self.group, seat.bundle)

    def gpus(self, seats: Sequence[Slot]) -> list[list[Any]]:
        """By the ids that their machines use. Ray gives them to a task that asks for all of a bundle's."""
        counts = {seat.bundle: (self.placement.bundles[seat.bundle].get("GPU"), seat) for seat in seats if seat.gpus}
        ask = ray.remote(lambda: ray.get_gpu_ids()).options
        asked = [ask(num_cpus=0, num_gpus=n, scheduling_strategy=self.bundle(s)).remote() for n, s in counts.values()]
        ids = dict(zip(counts, results(asked, "cluster", "naming its GPUs", SEAT_TIMEOUT), strict=True))
        return [[sorted(ids[seat.bundle], key=str)[place] for place in seat.gpus] for seat in seats]


@contextmanager
def reserve(config: Config, spec: ModelSpec, with_trainer: bool) -> Iterator[Reservation]:
    """Ray takes a moment to notice that a finished job has freed its GPUs."""
    total = ray.cluster_resources().get("GPU", 0)
    deadline = time.monotonic() + FREE_GPU_TIMEOUT
    ideal = Placement.choose(config, total, total, with_trainer)
    while (free := ray.available_resources().get("GPU", 0)) < sum(b.get("GPU", 0) for b in ideal.bundles):
        if time.monotonic() > deadline:
            break
        time.sleep(0.5)
    placement = Placement.choose(config, total, free, with_trainer)
    machines = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for bundle in placement.bundles:
        if not any(all(machine.get(name, 0) >= amount for name, amount in bundle.items()) for machine in machines):
            raise UserError(
                f"No machine has {_listed(bundle)}. They have: {'; '.join(_listed(m, bundle) for m in machines)}."
            )
    strategy = "PACK" if placement.device == "cuda" else "SPREAD"  # GPUs talk fastest on one machine; cores are shared
    site = Reservation(config, spec, placement, ray.util.placement_group(placement.bundles, strategy))
    try:
        if not site.group.wait(GROUP_TIMEOUT):
            wanted = "; ".join(map(_listed, placement.bundles))
            raise UserError(
                f"The cluster's {free:g} free GPUs cannot be had as these groups, each on one machine: {wanted}."
            )
        yield site
    finally:
        site.is_open = False
        ray.util.remove_placement_group(site.group)


def _listed(resources: Any, names: Any = None) -> str:
    amounts = {name: resources.get(name, 0) for name in names or resources}
    return " and ".join(name if 0 < amount < 1 else f"{amount:g} {name}" for name, amount in amounts.items())


class ActorGroup:
    def __init__(
        self, site: Reservation, role: str, seats: Sequence[Slot], calls: Callable[..., Sequence[Any]]
    ) -> None:
        """`calls(crew, specs)` gives each member's factory and its arguments."""
        self.site = site
        self.role = role
        self.seats = seats
        self.calls = calls
        self.actors = list[Any]()
        self.starts = list[Any]()

    def hire(self) -> None:
        self.dismiss()
        p = self.site.placement
        sharers = 1 if p.device == "cuda" else max(len(p.trainer), len(p.replicas) * self.site.config.rollout.tp)
        seated = zip(self.seats, self.site.gpus(self.seats), strict=True)
        self.actors = [
            new_actor(self.role.split()[0].title(), self.site.bundle(seat), gpus, sharers) for seat, gpus in seated
        ]

    def begin(self) -> None:
        """Returns while the members load, so that crews start side by side."""
        self.wait([actor.__ray_ready__.remote() for actor in self.actors], "finding a place", SEAT_TIMEOUT)
        if self.site.placement.device == "cuda":
            self.wait([actor.run.remote(require_usable_gpus) for actor in self.actors], "start-up")
        spec = self.site.spec
        specs = [
            replace(spec, folder=model_on(partial(self.run, rank), spec.folder)) for rank in range(len(self.actors))
        ]
        self.starts = [
            actor.start.remote(*call) for actor, call in zip(self.actors, self.calls(self, specs), strict=True)
        ]

    def finish_start(self) -> None:
        self.wait(self.starts, "start-up")

    def replace(self, error: WorkerLost) -> None:
        while True:
            self.site.count_loss(error)
            try:
                self.hire()
                self.begin()
                return self.finish_start()
            except WorkerLost as again:
                error = again

    def dismiss(self) -> None:
        while self.actors:
            ray.kill(self.actors.pop())

    def run(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        return self.wait([self.actors[rank].run.remote(function, *args)], "start-up")[0]

    def submit(self, method: str, *args: Any) -> list[Any]:
        shared = ray.put(args) if len(self.actors) > 1 else args
        return [actor.call.remote(method, shared) for actor in self.actors]

    def wait(
        self, references: Sequence[Any], activity: str, timeout: float | None = None, origin: str = ""
    ) -> list[Any]:
        if timeout is None:
            timeout = self.site.config.timeout
            origin = ", the --timeout"
        return results(references, self.role, activity, timeout, origin)


def start_side_by_side(crews: Sequence[ActorGroup]) -> None:
    lost: dict[ActorGroup, WorkerLost] = {}
    for stage in (ActorGroup.hire, ActorGroup.begin, ActorGroup.finish_start):
        for crew in (crew for crew in crews if crew not in lost):
            try:
                stage(crew)
            except WorkerLost as error:
                lost[crew] = error
    for crew, cause in lost.items():
        crew.replace(cause)
