"""What SGLang is told: the model's cache geometry, the sizes of the caches, and which of its features are on."""

import logging
from typing import Any

from lockstep.rl.config import RolloutConfig
from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.model.geometry import Geometry
from lockstep.rollout.sizing import CONTEXT_MARGIN

log = logging.getLogger(__name__)

SPECULATION = "LOCKSTEP_MTP"
PREFIX_CACHE = "lockstep"
BLACKWELL = 10  # the major compute capability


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
        "full_attention_interval": geometry.attention_interval,
        "linear_num_key_heads": geometry.delta.num_key_heads,
        "linear_num_value_heads": geometry.delta.num_value_heads,
        "linear_key_head_dim": geometry.delta.key_dim,
        "linear_value_head_dim": geometry.delta.value_dim,
        "linear_conv_kernel_dim": geometry.delta.conv_width,
    }


def graph_sizes(max_batch: int) -> list[int]:
    """The batch sizes for which a CUDA graph is recorded."""
    sizes = [1, 2, 4, 8, *range(16, max_batch, 16)]
    return [size for size in sizes if size < max_batch] + [max_batch]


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
    geometry: Geometry, config: RolloutConfig, plan: SamplerPlan, capability: tuple[int, int] | None, timeout: float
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
        "attention_backend": attention_backend(config.attention_backend, capability, geometry.delta is not None),
        "enable_deterministic_inference": True,  # without it, requests' seeds are silently dropped
        "page_size": 1,
        "max_running_requests": plan.max_batch,
        "max_total_tokens": plan.num_tokens,
        "mem_fraction_static": 0.99,
        "chunked_prefill_size": plan.prefill_chunk,
        "cuda_graph_bs_decode": graph_sizes(plan.max_batch),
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
        "max_mamba_cache_size": plan.max_batch,
        "mamba_radix_cache_strategy": "no_buffer",
        "radix_cache_backend": PREFIX_CACHE,
        "mamba_ssm_dtype": "float32",
    }
