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


def estimate(config: Config, task: Task, memory: int, placement: Placement) -> Estimate:
    sampler, max_batch = _sampler_bytes(config, task, memory, placement)
    t = config.trainer
    num_parameters = task.adapter.num_parameters
    g = replace(rank_geometry(task.model.geometry, t.tp, t.ep), num_layers=task.model.geometry.num_layers // t.pp)
    routed = AdapterSpec(
        {name: lora for name, lora in task.adapter.modules.items() if len(lora.weight) == 3}
    ).num_parameters
    table = 2 * g.vocab_size * g.hidden_size  # of which a pipeline's first and last stages hold one each
    weights = weight_bytes(task.model, config.weights, memory, t.tp, t.ep, with_mtp=config.mtp.train)
    weights = weights if t.pp == 1 else table + (weights - table * (2 - g.tied)) // t.pp
    own_parameters = (num_parameters - routed + routed // t.ep) // t.pp
    fixed = weights + (TRAINER_PARAMETER_BYTES + 2 * bool(config.max_staleness)) * own_parameters
    beside = PROCESS_BYTES + (sampler + PROCESS_BYTES if placement.is_shared else 0)
    num_tokens = min(max(t.tokens_per_batch, task.context), max(_step_tokens(config, task) // t.dp, task.context))
    if config.mtp.train:
        fixed += int(mtp_bytes(g, num_tokens, config.mtp.depth or config.rollout.speculate or 1))
    recomputed = fewest = 0 if t.recompute is False else g.num_layers
    if t.recompute is None and placement.device == "cuda":
        recomputed = layers_to_recompute(g, num_tokens, (1 - SPARE_FRACTION) * memory - beside - fixed, t.pp)
    trainer, smallest = (fixed + activation_bytes(g, num_tokens, count, t.pp) for count in (recomputed, fewest))
    peak, least = (max(own + beside, sampler + PROCESS_BYTES) for own in (trainer, smallest))
    gib = [round(size / GIB, 1) for size in (trainer, sampler, peak, least, memory)]
    return Estimate(gib[0], gib[1], gib[2], gib[3], gib[4], max_batch, recomputed)


def _sampler_bytes(config: Config, task: Task, memory: int, placement: Placement) -> tuple[int, int]:
    """Of one rank, and the requests that it then decodes together."""
    r = config.rollout
    g = rank_geometry(task.model.geometry, r.tp, 1)
    speculates = r.speculate > 0
    weights = weight_bytes(task.model, config.weights, memory, r.tp, r.tp, with_mtp=speculates)
    caches = size_caches(g, r, task.context, int((r.memory_fraction or placement.sampler_memory) * memory), weights)
    working = PREFILL_LAYERS * min(r.prefill_chunk, _step_tokens(config, task)) * layer_bytes(g)
    working += WORKING_BYTES if placement.device == "cuda" else 0
    return weights + 2 * task.adapter.served(speculates).num_parameters + caches.num_bytes + working, caches.max_batch


def _step_tokens(config: Config, task: Task) -> int:
    return config.prompts_per_step * config.samples_per_prompt * task.context
