"""Lockstep's whole step: `lockstep train` through Ray, which checks every logprob itself."""

import json
import math
import random
import string
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.any_reward import REWARD
from benchmarks.comparison.settings import Settings, as_config, as_flags
from benchmarks.comparison.workload import RANK, Figures, Model
from benchmarks.comparison.works import Work
from benchmarks.random_weights import write_prompts
from benchmarks.watched_run import LOCKSTEP, Run, watch_run
from lockstep.rl.chat.byte_tokenizer import BYTE_VOCAB_SIZE
from lockstep.rl.chat.format import ChatFormat
from lockstep.rl.run.sample_files import SAMPLES

RECIPE = "qwen3.5-35b-a3b"
PHASES = ("rollout", "train", "update_weights")
PROMPT_SUPPLY = 4  # times the prompts that whole steps take, since partial rollouts start more groups


@dataclass(frozen=True)
class Loop:
    """Runs the command on the dense model or, under its recipe, on the MoE. Step 1 is each run's warm-up."""

    model: Model
    settings: Settings
    scratch: Path
    timeout: float

    def steps(self, work: Work, num_steps: int) -> list[Figures]:
        """Time steps that each sample exactly this work."""
        run = self._train_on_exactly(work, 1 + num_steps)
        figures = []
        for row in run.steps[1:]:
            phases = {f"{phase}_seconds": row[f"perf/{phase}_time"] for phase in PHASES}
            figures.append({"seconds": row["perf/step_time"], **phases, "max_diff": _max_diff(run)})
        return figures

    def sft_steps(self, work: Work, num_steps: int) -> list[Figures]:
        """Time steps of supervised fine-tuning that each train on exactly this work."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        data = folder / "examples.jsonl"
        write_prompts(data, ChatFormat(self.model.folder), [work.prompt_length] * work.num_samples)
        rows = map(json.loads, data.read_text().splitlines())
        lengths = [length - 1 for length in work.response_lengths]  # without the stop token
        examples = [row | {"completion": random_text(length)} for row, length in zip(rows, lengths, strict=True)]
        data.write_text("".join(json.dumps(example) + "\n" for example in examples))
        settings = {
            "method": "sft",
            "model": self.model.folder,
            "data": data,
            "device": self.model.device,
            "steps": 1 + num_steps,
            "batch_size": work.num_samples,
            "lora.rank": RANK,
            "lora.targets": self.model.targets,
            "max_restarts": 0,
        }
        run = self._watch(as_flags(settings | dict(self.settings)), folder)
        if any(row["train/tokens"] != work.num_tokens() for row in run.steps):
            raise RuntimeError(f"The steps do not have the {work.num_tokens()} tokens of {work.name}.")
        return [{"seconds": row["perf/step_time"]} for row in run.steps[1:]]

    def start(self, work: Work) -> list[Figures]:
        """Run twice: for the memory, and then for the time of a start that finds its kernels compiled."""
        first = self._train_on_exactly(work, 2, with_memory=True)
        second = self._train_on_exactly(work, 2)
        assert first.memory is not None
        figures = {"seconds": second.start_seconds, "kernels_compiled": second.kernels_compiled}
        figures["max_diff"] = max(_max_diff(first), _max_diff(second))
        figures["card_peak_gib"] = first.memory.gpu_gib
        for part in first.memory.estimate.keys() & {"peak", "trainer", "sampler"}:
            figures[f"estimated_{part}_gib"] = first.memory.estimate[part]
        for side in ("trainer", "rollout"):
            figures[f"{side}_peak_gib"] = first.steps[-1][f"perf/{side}_peak_memory_gib"]
        return [figures]

    def throughput(self, work: Work, num_steps: int, partial_rollouts: bool) -> list[Figures]:
        """Count the response tokens that are trained on in a second, when the model ends its responses itself.

        Their lengths are geometric and cut at the work's longest, with about the work's mean.
        """
        folder = with_stop_tokens(self.model, work, Path(tempfile.mkdtemp(dir=self.scratch)))
        flags = ["--partial-rollouts", "true"] if partial_rollouts else []
        # Counting from amid a round would credit tokens that were sampled before.
        num_warm_ups = 1 + as_config(self.settings).max_wait_steps if partial_rollouts else 1
        run = self._train(folder, work, num_warm_ups + num_steps, flags, LOCKSTEP)
        rows = run.steps[num_warm_ups:]
        samples = [sample for row in rows for sample in _samples(run, row["step"])]
        lengths = [len(sample["response_tokens"]) for sample in samples if sample["advantage"] is not None]
        seconds = sum(row["perf/step_time"] for row in rows)
        figures = {
            "seconds": seconds / len(rows),
            "tokens_per_second": sum(lengths) / seconds,
            "sampled_per_trained_token": sum(row["train/sampled_tokens"] for row in rows) / sum(lengths),
            "batch": max(row["perf/rollout_peak_batch"] for row in rows),
            "steps": len(rows),
            "samples": len(lengths),
            "mean_length": fmean(lengths),
            "truncated_share": fmean(sample["truncated"] for sample in samples),
            "max_diff": _max_diff(run),
        }
        return [figures]

    def _train_on_exactly(self, work: Work, num_steps: int, with_memory: bool = False) -> Run:
        lengths = ",".join(map(str, work.response_lengths))
        command = [sys.executable, "-m", "benchmarks.comparison.fixed_lengths", lengths]
        run = self._train(self.model.folder, work, num_steps, [], command, with_memory)
        expected = [(work.prompt_length, length) for length in work.response_lengths]
        for row in run.steps:
            samples = _samples(run, row["step"])
            if [(len(sample["prompt_tokens"]), len(sample["response_tokens"])) for sample in samples] != expected:
                raise RuntimeError(f"The samples of step {row['step']} do not have the lengths of {work.name}.")
        return run

    def _train(
        self,
        model: Path,
        work: Work,
        num_steps: int,
        flags: Sequence[str],
        command: Sequence[str],
        with_memory: bool = False,
    ) -> Run:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        data = folder / "prompts.jsonl"
        write_prompts(data, ChatFormat(model), [work.prompt_length] * (PROMPT_SUPPLY * num_steps * work.num_prompts))
        settings: dict[str, Any] = {
            "model": model,
            "data": data,
            "reward": REWARD,
            "device": self.model.device,
            "steps": num_steps,
            "prompts_per_step": work.num_prompts,
            "samples_per_prompt": work.group_size,
            "max_prompt_tokens": work.prompt_length,
            "max_new_tokens": max(work.response_lengths),
            "thinking": None,  # the recipe sets it, and a random model's chat template has no such switch
            "max_restarts": 0,  # a step that was done again would be no measurement
        }
        if not self.model.has_experts:
            settings |= {"lora.rank": RANK, "lora.targets": self.model.targets, "temperature": 1.0, "lr": 1e-4}
        recipe = [RECIPE] if self.model.has_experts else []
        arguments = [*recipe, *as_flags(settings | dict(self.settings)), *flags]
        return self._watch(arguments, folder, command, with_memory)

    def _watch(
        self, arguments: Sequence[str], folder: Path, command: Sequence[str] = LOCKSTEP, with_memory: bool = False
    ) -> Run:
        run = watch_run(arguments, folder / "run", self.timeout, with_memory, command)
        if run.status:
            raise RuntimeError(f"lockstep train ended with status {run.status}")
        return run


def random_text(length: int) -> str:
    """Letters, of which a random model's tokenizer makes one token each."""
    return "".join(random.Random(length).choices(string.ascii_lowercase, k=length))


