"""Lockstep against stock SGLang and transformers + PEFT + FLA, on one card, with random weights.

    python benchmarks/compare.py --json FILE

It needs an idle card of 80 GB or more, and 40 GB in the work folder. benchmarks/README.md describes the JSON.
"""

import ast
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import tyro

from benchmarks import random_weights
from benchmarks.comparison import ours, peers, report, sides
from benchmarks.comparison.floors import Card
from benchmarks.comparison.sides import Measurements, Side
from benchmarks.comparison.workload import FEW_REQUESTS, NEW_TOKENS, RANK, REQUESTS, TARGETS, Model
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rollout.actor import ENVIRONMENT

MANY_REQUESTS = 256
LONG_RESPONSE = 5000
SEQUENCE_LENGTHS = (2000, 8000, 32000)
DENSE_LAYERS = 32
LEAST_LENGTH = 0.98  # of the peers' responses: in the real loop a random model may draw a stop token
USABLE_SHARE = 0.93  # of the free memory, since the sides' needs are estimates


@dataclass(frozen=True)
class Options:
    json: Path
    """Where the figures go. It is rewritten whenever some sides are done."""
    work: Path | None = None
    """A folder that keeps the random checkpoints for the next run. By default a temporary one."""
    rounds: int = 3
    """How often each side does each work that a ratio is made of, after its warm-up."""
    context_rounds: int = 3
    """The same for the others: sampling's growth, and stock SGLang in deterministic mode and without LoRA."""
    layers: int = DENSE_LAYERS
    """Of the 4B model. Fewer only rehearse the benchmark."""
    moe_layers: int = 12
    """Of the 35B-A3B model, whose 40 take 65 GiB in bf16."""
    stock: tuple[str, ...] = ()
    """More arguments for stock SGLang's engines, as in attention_backend=triton."""
    tune_fla: bool = True
    """Let FLA tune its kernels for transformers, which takes minutes at first. Otherwise it runs with Lockstep's."""
    only: tuple[str, ...] = ()
    """The sides to run, by name. By default all."""
    timeout: float = 1200
    """The seconds that a side may take to start, or for one run. Stock SGLang compiles its int4 kernel for minutes."""


def parse_settings(given: tuple[str, ...]) -> dict[str, Any]:
    """A value is a Python literal, `true`, `false`, or else a string."""
    settings = dict[str, Any]()
    for name, equals, text in (setting.partition("=") for setting in given):
        if not equals:
            sys.exit(f"--stock {name} has no value. Write it as in attention_backend=triton.")
        if name in ("disable_cuda_graph", "disable_prefill_cuda_graph"):
            sys.exit(f"SGLang would keep its prefill graphs despite {name}. Pass cuda_graph_backend_prefill=disabled.")
        try:
            settings[name] = ast.literal_eval(text.title() if text in ("true", "false") else text)
        except (ValueError, SyntaxError):
            settings[name] = text
    return settings


