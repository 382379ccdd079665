"""The inexact stack: stock SGLang for sampling, and transformers + PEFT + FLA for training."""

import os
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.comparison.ours import DEVICE, GIB, TIMEOUT
from benchmarks.comparison.workload import (
    FEW_REQUESTS,
    NEW_TOKENS,
    PROMPT_TOKENS,
    RANK,
    REQUESTS,
    TARGETS,
    Figures,
    Model,
    random_tokens,
)
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.export.stock_sglang import write_for_sglang
from lockstep.rl.formats.peft_format import Adapter

MICRO_BATCH = 8  # sequences; they take 54 GiB without recompute
PREFILL_CHUNK = 8192  # tokens; SGLang's default on Hopper, and Lockstep's


def stock_arguments(model: Model, adapter: Path | None) -> dict[str, Any]:
    """Graphs are recorded for the sizes that are timed.

    `breakable` is SGLang's default for prefill. Unless it is named, SGLang drops those graphs when memory is short.
    """
    arguments: dict[str, Any] = dict(
        model_path=str(model.folder),
        dtype="bfloat16",
        host="127.0.0.1",
        log_level="error",
        skip_tokenizer_init=True,
        enable_multimodal=False,
        mm_attention_backend="sdpa",
        grammar_backend="none",
        disable_radix_cache=True,
        watchdog_timeout=TIMEOUT,
        max_running_requests=REQUESTS,
        max_total_tokens=REQUESTS * 1024,
        context_length=1024,
        mem_fraction_static=0.99,
        chunked_prefill_size=PREFILL_CHUNK,
        cuda_graph_bs_decode=[FEW_REQUESTS, REQUESTS],
        cuda_graph_backend_prefill="breakable",
        cuda_graph_bs_prefill=[FEW_REQUESTS * PROMPT_TOKENS, PREFILL_CHUNK],
    )
    if adapter:
        arguments |= dict(enable_lora=True, lora_paths={"policy": str(adapter)}, max_loras_per_batch=1)
    return arguments


class StockSglang:
    """With CUDA graphs and the overlap scheduler. It is spared the prefix cache and the recording of logprobs."""

    def __init__(self, model: Model, lora: bool, settings: Mapping[str, Any]) -> None:
        self.adapter = Path(tempfile.mkdtemp(dir=model.work / "samples"))
        self.lora = lora
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self.adapter}/store"  # TCP would listen
        import sglang

        if lora:
            write_for_sglang(self.adapter, Adapter(*model.adapter()), "base", Checkpoint(model.folder), lossy=False)
        self.engine = sglang.Engine(**stock_arguments(model, self.adapter if lora else None) | dict(settings))
        for count in (FEW_REQUESTS, REQUESTS):
            self.rollout(count, 8)
        self.engine.freeze_gc()  # as Lockstep does

    def rollout(self, count: int, new_tokens: int = NEW_TOKENS) -> Figures:
        prompts = list(map(list, random_tokens(count, PROMPT_TOKENS)))
        sampling = {"temperature": 1.0, "max_new_tokens": new_tokens, "ignore_eos": True}
        start = time.perf_counter()
        outputs = self.engine.generate(
            input_ids=prompts,
            sampling_params=[sampling | {"sampling_seed": seed} for seed in range(count)],
            lora_path=["policy"] * count if self.lora else None,
        )
        seconds = time.perf_counter() - start
        assert all(output["meta_info"]["completion_tokens"] == new_tokens for output in outputs)
        return {"seconds": seconds}

    def reload(self) -> Figures:
        """From files that are written already. The copy to the GPU waits for the next request, which is not timed."""
        start = time.perf_counter()
        replies = self.engine.unload_lora_adapter("policy"), self.engine.load_lora_adapter("policy", str(self.adapter))
        seconds = time.perf_counter() - start
        assert all(reply.success for reply in replies), replies
        self.rollout(FEW_REQUESTS, 1)
        return {"seconds": seconds}


class Peft:
    """All in bf16, adapter included, with no recompute and no optimizer. Only response rows reach the head."""

    def __init__(self, model: Model, tune_fla: bool) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM, Qwen3_5TextConfig
        from transformers.models.qwen3_5 import modeling_qwen3_5

        from lockstep.rl.kernels.gpu.backward import pinned_fla

        assert modeling_qwen3_5.chunk_gated_delta_rule is not None, "it would run without FLA"
        if not tune_fla:
            pinned_fla()
        with torch.device(DEVICE):
            base = AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**model.config["text_config"], use_cache=False))
        lora = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=list(TARGETS))
        self.model = get_peft_model(base.bfloat16(), lora, autocast_adapter_dtype=False).train()
        self.batches = torch.tensor(random_tokens(REQUESTS, PROMPT_TOKENS + NEW_TOKENS), device=DEVICE).split(
            MICRO_BATCH
        )
        self._pass(self.batches[0], backward=True)
        torch.cuda.empty_cache()

    def run(self, backward: bool) -> Figures:
        """Between runs its memory is left to the other sides, so one micro-batch that is not timed takes it back."""
        self._pass(self.batches[0], backward)
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for tokens in self.batches:
            self._pass(tokens, backward)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        torch.cuda.empty_cache()
        return {"seconds": seconds, "peak_gib": torch.cuda.max_memory_allocated() / GIB}

    def _pass(self, tokens: Tensor, backward: bool) -> None:
        with torch.set_grad_enabled(backward):
            total = self._logprobs(tokens).sum()
        if backward:
            total.backward()

    def _logprobs(self, tokens: Tensor) -> Tensor:
        logits = self.model(tokens, logits_to_keep=NEW_TOKENS + 1).logits[:, :-1]
        return logits.log_softmax(-1, dtype=torch.float32).gather(2, tokens[:, PROMPT_TOKENS:, None])
