"""The sampling peer: stock SGLang, with CUDA graphs and the overlap scheduler. It records no logprobs."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.comparison.ours import TIMEOUT
from benchmarks.comparison.profiles import Profile, profile_engine
from benchmarks.comparison.settings import Settings
from benchmarks.comparison.timing import timed
from benchmarks.comparison.workload import PROMPT_TOKENS, Figures, Model
from benchmarks.comparison.works import MAX_BATCH, WORKS, Work
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.stock_sglang import write_for_sglang
from lockstep.rl.formats.peft_format import Adapter

ADAPTER = "policy"
PREFILL_CHUNK = 8192  # tokens; SGLang's default on Hopper, and Lockstep's
MARGIN = 256  # tokens for each request, so that SGLang admits all at once
GRAPH_SIZES = [1, 2, 4, 8, 12, *range(16, MAX_BATCH + 1, 8)]  # SGLang's default
FLUSH_TIMEOUT = 60.0

# With the overlap scheduler, a request under the prefix cache takes five recurrent states.
PREFIX_CACHE = dict(
    disable_radix_cache=False, mamba_radix_cache_strategy="extra_buffer", max_mamba_cache_size=5 * MAX_BATCH
)
# It writes the recurrent state once in 16 tokens. SGLang refuses it together with PREFIX_CACHE.
REPLAY = dict(enable_linear_replayssm=True)
# SGLang's default for prefill. Unless it is named, SGLang drops those graphs when memory is short.
PREFILL_GRAPHS = dict(cuda_graph_backend_prefill="breakable", cuda_graph_bs_prefill=[8 * PROMPT_TOKENS, PREFILL_CHUNK])


def cache_tokens(works: Sequence[Work]) -> int:
    """The size of a key-value cache that holds any of these works whole."""
    return max(work.num_tokens(MARGIN) for work in works)


def engine_arguments(model: Model, works: Sequence[Work], adapter: Path | None) -> dict[str, Any]:
    """The arguments of an engine that has room for these works, and a graph for each of their batch sizes."""
    has_tail = any(len(set(work.response_lengths)) > 1 for work in works)
    arguments: dict[str, Any] = dict(
        model_path=str(model.folder),
        dtype="bfloat16",
        host="127.0.0.1",
        log_level="error",
        skip_tokenizer_init=True,
        enable_multimodal=False,
        attention_backend="fa3",
        mm_attention_backend="sdpa",
        sampling_backend="pytorch",  # without top-k or top-p, every backend draws with torch
        grammar_backend="none",
        disable_radix_cache=True,
        watchdog_timeout=TIMEOUT,
        max_running_requests=MAX_BATCH,
        max_total_tokens=cache_tokens(works),
        context_length=max(work.context for work in works) + MARGIN,
        mem_fraction_static=0.99,
        chunked_prefill_size=PREFILL_CHUNK,
        cuda_graph_bs_decode=GRAPH_SIZES if has_tail else sorted({work.num_samples for work in works}),
        cuda_graph_backend_prefill="disabled",
    )
    if adapter:
        lora_paths = {ADAPTER: str(adapter)}
        arguments |= dict(enable_lora=True, lora_paths=lora_paths, max_loras_per_batch=1, lora_backend="triton")
    return arguments


class StockSglang:
    def __init__(
        self, model: Model, lora: bool, settings: Settings, works: Sequence[Work], chosen: Sequence[Work], scratch: Path
    ) -> None:
        """Size an engine for `works`, and warm it up for the `chosen` ones."""
        self.model = model
        self.lora = lora
        self.folder = Path(tempfile.mkdtemp(dir=scratch))
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.folder}/store"  # TCP would listen
        import sglang

        if lora:
            write_for_sglang(self.folder, Adapter(*model.adapter()), "base", Checkpoint(model.folder), lossy=False)
        arguments = engine_arguments(model, works, self.folder if lora else None) | dict(settings)
        self.has_prefix_cache = not arguments["disable_radix_cache"]
        self.engine = sglang.Engine(**arguments)
        num_tokens = self.engine._scheduler_init_result.scheduler_infos[0]["max_total_num_tokens"]
        if num_tokens < max((work.num_tokens() for work in chosen), default=0):
            raise RuntimeError(f"SGLang found memory for only {num_tokens} tokens. Run this side with fewer others.")
        for work in chosen:
            self.run(work.warm_up())
        self.engine.freeze_gc()  # as Lockstep does

    def run(self, work: Work) -> Figures:
        prompts = list(map(list, work.prompts(self.model.num_ids)))
        with timed() as figures:
            outputs = self._sample(work, prompts)
        assert tuple(output["meta_info"]["completion_tokens"] for output in outputs) == work.response_lengths
        self._empty_prefix_cache()
        return figures | {"cached_tokens": sum(output["meta_info"]["cached_tokens"] for output in outputs)}

    def profile(self, work: Work) -> Profile:
        prompts = list(map(list, work.prompts(self.model.num_ids)))
        profile = profile_engine(self.engine, partial(self._sample, work, prompts), self.model.device)
        self._empty_prefix_cache()
        return profile

    def reload(self) -> Figures:
        """Time a reload from files that are written already. The copy to the GPU comes later, and is not timed."""
        with timed() as figures:
            unloaded = self.engine.unload_lora_adapter(ADAPTER)
            loaded = self.engine.load_lora_adapter(ADAPTER, str(self.folder))
        assert unloaded.success and loaded.success, (unloaded, loaded)
        self.run(WORKS["short_8"].cut(1))
        return figures

    def _sample(self, work: Work, prompts: list[list[int]]) -> list[dict[str, Any]]:
        """With the prefix cache, first prefill each group's prompt. Arriving together, its samples would each do so."""
        if self.has_prefix_cache and work.group_size > 1:
            prefixes = [prompt[:-1] for prompt in prompts[:: work.group_size]]  # the last token gives the first logits
            self._generate(prefixes, [1] * work.num_prompts)
        return self._generate(prompts, work.response_lengths)

    def _generate(self, prompts: list[list[int]], lengths: Sequence[int]) -> list[dict[str, Any]]:
        sampling_params = [
            {"temperature": 1.0, "max_new_tokens": length, "ignore_eos": True, "sampling_seed": seed}
            for seed, length in enumerate(lengths)
        ]
        lora_path = [ADAPTER] * len(prompts) if self.lora else None
        return self.engine.generate(input_ids=prompts, sampling_params=sampling_params, lora_path=lora_path)

    def _empty_prefix_cache(self) -> None:
        if self.has_prefix_cache:
            flushed = self.engine.loop.run_until_complete(self.engine.tokenizer_manager.flush_cache(FLUSH_TIMEOUT))
            assert flushed.success, flushed
