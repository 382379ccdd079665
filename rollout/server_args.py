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
BLACKWELL = 10  # the major compute capability
BF16_BYTES = 2
FP32_BYTES = 4
GIB = 1 << 30


def cache_config(geometry: Geometry, context: int) -> dict[str, Any]:
    """Make a `config.json` for SGLang, which uses it only to shape its caches: the model and its loading are ours.

    The checkpoint's own would bring in its dtype, quantization, vision tower and stop tokens. Qwen3-Next has Qwen3.5's
    caches, and SGLang gives it the prefix cache that it withholds from the text-only Qwen3.5.
    """
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "vocab_size": geometry.vocab_size,
        "hidden_size": geometry.heads.num_query_heads * geometry.heads.dim,
        "num_hidden_layers": geometry.num_layers,
        "num_attention_heads": geometry.heads.num_query_heads,
        "num_key_value_heads": geometry.heads.num_groups,
        "head_dim": geometry.heads.dim,
        "max_position_embeddings": context + CONTEXT_MARGIN,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if geometry.delta is None:
        return config
    return config | {
        "model_type": "qwen3_next",
        "architectures": ["Qwen3NextForCausalLM"],
        "mamba_chunk_size": SNAPSHOT_GRID,
        "full_attention_interval": geometry.attention_interval,
        "linear_num_key_heads": geometry.delta.num_key_heads,
        "linear_num_value_heads": geometry.delta.num_value_heads,
        "linear_key_head_dim": geometry.delta.key_dim,
        "linear_value_head_dim": geometry.delta.value_dim,
        "linear_conv_kernel_dim": geometry.delta.conv_width,
    }


@dataclass(frozen=True)
class CacheSizes:
    """How many requests and tokens one rank's caches hold, and the bytes that they take."""

    max_batch: int
    num_tokens: int
    num_bytes: int


def slots_of_a_request(config: RolloutConfig, context: int) -> int:
    """The most key-value slots that one request can need."""
    # For a speculative step SGLang reserves two steps' slots, since the last may not have finished.
    draft_slots = 2 * (config.speculate + 1) if config.speculate else 0
    return context + CONTEXT_MARGIN + draft_slots


def graph_sizes(max_batch: int) -> list[int]:
    """The batch sizes for which a CUDA graph is recorded."""
    sizes = [1, 2, 4, 8, *range(16, max_batch, 16)]
    return [size for size in sizes if size < max_batch] + [max_batch]


def size_caches(geometry: Geometry, config: RolloutConfig, context: int, budget: int, weight_bytes: int) -> CacheSizes:
    """Fit one rank's caches in `budget` bytes. SGLang would go by what is free while the trainer is still loading."""
    token_bytes = _bytes_per_token(geometry, config.speculate)
    request_bytes = _bytes_per_request(geometry, config.speculate)
    max_slots = slots_of_a_request(config, context)
    if config.cache_tokens is not None and config.cache_tokens < max_slots:
        raise UserError(
            f"--rollout.cache-tokens must be at least {max_slots}, to hold the longest prompt and response."
        )

    fixed_bytes = weight_bytes + min(WORKING_BYTES, budget // 8)
    min_tokens = config.cache_tokens or max_slots
    min_bytes = fixed_bytes + request_bytes + min_tokens * token_bytes  # with one request
    if budget < min_bytes:
        raise UserError(
            f"The sampler needs at least {min_bytes / GIB:.1f} GiB and may use {budget / GIB:.1f}. Raise "
            "--rollout.memory-fraction, lower --max-new-tokens or --max-prompt-tokens, or use an int4 checkpoint."
        )

    # Few requests reach full length, and SGLang retracts some if too many do, so plan for a quarter of it.
    typical_request_bytes = request_bytes + max_slots * token_bytes // 4
    max_batch = min(config.max_batch, 1 + (budget - min_bytes) // typical_request_bytes)
    if max_batch < config.max_batch:
        log.warning("The sampler's memory holds %d requests at a time, not %d.", max_batch, config.max_batch)
    num_tokens_that_fit = (budget - fixed_bytes - max_batch * request_bytes) // token_bytes
    num_tokens = config.cache_tokens or min(max_batch * max_slots, num_tokens_that_fit)
    return CacheSizes(max_batch, num_tokens, num_bytes=max_batch * request_bytes + num_tokens * token_bytes)


def _bytes_per_token(geometry: Geometry, num_drafts: int) -> int:
    key_value_bytes = 2 * geometry.heads.num_groups * geometry.heads.dim * BF16_BYTES
    total = geometry.num_attention_layers * key_value_bytes
    if num_drafts:  # the MTP head's key and value, and the hidden state that it starts from
        total += key_value_bytes + geometry.hidden_size * BF16_BYTES
    return total


def _bytes_per_request(geometry: Geometry, num_drafts: int) -> int:
    """The bytes that a running request takes whatever its length."""
    draft_logits_bytes = num_drafts * 6 * geometry.vocab_size
    delta = geometry.delta
    if delta is None:
        return draft_logits_bytes
    recurrent_bytes = delta.value_width * delta.key_dim * FP32_BYTES
    convolution_bytes = delta.conv_channels * (delta.conv_width - 1) * BF16_BYTES
    replay_bytes = num_drafts * 4 * delta.conv_channels  # what advances the states once the drafts are verified
    layer_bytes = STATES_PER_REQUEST * (recurrent_bytes + convolution_bytes) + replay_bytes
    num_delta_layers = geometry.num_layers - geometry.num_attention_layers
    return draft_logits_bytes + num_delta_layers * layer_bytes


def attention_backend(requested: str, capability: tuple[int, int] | None, hybrid: bool) -> str:
    """Choose the attention backend that SGLang is told of. Lockstep's own kernels run whichever it is.

    `capability` is the GPU's compute capability, or None on a CPU.
    """
    if requested == "flashinfer":
        reason = "FlashInfer's attention is not the trainer's, so the logprobs would differ"
        if hybrid and capability and capability[0] >= BLACKWELL:
            reason = f"on Blackwell SGLang does not run Gated DeltaNet models with FlashInfer, and {reason}"
        kind = "Triton" if capability else "CPU"
        log.warning("Switching from flashinfer to Lockstep's %s attention: %s.", kind, reason)
    return "triton" if capability else "torch_native"


def engine_arguments(
    geometry: Geometry, config: RolloutConfig, sizes: CacheSizes, capability: tuple[int, int] | None, timeout: float
) -> dict[str, Any]:
    """The keyword arguments of SGLang's `Engine`, other than the model's path."""
    arguments = {
        "device": "cuda" if capability else "cpu",
        "host": "127.0.0.1",
        "tp_size": config.tp,
        "disable_custom_all_reduce": True,  # it knows no integers, and those are all that is summed
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "grammar_backend": "none",
        "attention_backend": attention_backend(config.attention_backend, capability, geometry.family.hybrid),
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
    if geometry.delta is None:
        return arguments
    return arguments | {
        "max_mamba_cache_size": STATES_PER_REQUEST * sizes.max_batch,
        "mamba_radix_cache_strategy": "extra_buffer",
        "mamba_ssm_dtype": "float32",
    }