def stop_probability(work: Work) -> float:
    """The chance of stopping at each token that gives the work's mean length, if responses are cut at its longest."""
    longest = max(work.response_lengths)
    candidates = np.geomspace(0.01 / longest, 0.99, 10_000)
    means = (1 - (1 - candidates) ** longest) / candidates
    return float(candidates[np.abs(means - fmean(work.response_lengths)).argmin()])


def with_stop_tokens(model: Model, work: Work, folder: Path) -> Path:
    """Link a model's files into a folder, and declare enough stop tokens there for `stop_probability`.

    Over many positions, a random model draws every id about as often as any other.
    """
    for path in model.folder.iterdir():
        (folder / path.name).symlink_to(path)
    vocab_size = model.sizes["vocab_size"]
    num_added = math.ceil(stop_probability(work) * vocab_size) - len(ChatFormat(model.folder).stop_tokens)
    added = list(range(BYTE_VOCAB_SIZE, BYTE_VOCAB_SIZE + num_added))  # no prompt holds these
    with (folder / "generation_config.json").open("x") as file:
        json.dump({"eos_token_id": added}, file)
    return folder


def _samples(run: Run, step: float) -> list[dict[str, Any]]:
    path = run.out / SAMPLES / f"step-{int(step):06}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()]


def _max_diff(run: Run) -> float:
    return max(row["train/train_rollout_logprob_max_diff"] for row in run.steps)
