"""How much memory a run will take, worked out by the rules that the two sides follow themselves."""

from dataclasses import dataclass

from rl.config import Config
from rl.memory import SPARE_SHARE
from rl.model.weights import weight_bytes
from rl.task import Task
from rollout.settings import WORKING_BYTES, size_caches
from trainer.activations import activation_bytes, layer_bytes, layers_to_recompute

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


def estimate(config: Config, task: Task, memory: int, sampler_share: float, is_shared: bool, is_gpu: bool) -> Estimate:
    g, num_parameters = task.model.geometry, task.adapter.num_parameters
    weights, budget = weight_bytes(task.model, config.weights, memory), config.rollout.memory_fraction or sampler_share
    caches = size_caches(g, config.rollout, task.context, int(budget * memory), weights)
    step_tokens = config.prompts_per_step * config.samples_per_prompt * task.context
    prefill = PREFILL_LAYERS * min(config.rollout.prefill_chunk, step_tokens) * layer_bytes(g)
    sampler = weights + 2 * num_parameters + caches.num_bytes + prefill + (WORKING_BYTES if is_gpu else 0)

    fixed = weights + TRAINER_PARAMETER_BYTES * num_parameters
    beside = PROCESS_BYTES + (sampler + PROCESS_BYTES if is_shared else 0)
    num_tokens = min(max(config.trainer.tokens_per_batch, task.context), step_tokens)
    if config.trainer.recompute is None and is_gpu:
        recomputed = layers_to_recompute(g, num_tokens, (1 - SPARE_SHARE) * memory - beside - fixed)
    else:
        recomputed = 0 if config.trainer.recompute is False else g.num_layers
    fewest = 0 if config.trainer.recompute is False else g.num_layers
    trainer, smallest = (fixed + activation_bytes(g, num_tokens, count) for count in (recomputed, fewest))
    peak, least = (max(own + beside, sampler + PROCESS_BYTES) for own in (trainer, smallest))
    gib = [round(size / GIB, 1) for size in (trainer, sampler, peak, least, memory)]
    return Estimate(gib[0], gib[1], gib[2], gib[3], gib[4], caches.max_batch, recomputed)
