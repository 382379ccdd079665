"""How much memory a run will take, worked out by the rules that the two sides follow themselves."""

from dataclasses import dataclass, replace

from lockstep.launch.cluster.placement import Placement
from lockstep.rl.config import Config
from lockstep.rl.formats.weights import weight_bytes
from lockstep.rl.memory import SPARE_FRACTION
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.sharding import rank_geometry
from lockstep.rl.task.task import Task
from lockstep.rollout.server_args import WORKING_BYTES, size_caches
from lockstep.trainer.recompute import activation_bytes, layer_bytes, layers_to_recompute, mtp_bytes

GIB = 1 << 30
BF16_BYTES = 2
PROCESS_BYTES = 3 * GIB // 2  # beside its tensors: CUDA's context and kernels, or on a CPU the imports
TRAINER_PARAMETER_BYTES = 18  # an fp32 master, its gradient, Adam's two moments and the bf16 value
PREFILL_LAYERS = 2  # what a prefill leaves in torch's cache, counted in layers' activations


@dataclass(frozen=True)
class Estimate:
    """In GiB on one device, with every response at full length."""

    trainer: float
    sampler: float
    peak: float  # with the processes themselves; of the fuller device, if the sides have one each
    least: float  # with every layer recomputed
    available: float
    max_batch: int
    recomputed_layers: int


def estimate(config: Config, task: Task, device_bytes: int, placement: Placement) -> Estimate:
    layout = config.trainer
    whole = task.model.geometry
    stage = replace(rank_geometry(whole, layout.tp, layout.ep), num_layers=whole.num_layers // layout.pp)
    micro_batch = min(layout.tokens_per_batch, _step_tokens(config, task) // layout.dp)
    micro_batch = max(micro_batch, task.context)  # in tokens; a longer sample gets one of its own

    sampler_bytes, max_batch = _sampler_bytes(config, task, device_bytes, placement)
    sampler_process = sampler_bytes + PROCESS_BYTES
    beside_trainer = PROCESS_BYTES + (sampler_process if placement.is_shared else 0)
    fixed_bytes = _trainer_parameter_bytes(config, task, device_bytes)
    if config.mtp.train:
        fixed_bytes += int(mtp_bytes(stage, micro_batch, config.mtp.depth_for(config.rollout.speculate)))

    most_recomputed = 0 if layout.recompute is False else stage.num_layers
    num_recomputed = most_recomputed
    if layout.recompute is None and placement.device == "cuda":
        free_bytes = (1 - SPARE_FRACTION) * device_bytes - beside_trainer - fixed_bytes
        num_recomputed = layers_to_recompute(stage, micro_batch, free_bytes, layout.pp)
    trainer_bytes = fixed_bytes + activation_bytes(stage, micro_batch, num_recomputed, layout.pp)
    least_trainer_bytes = fixed_bytes + activation_bytes(stage, micro_batch, most_recomputed, layout.pp)
    return Estimate(
        trainer=_gib(trainer_bytes),
        sampler=_gib(sampler_bytes),
        peak=_gib(max(trainer_bytes + beside_trainer, sampler_process)),
        least=_gib(max(least_trainer_bytes + beside_trainer, sampler_process)),
        available=_gib(device_bytes),
        max_batch=max_batch,
        recomputed_layers=num_recomputed,
    )


def _trainer_parameter_bytes(config: Config, task: Task, device_bytes: int) -> int:
    """Return what the base weights, the adapter and its optimizer take on the trainer's fullest rank."""
    layout = config.trainer
    geometry = task.model.geometry
    base_bytes = weight_bytes(task.model, config.weights, device_bytes, layout.tp, layout.ep, with_mtp=config.mtp.train)
    if layout.pp > 1:  # the first stage has the embedding, and the last one the head
        embedding_bytes = BF16_BYTES * geometry.vocab_size * geometry.hidden_size
        layers_bytes = base_bytes - embedding_bytes * (1 if geometry.tied else 2)
        base_bytes = embedding_bytes + layers_bytes // layout.pp

    routed_experts = AdapterSpec({name: lora for name, lora in task.adapter.modules.items() if len(lora.weight) == 3})
    num_dense = task.adapter.num_parameters - routed_experts.num_parameters
    num_parameters = (num_dense + routed_experts.num_parameters // layout.ep) // layout.pp
    earlier_adapter_bytes = BF16_BYTES if config.max_staleness else 0  # for the check of stale samples
    return base_bytes + (TRAINER_PARAMETER_BYTES + earlier_adapter_bytes) * num_parameters


def _sampler_bytes(config: Config, task: Task, device_bytes: int, placement: Placement) -> tuple[int, int]:
    """Return the bytes of one rank, and how many requests it then decodes together."""
    rollout = config.rollout
    geometry = rank_geometry(task.model.geometry, rollout.tp, 1)
    speculates = rollout.speculate > 0
    base_bytes = weight_bytes(task.model, config.weights, device_bytes, rollout.tp, rollout.tp, with_mtp=speculates)
    adapter_bytes = BF16_BYTES * task.adapter.served(speculates).num_parameters
    budget = int((rollout.memory_fraction or placement.sampler_memory) * device_bytes)
    caches = size_caches(geometry, rollout, task.context, budget, base_bytes)
    working_bytes = PREFILL_LAYERS * min(rollout.prefill_chunk, _step_tokens(config, task)) * layer_bytes(geometry)
    if placement.device == "cuda":
        working_bytes += WORKING_BYTES
    return base_bytes + adapter_bytes + caches.num_bytes + working_bytes, caches.max_batch


def _step_tokens(config: Config, task: Task) -> int:
    return config.prompts_per_step * config.samples_per_prompt * task.context


def _gib(num_bytes: float) -> float:
    return round(num_bytes / GIB, 1)
