"""Takes the measurements of one call."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import cache

from benchmarks.comparison.calls import checker_name, make_sides
from benchmarks.comparison.floors import Card, Cost
from benchmarks.comparison.plan import Candidate, LoopRun, Setup
from benchmarks.comparison.results import Measurement, Results
from benchmarks.comparison.sides import Host, Measurements, measure, waves
from benchmarks.comparison.workload import Model
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rollout.actor import ENVIRONMENT

USABLE_SHARE = 0.93  # of the free memory, since the sides' needs are estimates


@dataclass(frozen=True)
class Schedule:
    rounds: int
    context_rounds: int
    timeout: float
    profile_tokens: int | None  # None takes no profile


class Runner:
    def __init__(
        self, setup: Setup, candidates: Sequence[Candidate], loop_runs: Sequence[LoopRun], chosen: Collection[str]
    ) -> None:
        self.setup = setup
        self.chosen = chosen
        self.candidates = {name: one for one in candidates for name in one.measurements if name in chosen}
        self.loop_runs = {run.name: run for run in loop_runs if run.name in chosen}
        self.found = Measurements()
        self.started_at = datetime.now(UTC).isoformat(timespec="seconds")
        self._checkpoint = cache(Checkpoint)
        self._cost = cache(self._count_cost)

    def run(self, schedule: Schedule, save: Callable[[Results], object]) -> Results:
        """Measure all that was chosen. `save` gets the results so far, first when there are none."""
        distinct = list({candidate.name: candidate for candidate in self.candidates.values()}.values())
        sides = make_sides(self.setup, distinct, self.chosen, schedule.profile_tokens)
        os.environ.update(ENVIRONMENT)  # for stock SGLang too: loopback only, and no DeepGEMM, which is for fp8
        hosts = list(map(Host, sides))
        try:
            card = self._prepare(schedule.timeout, save)

            def save_so_far() -> None:
                save(self.results(card))

            for wave in waves(hosts, USABLE_SHARE * card.free_gib):
                measure(wave, schedule.rounds, schedule.context_rounds, schedule.timeout, self.found, save_so_far)
        finally:
            for host in hosts:
                host.close()
        for run in self.loop_runs.values():
            print(f"Running lockstep train for {run.name}", flush=True)
            try:
                self.found.runs[run.name] = run.measure()
            except Exception as error:
                traceback.print_exception(error)
                self.found.failures[run.name] = repr(error)
            save_so_far()
        return self.results(card)

    def results(self, card: Card) -> Results:
        setup = self.setup
        models = {"dense": setup.dense, "moe": setup.moe, "recipe": setup.recipe_model}
        measurements = {name: self._measurement(name, card) for name in self.chosen if name in self.found.runs}
        failures = {name: reason for name in self.chosen if (reason := self._failure(name))}
        sizes = {role: model.folder.name for role, model in models.items()}
        return Results(card.name, sizes, measurements, failures, dict(self.found.profiles))

    def _prepare(self, timeout: float, save: Callable[[Results], object]) -> Card:
        """Measure the card and write the missing checkpoints, in other processes, so that this one holds no memory.

        A checkpoint that cannot be written fails only the sides that need it.
        """
        needed = {one.model for one in self.candidates.values()} | {run.model for run in self.loop_runs.values()}
        missing = [model for model in needed if not model.folder.exists()]
        started = time.monotonic()
        with multiprocessing.get_context("spawn").Pool(1 + len(missing)) as pool:
            measuring = pool.apply_async(Card.measure, [self.setup.dense.device])
            writing = {model: pool.apply_async(Model.write, [model]) for model in missing}
            card = measuring.get(timeout)
            print(card, flush=True)
            save(self.results(card))
            for model, pending in writing.items():
                try:
                    pending.get(max(0, started + timeout - time.monotonic()))
                except Exception as error:
                    print(f"{model.folder} was not written: {error!r}", flush=True)
        print(f"Prepared in {time.monotonic() - started:.0f} s", flush=True)
        return card

    def _measurement(self, name: str, card: Card) -> Measurement:
        runs = self.found.runs[name]
        checked_runs = runs
        if checker := self._checker(name):
            check = f"{checker}/{name}"
            has_failed = check in self.found.failures or checker in self.found.failures
            checked_runs = [] if has_failed else self.found.runs.get(check, [])
        settings = self.candidates[name].settings if name in self.candidates else self.setup.lockstep
        cost = self._cost(name)
        return Measurement(
            runs=list(runs),
            floor=card.seconds(cost) if cost else None,
            max_diff=max((run["max_diff"] for run in checked_runs if "max_diff" in run), default=None),
            settings=dict(settings),
            card=asdict(card),
            started_at=self.started_at,
        )

    def _failure(self, name: str) -> str | None:
        """Why a measurement, its side or the check of its logprobs failed, if any did."""
        failures = self.found.failures
        suspects = [name, name.partition("/")[0]]
        if checker := self._checker(name):
            suspects += [f"{checker}/{name}", checker]
        return next((failures[suspect] for suspect in suspects if suspect in failures), None)

    def _checker(self, name: str) -> str | None:
        """The side that checks a measurement's logprobs, if that is left to another."""
        candidate = self.candidates.get(name)
        return checker_name(candidate.model) if candidate and candidate.needs_check else None

    def _count_cost(self, name: str) -> Cost | None:
        if run := self.loop_runs.get(name):
            return run.cost(self._checkpoint(run.model.folder)) if run.cost else None
        candidate = self.candidates[name]
        work = self.setup.works.get(name.partition("/")[2])
        if work is None or not candidate.model.folder.exists():
            return None
        return candidate.cost(self._checkpoint(candidate.model.folder), work)
