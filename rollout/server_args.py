"""What SGLang is told: the model's cache geometry, the sizes of the caches, and which of its features are on."""

import logging
from dataclasses import dataclass
from typing import Any

from lockstep.rl.config import RolloutConfig
from lockstep.rl.errors import UserError
from lockstep.rl.model.geometry import Geometry

log = logging.getLogger(__name__)

STATES_PER_REQUEST = 5  # SGLang's rule: its own, two snapshots in turn, and two held by the prefix cache
CONTEXT_MARGIN = 8  # SGLang shortens requests that come within a few tokens of its limits
WORKING_BYTES = 2 << 30  # activations, logits and CUDA graphs
# Where the prefix cache may keep a recurrent state. Our kernels can stop anywhere, not just every 64 tokens, but SGLang
# marks a branching point by adding 1 to its length, which only a coarser grid than 1 rounds away again.
SNAPSHOT_GRID = 2
SPECULATION = "LOCKSTEP_MTP"
BLACKWELL = 10
GIB = 1 << 30


def cache_config(g: Geometry, context: int) -> dict[str, Any]:
    """A `config.json` for SGLang, which uses it only to shape its caches: the model and its loading are ours.

    The checkpoint's own would bring in its dtype, quantization, vision tower and stop tokens. Qwen3-Next has Qwen3.5's
    caches, and SGLang gives it the prefix cache that it withholds from the text-only Qwen3.5.
    """
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": g.vocab_size,
        "hidden_size": g.heads.num_groups * g.heads.per_group * g.heads.dim,
        "num_hidden_layers": g.num_layers,
        "num_attention_heads": g.heads.num_groups * g.heads.per_group,
        "num_key_value_heads": g.heads.num_groups,
        "head_dim": g.heads.dim,
        "max_position_embeddings": context + CONTEXT_MARGIN,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if g.delta is None:
        return config
    return config | {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "mamba_chunk_size": SNAPSHOT_GRID,
        "full_attention_interval": g.attention_interval,
        "linear_num_key_heads": g.delta.num_key_heads,
        "linear_num_value_heads": g.delta.num_value_heads,
        "linear_key_head_dim": g.delta.key_dim,
        "linear_value_head_dim": g.delta.value_dim,
        "linear_conv_kernel_dim": g.delta.conv_width,
    }


@dataclass(frozen=True)
class CacheSizes:
    max_batch: int
    num_tokens: int
    num_bytes: int


def slots_of_a_request(config: RolloutConfig, context: int) -> int:
    """At most. For a speculative step SGLang reserves two steps' slots, since the last may not have finished."""
    return context + CONTEXT_MARGIN + (2 * (config.speculate + 1) if config.speculate else 0)


def graph_sizes(max_batch: int) -> list[int]:
    return [size for size in (1, 2, 4, 8, *range(16, max_batch, 16)) if size < max_batch] + [max_batch]


def size_caches(g: Geometry, config: RolloutConfig, context: int, budget: int, weight_bytes: int) -> CacheSizes:
    """Fit one rank's caches in `budget` bytes. SGLang would go by what is free while the trainer is still loading."""
    token_bytes = g.num_attention_layers * 2 * g.heads.num_groups * g.heads.dim * 2
    if config.speculate:  # the head's key and value, and the hidden state that it starts from
        token_bytes += token_bytes // g.num_attention_layers + 2 * g.hidden_size
    request_bytes = config.speculate * 6 * g.vocab_size  # the drafts' logits
    if d := g.delta:
        state_bytes = 4 * d.value_width * d.key_dim + 2 * d.conv_channels * (d.conv_width - 1)
        replay_bytes = config.speculate * 4 * d.conv_channels  # what advances the states once the drafts are judged
        request_bytes += (g.num_layers - g.num_attention_layers) * (STATES_PER_REQUEST * state_bytes + replay_bytes)
    length = slots_of_a_request(config, context)
    room = budget - weight_bytes - min(WORKING_BYTES, budget // 8)
    if config.cache_tokens is not None and config.cache_tokens < length:
        raise UserError(f"--rollout.cache-tokens must be at least {length}, to hold the longest prompt and response.")
    least_tokens = config.cache_tokens or length
    if room < request_bytes + least_tokens * token_bytes:
        needed = budget - room + request_bytes + least_tokens * token_bytes
        raise UserError(
            f"The sampler needs at least {needed / GIB:.1f} GiB and may use {budget / GIB:.1f}. Raise "
            "--rollout.memory-fraction, lower --max-new-tokens or --max-prompt-tokens, or use an int4 checkpoint."
        )
    # Few requests reach full length, and SGLang retracts some if too many do, so plan for a quarter of it.
    max_batch = 1 + (room - request_bytes - least_tokens * token_bytes) // (request_bytes + length * token_bytes // 4)
    max_batch = min(config.max_batch, max_batch)
    if max_batch < config.max_batch:
        log.warning("The sampler's memory holds %d requests at a time, not %d.", max_batch, config.max_batch)
    num_tokens = config.cache_tokens or min(max_batch * length, (room - max_batch * request_bytes) // token_bytes)
    return CacheSizes(max_batch, num_tokens, max_batch * request_bytes + num_tokens * token_bytes)


def attention_backend(requested: str, capability: tuple[int, int] | None, hybrid: bool) -> str:
    """The name under which SGLang keeps its books. `capability` is the GPU's, or None on a CPU."""
    if requested == "flashinfer":
        reason = "FlashInfer's attention is not the trainer's, so the logprobs would differ"
        if hybrid and capability and capability[0] >= BLACKWELL:
            reason = f"on Blackwell SGLang does not run Gated DeltaNet models with FlashInfer, and {reason}"
        log.warning(
            "Switching from flashinfer to Lockstep's %s attention: %s.", "Triton" if capability else "CPU", reason
        )
    return "triton" if capability else "torch_native"


def engine_arguments(
    g: Geometry, config: RolloutConfig, sizes: CacheSizes, capability: tuple[int, int] | None, timeout: float
) -> dict[str, Any]:
    arguments = {
        "device": "cuda" if capability else "cpu",
        "host": "127.0.0.1",
        "tp_size": config.tp,
        "disable_custom_all_reduce": True,  # it knows no integers, and those are all that is summed
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "attention_backend": attention_backend(config.attention_backend, capability, g.family.hybrid),
        "enable_deterministic_inference": True,  # without it, requests' seeds are silently dropped
        "page_size": 1,
        "max_running_requests": sizes.max_batch,
        "max_total_tokens": sizes.num_tokens,
        "mem_fraction_static": 0.99,
        "chunked_prefill_size": config.prefill_chunk,
        "cuda_graph_bs_decode": graph_sizes(sizes.max_batch),
        "disable_prefill_cuda_graph": True,
        "disable_flashinfer_autotune": True,
        "sleep_on_idle": True,
        "watchdog_timeout": timeout,
        "log_level": "error",
    }
    if config.speculate:
        arguments |= {
            "speculative_algorithm": SPECULATION,
            "speculative_num_steps": config.speculate,
            "speculative_eagle_topk": 1,
            "speculative_num_draft_tokens": config.speculate + 1,
            "disable_decode_cuda_graph": True,  # the worker's own graphs hold the drafting and the sampling too
        }
    if g.delta is None:
        return arguments
    return arguments | {
        "max_mamba_cache_size": STATES_PER_REQUEST * sizes.max_batch,
        "mamba_radix_cache_strategy": "extra_buffer",
        "mamba_ssm_dtype": "float32",
    }