def plan(dense: Model, moe: Model, stock: dict[str, Any], tune_fla: bool) -> list[Side]:
    """The samplers come before the trainers, which check what they drew."""

    def rollouts(*counts: int) -> dict[str, methodcaller]:
        return {str(count): methodcaller("rollout", count) for count in counts}

    def peer(name: str, model: Model, lora: bool = True, **settings: str | bool) -> Side:
        gib = 6 + model.num_layers * (1.8 if model.has_experts else 0.22 if model.quant else 0.37)
        start = partial(peers.StockSglang, model, lora, stock | settings)
        return Side(name, start, gib, both, imports=["sglang.srt.entrypoints.engine"])

    def sampler(name: str, model: Model, gib_per_layer: float, *settings: Any) -> Side:
        return Side(name, partial(ours.Sampler, model, *settings), 3.5 + gib_per_layer * model.num_layers, both)

    both = rollouts(REQUESTS, FEW_REQUESTS)
    bf16 = replace(dense, quant=None)
    layers = dense.num_layers
    reload = {"reload": methodcaller("reload")}
    moe_bf16 = replace(moe, quant=None)
    long_responses = {f"{FEW_REQUESTS}x{LONG_RESPONSE}": methodcaller("rollout", FEW_REQUESTS, LONG_RESPONSE)}
    long_sequences = {f"1x{n}": methodcaller("train", 1, n, recompute=True) for n in SEQUENCE_LENGTHS}
    check = {"check": methodcaller("check")}
    kernels = {"kernels": methodcaller("profile", SEQUENCE_LENGTHS[-1])}
    return [
        replace(peer("stock_lora", bf16), works=both | reload),
        replace(peer("stock_lora_triton", bf16, lora_backend="triton"), works=both | reload),
        peer("stock_lora_awq", dense),
        peer("stock_lora_awq_triton", dense, lora_backend="triton"),
        # In a prefill graph this LoRA backend launches blocks for the longest possible request, which may be slower.
        peer("stock_lora_triton_eager", bf16, lora_backend="triton", cuda_graph_backend_prefill="disabled"),
        peer("stock_lora_awq_triton_eager", dense, lora_backend="triton", cuda_graph_backend_prefill="disabled"),
        replace(sampler("ours", dense, 0.74, "auto", REQUESTS, LONG_RESPONSE), context=long_responses),
        sampler("ours_packed", dense, 0.59, "packed", REQUESTS),
        replace(peer("stock_no_lora", bf16, lora=False), works={}, context=both),
        replace(peer("stock_lora_deterministic", bf16, enable_deterministic_inference=True), works={}, context=both),
        replace(sampler("ours_wide", dense, 2.33, "auto", MANY_REQUESTS), works={}, context=rollouts(MANY_REQUESTS)),
        replace(peer("stock_lora_moe", moe_bf16), works=rollouts(REQUESTS)),
        replace(peer("stock_lora_moe_triton", moe_bf16, lora_backend="triton"), works=rollouts(REQUESTS)),
        replace(sampler("ours_moe", moe, 1.1, "auto", REQUESTS), works=rollouts(REQUESTS)),
        Side(
            "peft",
            partial(peers.Peft, dense, tune_fla),
            2.5 + 0.22 * layers,
            works={"forward": methodcaller("run", backward=False), "train": methodcaller("run", backward=True)},
            passing_gib=14 + 1.2 * layers,
            imports=["peft", "transformers.models.qwen3_5.modeling_qwen3_5"],
        ),
        Side(
            "ours_trainer",
            partial(ours.Trainer, dense),
            4 + 0.45 * layers,
            works={"train": methodcaller("train")} | long_sequences,
            context=check | kernels,
            passing_gib=8 + layers,
            imports=["lockstep.trainer.trainer"],
        ),
        Side(
            "ours_moe_trainer",
            partial(ours.Trainer, moe),
            6 + 0.6 * moe.num_layers,
            works={},
            context=check,
            passing_gib=2,
            imports=["lockstep.trainer.trainer"],
        ),
    ]


def floors(card: Card, dense: Model, moe: Model) -> dict[str, float]:
    """Ours are for what it holds: expanded weights, but for `ours_packed` and the experts."""
    model = Checkpoint(dense.folder)
    found = dict[str, float]()
    for side in ("ours", "ours_packed", *report.STOCK_LORA, "stock_lora_deterministic", "stock_no_lora", "ours_wide"):
        packed = side == "ours_packed" or "awq" in side
        found |= {
            f"{side}/{n}": card.rollout_seconds(model, packed, n) for n in (FEW_REQUESTS, REQUESTS, MANY_REQUESTS)
        }
    found[f"ours/{FEW_REQUESTS}x{LONG_RESPONSE}"] = card.rollout_seconds(model, False, FEW_REQUESTS, LONG_RESPONSE)
    for side in ("ours_moe", *report.STOCK_MOE):
        found[f"{side}/64"] = card.rollout_seconds(Checkpoint(moe.folder), side == "ours_moe", REQUESTS)
    found |= {f"ours_trainer/1x{n}": card.train_seconds(model, 1, n) for n in SEQUENCE_LENGTHS}
    found["ours_trainer/train"] = found["peft/train"] = card.train_seconds(model)
    found["peft/forward"] = found["peft/train"] / 2
    found["ours_loop/step"] = found["ours/64"] + found["peft/train"]
    found["baseline/step"] = found["ours_loop/step"] + found["peft/forward"]
    return found


