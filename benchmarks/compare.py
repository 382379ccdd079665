"""Lockstep against stock SGLang and transformers + PEFT + FLA, on one card, with random weights.

    python benchmarks/compare.py --json FILE

It needs an idle card of 80 GB, and 40 GB in the work folder. docs/speed.md describes the work and the JSON.
"""

import json
import multiprocessing
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from operator import methodcaller
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import tyro

from benchmarks import random_weights
from benchmarks.comparison import ours, peers, report, sides
from benchmarks.comparison.floors import Card
from benchmarks.comparison.sides import Measurements, Side
from benchmarks.comparison.workload import NEW_TOKENS, RANK, REQUESTS, TARGETS, Model
from rl.model.checkpoint import Checkpoint

MANY_REQUESTS, LONG_RESPONSE, SEQUENCE_LENGTHS = 256, 5000, (2000, 8000, 32000)
DENSE_LAYERS = 32


@dataclass(frozen=True)
class Options:
    json: Path
    """Where the figures go. It is rewritten as they come in."""
    work: Path | None = None
    """A folder that keeps the random checkpoints for the next run. By default a temporary one."""
    rounds: int = 3
    """How often each side does each work, after its warm-up."""
    layers: int = DENSE_LAYERS
    """Of the 4B model. Fewer only rehearse the benchmark."""
    moe_layers: int = 12
    """Of the 35B-A3B model, whose 40 take 65 GiB in bf16."""
    stock: tuple[str, ...] = ()
    """More arguments for stock SGLang's engines, as in attention_backend=triton."""
    only: tuple[str, ...] = ()
    """The sides to run, by name. By default all."""
    timeout: float = 1200
    """The seconds that a side may take to start, or for one run. Stock SGLang compiles its int4 kernel for minutes."""


def plan(dense: Model, moe: Model, stock: dict[str, str]) -> list[Side]:
    """The samplers come before the trainers, which check what they drew."""

    def gib(model: Model, fixed: float, per_layer: float) -> float:
        return fixed + per_layer * model.num_layers

    def peer(name: str, model: Model, lora: bool = True, **settings: str | bool) -> Side:
        per_layer = 1.75 if model.has_experts else 0.2 if model.quant else 0.38
        works = {"64": both["64"]} if model.has_experts else both
        return Side(name, partial(peers.StockSglang, model, lora, stock | settings), gib(model, 5, per_layer), works)

    both, bf16 = {str(n): methodcaller("rollout", n) for n in (REQUESTS, 8)}, replace(dense, quant=None)
    check = {"check": methodcaller("check")}
    long_sequences = {f"1x{n}": methodcaller("train", 1, n, recompute=True) for n in SEQUENCE_LENGTHS}
    return [
        replace(peer("stock_lora", bf16), works=both | {"reload": methodcaller("reload")}),
        peer("stock_lora_triton", bf16, lora_backend="triton"),
        peer("stock_lora_awq", dense),
        Side(
            *("ours", partial(ours.Sampler, dense, "auto", REQUESTS, LONG_RESPONSE), gib(dense, 4.5, 0.76), both),
            once={f"8x{LONG_RESPONSE}": methodcaller("rollout", 8, LONG_RESPONSE)},
        ),
        Side("ours_packed", partial(ours.Sampler, dense, "packed", REQUESTS), gib(dense, 4.5, 0.6), both),
        peer("stock_lora_deterministic", bf16, enable_deterministic_inference=True),
        peer("stock_no_lora", bf16, lora=False),
        Side(
            *("ours_wide", partial(ours.Sampler, dense, "auto", MANY_REQUESTS), gib(dense, 5.5, 2.32), {}),
            once={str(MANY_REQUESTS): methodcaller("rollout", MANY_REQUESTS)},
        ),
        peer("stock_lora_moe", replace(moe, quant=None)),
        Side("ours_moe", partial(ours.Sampler, moe, "auto", REQUESTS), gib(moe, 5, 1), {"64": both["64"]}),
        Side(
            *("peft", partial(peers.Peft, dense), gib(dense, 17, 1.45)),
            {"forward": methodcaller("run", backward=False), "train": methodcaller("run", backward=True)},
        ),
        Side(
            *("ours_trainer", partial(ours.Trainer, dense), gib(dense, 9, 1.35)),
            works={"train": methodcaller("train")} | long_sequences,
            once={"kernels": methodcaller("profile", SEQUENCE_LENGTHS[-1])} | check,
        ),
        Side("ours_moe_trainer", partial(ours.Trainer, moe), gib(moe, 6, 0.6), {}, check),
    ]


