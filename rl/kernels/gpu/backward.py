"""The libraries that the backward pass uses on a GPU: cuBLAS and FLA's chunked delta rule."""

import logging
import os
import sys
from collections.abc import Callable
from functools import cache, lru_cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.runtime import Autotuner, Config, KernelInterface, OutOfResources

from lockstep.rl.kernels import chunked_delta, tree_kernels
from lockstep.rl.kernels.chunked_delta import FLA_HEAD_DIM
from lockstep.rl.kernels.gpu.device import is_after_hopper, is_hopper
from lockstep.rl.kernels.records import DeltaPass, Sequences
from lockstep.rl.kernels.tree_layout import lay_out

log = logging.getLogger(__name__)

FLA_CHUNK = 64
FLA_MAX_ERROR = 0.02  # bf16 gives 0.005, a miscompiled kernel about 1
# The fastest of FLA's configurations on an H200, for the kernels where `_rank` would choose a slower one.
FASTEST_ON_HOPPER = {
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": Config({"BK": 64, "BV": 64}, num_warps=2, num_stages=3),
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": Config({"BV": 64}, num_warps=4, num_stages=3),
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": Config({"BV": 32}, num_warps=4, num_stages=2),
}


def mm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return a @ b if dtype == a.dtype else torch.mm(a, b, out_dtype=dtype)


def add_mm(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.addmm_(a, b)


def redo_delta_rule(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    num_key_heads: int,
    key_dim: int,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    returns_states: bool = False,
) -> DeltaPass:
    num_value_heads = beta.shape[1]
    has_fla_sizes = key_dim == FLA_HEAD_DIM and qkv.shape[1] == (2 * num_key_heads + num_value_heads) * FLA_HEAD_DIM
    # After Hopper, FLA needs a newer Triton than torch 2.11 has, or it may write out of bounds.
    suits_fla = has_fla_sizes and not is_after_hopper(qkv.device)
    is_level = returns_states or initial_states is not None  # of a tree
    use_fla = suits_fla and fla_is_accurate(num_key_heads, num_value_heads, is_level)
    redo = _redo_with_fla if use_fla else chunked_delta.redo_delta_rule
    return redo(qkv, log_decay, beta, num_key_heads, key_dim, sequences, initial_states, returns_states)


def _redo_with_fla(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    num_key_heads: int,
    key_dim: int,
    sequences: Sequences,
    initial_states: Tensor | None = None,
    returns_states: bool = False,
) -> DeltaPass:
    """Run those stages of FLA's forward pass that its backward pass needs. The output is not among them."""
    _cache_fla_configs()
    from fla.ops.gated_delta_rule import chunk_bwd, chunk_fwd

    q, k, v = (_contiguous(x)[None] for x in chunked_delta.split_qkv(qkv, num_key_heads, key_dim, beta.shape[1]))
    beta = beta.contiguous()[None]
    chunks = {
        "cu_seqlens": sequences.starts,
        "chunk_indices": _fla_chunks(sequences.host_starts, qkv.device),
        "chunk_size": FLA_CHUNK,
    }
    g = chunk_fwd.chunk_gate_cumsum_fwd(
        g=log_decay.contiguous()[None], scale=chunk_fwd.RCP_LN2, use_gate=False, **chunks
    )
    w, u, inverse = chunk_fwd.chunk_gated_delta_rule_fwd_intra(k=k, v=v, g=g, beta=beta, **chunks)
    h, v_new, final_states = chunk_fwd.chunk_gated_delta_rule_fwd_h(
        k=k, w=w, u=u, g=g, initial_state=initial_states, output_final_state=returns_states, **chunks
    )

    def backward(grad: Tensor, grad_states: Tensor | None) -> list[Tensor]:
        dq, dk, dv, grad_beta, grad_log_decay, grad_initial, *_ = chunk_bwd.chunk_gated_delta_rule_bwd(
            q=q,
            k=k,
            v=v,
            g=g,
            beta=beta,
            A=inverse,
            scale=key_dim**-0.5,
            initial_state=initial_states,
            do=grad.contiguous().view(v.shape),
            dht=grad_states,
            w=w,
            v_new=v_new,
            h=h,
            **chunks,
        )
        grad_qkv = torch.cat([dq, dk, dv], 2).view(qkv.shape)
        return [x for x in (grad_qkv, grad_log_decay[0], grad_beta[0], grad_initial) if x is not None]

    return DeltaPass(final_states, backward)


def _contiguous(heads: Tensor) -> Tensor:
    """Copy 16 bytes at a time, which takes half as long as copying bf16 values."""
    return heads.view(torch.complex128).contiguous().view(heads.dtype)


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

    queries_keys = F.normalize(noise(2 * num_key_heads, FLA_HEAD_DIM), dim=-1)
    qkv = torch.cat([queries_keys, noise(num_value_heads, FLA_HEAD_DIM)], 1).flatten(1).bfloat16()
    grad_out = noise(num_value_heads * FLA_HEAD_DIM).bfloat16()
    log_decay = -0.1 * noise(num_value_heads).abs()
    beta = noise(num_value_heads).sigmoid()
    inputs = [qkv, log_decay, beta]

    def gradients(redo: Callable[..., DeltaPass], operands: list[Tensor]) -> list[Tensor]:
        redo = partial(redo, num_key_heads=num_key_heads, key_dim=FLA_HEAD_DIM)
        grad_qkv, *others = tree_kernels.delta_rule_gradients(redo, grad_out, operands, sequences)
        return [*chunked_delta.split_qkv(grad_qkv, num_key_heads, FLA_HEAD_DIM, num_value_heads), *others]

    wanted = gradients(chunked_delta.redo_delta_rule, [x.double() for x in inputs])
    try:
        found = gradients(_redo_with_fla, inputs)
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


def _rank(fastest: Config | None, *_: Any, config: Config, **__: Any) -> list[int]:
    """Stand in for an autotuner's timing, by which two runs could sum in different orders. The lowest rank wins."""
    is_fastest = fastest is not None and config.all_kwargs() == fastest.all_kwargs()
    blocks = sum(size for size in config.kwargs.values() if isinstance(size, int) and size <= 64)
    return [not is_fastest, config.num_warps != 4, abs(config.num_stages - 2), -blocks]


@cache
def pin_fla() -> None:
    """Import FLA's delta rule, with kernels that depend neither on timings nor on what else is installed."""
    os.environ.update(FLA_TILELANG="0", FLA_FLASH_QLA="0")
    import_module("fla.ops.gated_delta_rule")

    fastest = FASTEST_ON_HOPPER if is_hopper(torch.device("cuda")) else {}
    for tuner in _fla_tuners():
        tuner._bench = partial(_rank, fastest.get(tuner.base_fn.__name__))
        tuner.cache_results = False


@cache
def _cache_fla_configs() -> None:
    """Pin FLA, and give it a quicker look-up of each kernel's configuration. The tuners' own outlasts the launch."""

    def run(tuner: Autotuner, configs: dict[Any, dict[str, Any]], *args: Any, **options: Any) -> Any:
        key = tuple(map(options.get, tuner.keys))
        if key in configs:
            return tuner.fn.run(*args, **options, **configs[key])
        kernel = type(tuner).run(tuner, *args, **options)
        if not args and tuner.best_config.pre_hook is None:
            configs[key] = tuner.best_config.all_kwargs()
        return kernel

    pin_fla()
    for tuner in _fla_tuners():
        tuner.run = partial(run, tuner, {})
