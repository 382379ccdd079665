"""The libraries that the backward pass uses on a GPU: cuBLAS and FLA's chunked delta rule."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime import Autotuner, KernelInterface, OutOfResources

from lockstep.rl.kernels import reference, tree_kernels
from lockstep.rl.kernels.chunked_delta import chunked_delta_rule
from lockstep.rl.kernels.gpu.device import is_after_hopper
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.tree_layout import lay_out

log = logging.getLogger(__name__)

FLA_HEAD_DIM = 128  # that of every Qwen3.5; other sizes are not worth compiling FLA for
FLA_CHUNK = 64
FLA_MAX_ERROR = 0.02  # bf16 gives 0.005, a miscompiled kernel about 1


def mm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a @ b if dtype == a.dtype else torch.mm(a, b, out_dtype=dtype)


def add_mm(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(a, b)


def differentiable_delta_rule(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    returns_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    # After Hopper, FLA needs a newer Triton than torch 2.11 has, or it may write out of bounds.
    suits_fla = keys.shape[2] == values.shape[2] == FLA_HEAD_DIM and not is_after_hopper(keys.device)
    is_level = returns_states or initial_states is not None  # of a tree
    use_fla = suits_fla and fla_is_accurate(keys.shape[1], values.shape[1], is_level)
    rule = _fla_delta_rule if use_fla else chunked_delta_rule
    return rule(queries, keys, values, log_decay, beta, sequences, initial_states, returns_states)


def _fla_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    returns_states: bool = False,
) -> tuple[Tensor, Tensor | None]:
    rule = _fla_with_cached_configs()
    out, final_states = rule(
        q.unsqueeze(0),
        k.unsqueeze(0),
        v.unsqueeze(0),
        log_decay.unsqueeze(0),
        beta.unsqueeze(0),
        initial_state=initial_states,
        output_final_state=returns_states,
        cu_seqlens=sequences.starts,
        chunk_indices=_fla_chunks(sequences.host_starts, q.device),
        chunk_size=FLA_CHUNK,
        disable_recompute=True,
    )
    return out.squeeze(0), final_states  # unlike indexing, squeezing has a gradient that copies nothing


@lru_cache(8)  # the levels of a tree take turns
def _fla_chunks(host_starts: Tensor, device: torch.device) -> Tensor:
    """Compute FLA's chunk indices on the host. FLA would wait for the GPU, which would then wait for the host."""
    from fla.ops.utils import prepare_chunk_indices

    return prepare_chunk_indices(host_starts, FLA_CHUNK).to(device, non_blocking=True)


@cache
def fla_is_accurate(num_key_heads: int, num_value_heads: int, in_tree: bool = False) -> bool:
    """Whether FLA's gradients match fp64 for these head counts. Triton 3.6 miscompiles some shapes of its backward.

    The levels of a tree pass states to one another, for which FLA has other kernels.
    """
    device = torch.device("cuda")
    shared = [0, 0, 0, 0]
    lengths = [200, 1, 64, 135]
    if in_tree:
        shared = [0, 135, 70, 0]
        lengths = [200, 136, 134, 20]
    sequences, _ = lay_out(lengths, shared, device)
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(len(sequences.positions), *shape, device=device, generator=generator)

    q = F.normalize(noise(num_key_heads, FLA_HEAD_DIM), dim=-1).bfloat16()
    k = F.normalize(noise(num_key_heads, FLA_HEAD_DIM), dim=-1).bfloat16()
    v = noise(num_value_heads, FLA_HEAD_DIM).bfloat16()
    grad_out = noise(num_value_heads, FLA_HEAD_DIM).bfloat16()
    log_decay = -0.1 * noise(num_value_heads).abs()
    beta = noise(num_value_heads).sigmoid()
    inputs = [q, k, v, log_decay, beta]

    def gradients(rule: Callable[..., Any], operands: list[Tensor]) -> list[Tensor]:
        def output(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            chained = partial(tree_kernels.differentiable_delta_rule, rule=rule) if in_tree else rule
            out, _ = chained(q, k, v, log_decay, beta, sequences)
            return out

        return reference.gradients(output, [grad_out], *operands)

    wanted = gradients(chunked_delta_rule, [x.double() for x in inputs])
    try:
        found = gradients(_fla_delta_rule, inputs)
    except OutOfResources as error:
        log.warning("FLA's kernels do not fit this GPU (%s); using the slower torch form.", error)
        return False
    errors = [float((grad - exact).norm() / exact.norm()) for grad, exact in zip(found, wanted, strict=True)]
    accurate = all(error < FLA_MAX_ERROR for error in errors)
    if not accurate:
        log.warning("FLA's gradients are wrong on this GPU (relative errors %s); using the slower torch form.", errors)
    return accurate


def _fla_tuners() -> set[Autotuner]:
    """Find the autotuners of all of FLA's imported kernels, inside whatever wraps them."""
    found = set()
    for name, module in list(sys.modules.items()):
        if not name.startswith("fla."):
            continue
        for kernel in vars(module).values():
            while isinstance(kernel, KernelInterface) and not isinstance(kernel, Autotuner):
                kernel = getattr(kernel, "fn", None)
            if isinstance(kernel, Autotuner):
                found.add(kernel)
    return found


@cache
def pinned_fla() -> Callable[..., Any]:
    """FLA's delta rule, with kernels that depend neither on timings nor on what else is installed."""
    os.environ.update(FLA_TILELANG="0", FLA_FLASH_QLA="0")
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # Autotuning goes by timings, so two runs could sum in different orders. Rank its candidates by a fixed rule.
    def rank(*_: Any, config: Any, **__: Any) -> list[int]:
        blocks = sum(size for size in config.kwargs.values() if isinstance(size, int) and size <= 64)
        return [config.num_warps != 4, abs(config.num_stages - 2), -blocks]

    for tuner in _fla_tuners():
        tuner._bench = rank
        tuner.cache_results = False
    return chunk_gated_delta_rule


@cache
def _fla_with_cached_configs() -> Callable[..., Any]:
    """`pinned_fla` with a quicker look-up of each kernel's configuration. The tuners' own outlasts the launch."""

    def run(tuner: Autotuner, configs: dict[Any, dict[str, Any]], *args: Any, **options: Any) -> Any:
        key = tuple(map(options.get, tuner.keys))
        if key in configs:
            return tuner.fn.run(*args, **options, **configs[key])
        kernel = type(tuner).run(tuner, *args, **options)
        if not args and tuner.best_config.pre_hook is None:
            configs[key] = tuner.best_config.all_kwargs()
        return kernel

    rule = pinned_fla()
    for tuner in _fla_tuners():
        tuner.run = partial(run, tuner, {})
    return rule
