"""Makes a run's memory plan, or refuses the run with the settings that would let it fit."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lockstep.launch.memory.planner import MemoryPlan, Planner, Workload
from lockstep.launch.placement import Placement
from lockstep.rl.config import PolicyConfig
from lockstep.rl.errors import UserError
from lockstep.rl.layouts import check_layout
from lockstep.rl.memory.plans import DeviceInfo
from lockstep.rl.memory.units import GIB
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.task.model import PolicyModel

SHORTEST_ADVISED = 16  # new tokens
ADVISED_PIXELS = (2048**2, 1024**2, 512**2)


def plan_memory(
    config: PolicyConfig, model: PolicyModel, workload: Workload, placement: Placement, device: DeviceInfo
) -> MemoryPlan:
    """Plan within the available bytes of each device, and within --gpu-memory."""
    available = device.available
    cap = math.inf if config.gpu_memory is None else config.gpu_memory * GIB
    wanted = Planner(config, model, workload, placement, int(min(available, cap)), device)
    planner = wanted.smallest()
    if planner.fits:
        return wanted.plan()

    least = math.ceil(10 * planner.least_bytes / GIB) / 10
    budget = f"{planner.budget / GIB:.1f}"
    if planner.least_bytes <= planner.budget:
        raise UserError(f"--rollout.memory-fraction leaves the sampler too little of {budget} GiB. Leave it out.")
    limit = f"--gpu-memory allows {config.gpu_memory:g}" if cap <= available else f"{budget} are free"
    remedies = list(_remedies(planner))
    if planner.least_bytes <= available:
        remedies.insert(0, f"--gpu-memory {least:g}")
    advice = f" Any one of these would fit: {'; '.join(remedies)}." if remedies else ""
    footprint = planner.footprint
    teachers_weights = footprint.teacher.weights if footprint.teacher else 0
    weights = footprint.sampler.weights if planner.sampler else footprint.trainer.weights - teachers_weights
    if model.checkpoint.format is None and planner.least_bytes - 2 * weights // 3 <= planner.budget:
        advice += " An int4 checkpoint has about a third of the weights, and an FP8 one half."
    held = f"{weights / GIB:.1f} of them for weights"
    if model.teacher and teachers_weights:
        held += f" and {teachers_weights / GIB:.1f} for the teacher's"
        if (
            model.teacher.checkpoint.format is None
            and planner.least_bytes - 2 * teachers_weights // 3 <= planner.budget
        ):
            advice += " An int4 teacher has about a third of the weights."
    if planner.tower:
        held += f" and {planner.tower / GIB:.1f} for the vision tower"
    raise UserError(f"The run needs {least} GiB on {placement}, {held}, and {limit}.{advice}")


def _remedies(planner: Planner) -> Iterator[str]:
    """Find the changes of one setting with which the run would fit."""
    config = planner.config
    model = planner.model
    workload = planner.workload

    def fits(config: PolicyConfig = config, model: PolicyModel = model, **changes: Any) -> bool:
        placement = _fewest_gpus(config, planner.placement)
        other = Planner(config, model, replace(workload, **changes), placement, planner.budget, planner.trainer.device)
        return other.smallest().fits

    if config.weights == "expanded" and fits(replace(config, weights="auto")):
        yield "--weights auto"
    if config.trainer.recompute is False and fits(replace(config, trainer=replace(config.trainer, recompute=True))):
        yield "--trainer.recompute true"
    if config.rollout.cache_tokens and fits(replace(config, rollout=replace(config.rollout, cache_tokens=None))):
        yield "no --rollout.cache-tokens"
    if config.rollout.speculate and fits(replace(config, rollout=replace(config.rollout, speculate=0))):
        yield "--rollout.speculate 0"
    if workload.overlaps and fits(overlaps=False):
        yield "--max-staleness 0"

    if config.images and not workload.with_images and fits(replace(config, images=False)):
        yield "no --images"
    if planner.tower:
        limits = (limit for limit in ADVISED_PIXELS if limit < model.max_image_pixels)
        if pixels := next((limit for limit in limits if fits(model=replace(model, max_image_pixels=limit))), None):
            yield f"--max-image-pixels {pixels}"

    is_of_examples = workload.longest_example == workload.context or not planner.sampler
    longest = workload.context if is_of_examples else config.max_new_tokens  # the part that the user can shorten
    num_fixed = workload.context - longest
    least = workload.longest_example  # the context that the other setting leaves
    if is_of_examples:
        least = config.max_prompt_tokens + config.max_new_tokens if planner.sampler else 0
    step = max(SHORTEST_ADVISED, 2 ** int(math.log2(longest)) // 16)
    lengths = range(step, longest, step)
    if lengths and fits(context=max(least, num_fixed + lengths[0])):
        num_fitting = bisect_left(lengths, True, key=lambda length: not fits(context=num_fixed + length))
        length = lengths[num_fitting - 1]
        yield f"--max-length {length}" if is_of_examples else f"--max-new-tokens {length}"

    if not model.given:
        ranks = (rank for rank in (64, 32, 16, 8, 4) if rank < config.lora.rank)
        if rank := next((rank for rank in ranks if fits(model=_with_rank(model, rank))), None):
            yield f"--lora.rank {rank}"

    if planner.placement.device == "cuda":
        for tp, sharded in _sharded_layouts(config, model, planner.placement):
            if fits(sharded):
                ep = f" --trainer.ep {tp}" if sharded.trainer.ep > 1 else ""
                flags = [f"--trainer.tp {tp}{ep}"] * planner.with_trainer
                flags += [f"--rollout.tp {tp}"] * bool(planner.sampler)
                yield f"{' '.join(flags)}, on {tp} GPUs"
                break


def _with_rank(model: PolicyModel, rank: int) -> PolicyModel:
    loras = {name: replace(lora, rank=min(lora.rank, rank)) for name, lora in model.adapter.modules.items()}
    return replace(model, adapter=AdapterSpec(loras))


def _sharded_layouts(
    config: PolicyConfig, model: PolicyModel, placement: Placement
) -> Iterator[tuple[int, PolicyConfig]]:
    """Give both sides the same tensor-parallel size, if the run has one rank a side and the model divides by it."""
    geometry = model.checkpoint.geometry
    teacher = model.teacher.checkpoint.geometry if model.teacher else None
    has_experts = geometry.experts or (teacher and teacher.experts)
    if config.trainer.num_ranks > 1 or _num_sampler_ranks(config, placement) > 1:
        return
    for tp in (2, 4, 8):
        trainer = replace(config.trainer, tp=tp, ep=tp if has_experts else 1)
        rollout = replace(config.rollout, tp=tp) if placement.replicas else config.rollout
        sharded = replace(config, trainer=trainer, rollout=rollout, placement="shared")
        try:
            check_layout(sharded, geometry, model.adapter.policy, bool(placement.trainer), teacher)
        except UserError:
            continue
        yield tp, sharded


def _fewest_gpus(config: PolicyConfig, placement: Placement) -> Placement:
    """Place a changed run as the refused one was, unless its layout needs more GPUs."""
    num_gpus = _num_sampler_ranks(config, placement) or config.trainer.num_ranks
    if num_gpus <= placement.num_gpus or placement.device == "cpu":
        return placement
    return Placement.choose(config, num_gpus, num_gpus, bool(placement.trainer), bool(placement.replicas))


def _num_sampler_ranks(config: PolicyConfig, placement: Placement) -> int:
    return config.rollout.replicas * config.rollout.tp if placement.replicas else 0
