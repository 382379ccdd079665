"""Turns the chosen measurements into sides, each with the calls that it will get."""

from collections.abc import Collection, Sequence
from functools import partial
from operator import methodcaller

from benchmarks.comparison import ours
from benchmarks.comparison.plan import RELOAD, Candidate, Setup, weights_gib
from benchmarks.comparison.settings import as_config
from benchmarks.comparison.sides import Side
from benchmarks.comparison.workload import Model


def make_sides(
    setup: Setup, candidates: Sequence[Candidate], chosen: Collection[str], profile_tokens: int | None
) -> list[Side]:
    """Make the sides for the chosen measurements. A model's checker comes after the last of its samplers."""
    running = [candidate for candidate in candidates if any(name in chosen for name in candidate.measurements)]
    found = []
    for candidate in running:
        found.append(_side(setup, candidate, chosen, profile_tokens))
        samplers = [other for other in running if other.needs_check and other.model == candidate.model]
        if samplers and candidate is samplers[-1]:
            names = [name for sampler in samplers for name in sampler.measurements if name in chosen]
            found.append(_checker(setup, candidate.model, names))
    return found


def checker_name(model: Model) -> str:
    """Name the side that scores what a model's samplers drew. Its works have the names of their measurements."""
    return f"check_{model.kind}_{model.quant or 'bf16'}"


def _side(setup: Setup, candidate: Candidate, chosen: Collection[str], profile_tokens: int | None) -> Side:
    def calls(names: Sequence[str]) -> dict[str, methodcaller]:
        return {
            name: methodcaller(RELOAD) if name == RELOAD else methodcaller("run", setup.works[name])
            for name in names
            if f"{candidate.name}/{name}" in chosen
        }

    works = calls(candidate.works)
    context = calls(candidate.context)
    own_works = [setup.works[name] for name in works | context if name != RELOAD]
    profiles = {}
    if profile_tokens is not None:
        for work in own_works:
            profiles[work.name] = methodcaller("profile", work if candidate.is_trainer else work.cut(profile_tokens))
    start = partial(candidate.start, own_works)
    return Side(
        candidate.name, start, candidate.gib, works, context, candidate.passing_gib, candidate.imports, profiles
    )


def _checker(setup: Setup, model: Model, names: Sequence[str]) -> Side:
    return Side(
        checker_name(model),
        partial(ours.Checker, model, as_config(setup.lockstep)),
        gib=4 + weights_gib(model, "expanded"),
        context={name: methodcaller("check", setup.scratch / name) for name in names},
        passing_gib=6,
        imports=["lockstep.trainer.trainer"],
    )
