"""The hooks by which SGLang follows the memory plan. `hooks` applies them."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqOutput, ResumeMemoryOccupationReqOutput
from sglang.srt.mem_cache.registry import register_radix_cache_backend
from sglang.srt.plugins.hook_registry import HookType

from lockstep.rl.memory.plans import SamplerPlan
from lockstep.rl.memory.usage import freeze_garbage_collector, is_out_of_memory
from lockstep.rollout.caches import CacheMemory
from lockstep.rollout.patches.prefix_cache import PrefixCache
from lockstep.rollout.patches.scheduler_processes import Mailbox
from lockstep.rollout.server_args import PREFIX_CACHE

log = logging.getLogger(__name__)

type Hooks = dict[str, Callable[..., Any]]
CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
UPDATER = "managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
POOL_STATISTICS = "managers.scheduler_components.pool_stats_observer.SchedulerPoolStatsObserver"
UNLIMITED_BYTES = 1 << 50


def memory_hooks(plan: SamplerPlan, caches: CacheMemory, mailbox: Mailbox, speculates: bool) -> dict[HookType, Hooks]:
    register_radix_cache_backend(PREFIX_CACHE, lambda context: PrefixCache(context.params, plan, caches, speculates))

    def in_cache_memory(create: Callable[..., Any], *args: Any, **options: Any) -> None:
        with caches:
            create(*args, **options)

    replacements: Hooks = {
        # The plan has sized the caches. SGLang would go by what is free while the trainer is still starting.
        f"{CONFIGURATOR}._profile_available_bytes": lambda *_: UNLIMITED_BYTES,
        # With our prefix cache, a request needs one recurrent state.
        f"{CONFIGURATOR}._calculate_mamba_ratio": lambda _: 1,
        # The check for leaks would take the keys in our prefix cache for lost, since it is not SGLang's hybrid one.
        f"{POOL_STATISTICS}.get_pool_stats": lambda observer: observer._get_token_info(),
        # The stock pair needs a preloaded library, has no CPU form, and exits if the memory cannot be had again.
        f"{UPDATER}.release_memory_occupation": partial(_release, caches),
        f"{UPDATER}.resume_memory_occupation": partial(_acquire, caches),
    }
    wrappers: Hooks = {
        "mem_cache.memory_pool.MambaPool.__init__": in_cache_memory,
        "mem_cache.memory_pool.MHATokenToKVPool._create_buffers": in_cache_memory,
        "managers.tp_worker.TpModelWorker.forward_batch_generation": _around_a_prefill,
        "managers.scheduler.Scheduler.__init__": partial(_start, plan, caches, mailbox),
        "managers.scheduler.Scheduler.run_event_loop": partial(_serve, mailbox),
    }
    return {HookType.REPLACE: replacements, HookType.AROUND: wrappers}


def _release(caches: CacheMemory, updater: Any, _request: Any) -> Any:
    assert updater.flush_cache(), "a request is running"
    caches.release()
    torch.distributed.barrier(updater.tp_cpu_group)  # only the first rank answers
    return ReleaseMemoryOccupationReqOutput()


def _acquire(caches: CacheMemory, _updater: Any, _request: Any) -> Any:
    caches.acquire()
    return ResumeMemoryOccupationReqOutput()


def _around_a_prefill(forward: Callable[..., Any], worker: Any, batch: Any, *args: Any, **options: Any) -> Any:
    """Run a prefill with its images, and under the prefix cache, which copies recurrent states in and out."""
    run = partial(forward, worker, batch, *args, **options)
    if batch.forward_mode.is_decode():
        return run()
    reader = worker.model_runner.attn_backend
    with reader.showing_images(batch):
        return batch.tree_cache.run_prefill(batch, reader, run) if isinstance(batch.tree_cache, PrefixCache) else run()


def _start(plan: SamplerPlan, caches: CacheMemory, mailbox: Mailbox, start: Callable[..., None], *args: Any) -> None:
    """Start a scheduler, and leave the first turn to the trainer."""
    try:
        start(*args)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.warning("%s", error)
        mailbox.out_of_memory.value = True
        raise SystemExit(1) from None
    if plan.takes_turns:
        caches.release()


def _serve(mailbox: Mailbox, run_event_loop: Callable[[Any], None], scheduler: Any) -> None:
    """Run a scheduler. If memory runs out, wait to be replaced: SGLang would kill the engine before it can say why."""
    freeze_garbage_collector()
    try:
        run_event_loop(scheduler)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        log.warning("%s", error)
        mailbox.out_of_memory.value = True
        threading.Event().wait(scheduler.server_args.watchdog_timeout)
        raise