def measure_loop(model: Model, rounds: int, found: Measurements) -> None:
    """The real command twice: for its memory, then for its times. A group needs two samples, so it has 32 prompts."""
    sizes = f"--steps {rounds + 1} --prompts-per-step {REQUESTS // 2} --samples-per-prompt 2 --lora.rank {RANK}"
    flags = [*f"{sizes} --max-new-tokens {NEW_TOKENS} --temperature 1".split(), "--lora.targets", *TARGETS]
    work = model.work / "samples"
    memory = None
    for start in ("first", "second"):
        print(f"Running lockstep train, {start} start", flush=True)
        run = random_weights.train(model.folder, work, [*flags, "--out", str(work / start)], start == "first")
        memory = memory or run.memory
        if run.status:
            found.failures["ours_loop"] = f"lockstep train ended with status {run.status}"
            return
    if (length := min(row["rollout/response_len/mean"] for row in run.steps)) < LEAST_LENGTH * NEW_TOKENS:
        found.failures["ours_loop"] = f"a step's responses had {length:.0f} tokens on average, not {NEW_TOKENS}"
        return
    assert memory is not None
    phases = {phase: f"perf/{phase}_time" for phase in ("step", "rollout", "train", "update_weights")}
    for phase, key in phases.items():
        found.runs[f"ours_loop/{phase}"] = [{"seconds": row[key]} for row in run.steps[1:]]
    for figures, row in zip(found.runs["ours_loop/step"], run.steps[1:], strict=True):
        figures |= {"response_tokens": row["rollout/response_len/mean"], "card_peak_gib": memory.gpu_gib}
        figures |= {f"estimated_{part}_gib": memory.estimate[part] for part in ("peak", "trainer", "sampler")}
        figures |= {f"{side}_peak_gib": row[f"perf/{side}_peak_memory_gib"] for side in ("trainer", "rollout")}
    differences = [row["train/train_rollout_logprob_max_diff"] for row in run.steps]
    found.runs["ours_loop/start"] = [{"seconds": run.start_seconds, "kernels_compiled": run.kernels_compiled}]
    found.runs["ours_loop/first_step"] = [{"seconds": run.steps[0]["perf/step_time"], "max_diff": max(differences)}]


def prepare(models: list[Model], timeout: float) -> Card:
    """In other processes, so that this one holds nothing on the card."""
    with ProcessPoolExecutor(1 + len(models), multiprocessing.get_context("spawn")) as pool:
        measured = pool.submit(Card.measure)
        list(pool.map(Model.write, models, timeout=timeout))
        return measured.result(timeout)


def save(options: Options, card: Card, found: Measurements, least: dict[str, float]) -> report.Summary:
    settings = {key: value for key, value in asdict(options).items() if not isinstance(value, Path)}
    result = report.build_report(found.runs, least) | {"card": asdict(card), "settings": settings}
    options.json.write_text(json.dumps(result | {"failures": found.failures}, indent=1) + "\n")
    return result


def main(options: Options, work: Path) -> int:
    dense = Model(work, False, options.layers, "awq")
    moe = Model(work, True, options.moe_layers, "awq")
    everything = plan(dense, moe, parse_settings(options.stock), options.tune_fla)
    names = [*(side.name for side in everything), "ours_loop"]
    if unknown := set(options.only) - set(names):
        sys.exit(f"--only {unknown.pop()} is none of {', '.join(names)}.")
    if not torch.cuda.is_available():
        sys.exit("The comparison needs a CUDA device. benchmarks/cpu_step.py is the one for a CPU.")
    if min(options.rounds, options.context_rounds) < 1:
        sys.exit("--rounds and --context-rounds must be at least 1.")
    options.json.touch()
    shutil.rmtree(work / "samples", ignore_errors=True)
    (work / "samples").mkdir(parents=True)

    os.environ.update(ENVIRONMENT)  # for stock SGLang too: loopback only, and no DeepGEMM, which is for fp8
    found = Measurements()
    hosts = [sides.Host(side) for side in everything if side.name in (options.only or names)]
    try:
        card = prepare([replace(model, quant=q) for model in (moe, dense) for q in (None, "awq")], options.timeout)
        least = floors(card, dense, moe)
        for wave in sides.waves(hosts, USABLE_SHARE * card.free_gib):
            sides.measure(wave, options.rounds, options.context_rounds, options.timeout, found)
            save(options, card, found, least)
    finally:
        for host in hosts:
            host.close()
    if "ours_loop" in (options.only or names):
        measure_loop(dense, options.rounds, found)
    print(
        card,
        report.as_text(save(options, card, found, least)),
        *(f"{side} failed: {why}" for side, why in found.failures.items()),
        sep="\n",
    )
    return bool(found.failures)


if __name__ == "__main__":
    given = tyro.cli(Options, description=__doc__)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        sys.exit(main(given, (given.work or Path(scratch)).absolute()))