def floors(card: Card, dense: Model, moe: Model) -> dict[str, float]:
    """Ours are for what it holds: expanded weights, but for `ours_packed` and the experts."""
    model, found = Checkpoint(dense.folder), dict[str, float]()
    for side in ("ours", "ours_packed", *report.STOCK_LORA, "stock_lora_deterministic", "stock_no_lora", "ours_wide"):
        packed = side in ("ours_packed", "stock_lora_awq")
        found |= {f"{side}/{n}": card.rollout_seconds(model, packed, n) for n in (8, REQUESTS, MANY_REQUESTS)}
    found[f"ours/8x{LONG_RESPONSE}"] = card.rollout_seconds(model, False, 8, LONG_RESPONSE)
    for side in ("ours_moe", "stock_lora_moe"):
        found[f"{side}/64"] = card.rollout_seconds(Checkpoint(moe.folder), side == "ours_moe", REQUESTS)
    found |= {f"ours_trainer/1x{n}": card.train_seconds(model, 1, n) for n in SEQUENCE_LENGTHS}
    found["ours_trainer/train"] = found["peft/train"] = card.train_seconds(model)
    found["peft/forward"] = found["peft/train"] / 2
    found["ours_loop/step"] = found["ours/64"] + found["peft/train"]
    found["baseline/step"] = found["ours_loop/step"] + found["peft/forward"]
    return found


def measure_loop(model: Model, rounds: int, found: Measurements) -> None:
    """The real command. A group needs two samples, so its 64 requests have 32 prompts."""
    sizes = f"--steps {rounds + 1} --prompts-per-step {REQUESTS // 2} --samples-per-prompt 2 --lora.rank {RANK}"
    flags = [*f"{sizes} --max-new-tokens {NEW_TOKENS} --temperature 1".split(), "--lora.targets", *TARGETS]
    run = random_weights.train(model.folder, model.work / "samples", flags)
    if run.status:
        found.failures["ours_loop"] = f"lockstep train ended with status {run.status}"
        return
    phases = {phase: f"perf/{phase}_time" for phase in ("step", "rollout", "train", "update_weights")}
    for phase, key in phases.items():
        found.runs[f"ours_loop/{phase}"] = [{"seconds": row[key]} for row in run.steps[1:]]
    for figures, row in zip(found.runs["ours_loop/step"], run.steps[1:], strict=True):
        figures["response_tokens"] = row["rollout/response_len/mean"]
    differences = [row["train/train_rollout_logprob_max_diff"] for row in run.steps]
    found.runs["ours_loop/start"] = [{"seconds": run.start_seconds, "kernels_compiled": run.kernels_compiled}]
    found.runs["ours_loop/first_step"] = [{"seconds": run.steps[0]["perf/step_time"], "max_diff": max(differences)}]


def main(options: Options, work: Path) -> int:
    dense, moe = Model(work, False, options.layers, "awq"), Model(work, True, options.moe_layers, "awq")
    everything = plan(dense, moe, dict(setting.split("=", 1) for setting in options.stock))
    names = [*(side.name for side in everything), "ours_loop"]
    if unknown := set(options.only) - set(names):
        sys.exit(f"--only {unknown.pop()} is none of {', '.join(names)}.")
    if not torch.cuda.is_available():
        sys.exit("The comparison needs a CUDA device. benchmarks/cpu_step.py is the one for a CPU.")
    options.json.touch()
    shutil.rmtree(work / "samples", ignore_errors=True)
    (work / "samples").mkdir(parents=True)

    with ProcessPoolExecutor(5, multiprocessing.get_context("spawn")) as pool:
        measured, models = pool.submit(Card.measure), [replace(m, quant=q) for m in (moe, dense) for q in (None, "awq")]
        list(pool.map(Model.write, models, timeout=options.timeout))
        card = measured.result(options.timeout)
    chosen = [side for side in everything if side.name in (options.only or names)]
    found, least = Measurements(), floors(card, dense, moe)

    def save() -> report.Summary:
        settings = {key: getattr(options, key) for key in ("rounds", "layers", "moe_layers", "stock")}
        result = report.build_report(found.runs, least) | {"card": asdict(card), "settings": settings}
        options.json.write_text(json.dumps(result | {"failures": found.failures}, indent=1) + "\n")
        return result

    for wave in sides.waves(chosen, card.free_gib):
        sides.measure(wave, options.rounds, options.timeout, found)
        save()
    if "ours_loop" in (options.only or names):
        measure_loop(dense, options.rounds, found)
    print(card, report.as_text(save()), *(f"{side} failed: {why}" for side, why in found.failures.items()), sep="\n")
    return bool(found.failures)


if __name__ == "__main__":
    given = tyro.cli(Options, description=__doc__)
    with tempfile.TemporaryDirectory(prefix="lockstep-") as scratch:
        sys.exit(main(given, (given.work or Path(scratch)).absolute()))
