"""What a speculative step costs against a plain one. That ratio is the accept length at which speculation pays.

    lockstep synth FOLDER_WITH_CONFIG_JSON /tmp/4b --quant awq
    python benchmarks/speculation.py /tmp/4b

The temperature is so low that a random head is nearly always wrong, so the batch stays full to its last step. A short
rollout's time is taken off a long one's, which leaves out the prefill. `--together` is how many samplers the card holds
at once, at about 32 GiB each for 4B. They then take turns, so that a drift in speed falls on all of them alike.
"""

import statistics
import sys
import time
from collections.abc import Sequence
from functools import partial
from itertools import batched
from operator import methodcaller
from pathlib import Path
from typing import Any, cast
from zlib import crc32

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import torch
import tyro

from benchmarks.comparison.ours import generate
from benchmarks.comparison.sides import Host, Measurements, Side, measure
from benchmarks.comparison.workload import PROMPT_TOKENS, RANK, Figures, non_zero_adapter, random_tokens
from lockstep.rl.config import RolloutConfig
from lockstep.rl.flat_tensors import AdapterUpdate, FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.weights import ModelSpec
from lockstep.rl.model.adapter import ALL_LINEAR, AdapterSpec
from lockstep.rl.protocols import Request, SamplingParams
from lockstep.rollout.actor import start_sampler
from lockstep.rollout.sizing import SamplerSizing

SHORT = 4
TEMPERATURE = 0.01
TIMEOUT = 900.0


class Sampler:
    def __init__(self, folder: Path, num_drafts: int, counts: Sequence[int], new_tokens: int) -> None:
        model = Checkpoint(folder)
        self.new_tokens = new_tokens
        adapter = AdapterSpec.for_targets(model.names, [ALL_LINEAR], RANK, RANK)
        adapter = (adapter | AdapterSpec.for_mtp(model.names, RANK, RANK)).served(num_drafts > 0)
        config = RolloutConfig(max_batch=max(counts), speculate=num_drafts)
        device = "cuda" if torch.cuda.is_available() else "cpu"
        context = PROMPT_TOKENS + new_tokens
        plan = SamplerSizing(model.geometry, config, context, group_size=8, is_multi_turn=False).largest()
        self.sampler = cast(Any, start_sampler(ModelSpec(folder, adapter), config, plan, TIMEOUT, device))
        self.adapter = AdapterUpdate.of(0, FlatTensors.of(non_zero_adapter(adapter), torch.bfloat16))
        self.prompts = random_tokens(max(counts), PROMPT_TOKENS, model.geometry.vocab_size)
        for count in counts:
            self._rollout(count, SHORT)

    def step(self, count: int) -> Figures:
        short, long = (self._rollout(count, new_tokens) for new_tokens in (SHORT, self.new_tokens))
        return long | {"seconds": (long["seconds"] - short["seconds"]) / (long["steps"] - short["steps"])}

    def _rollout(self, count: int, new_tokens: int) -> Figures:
        self.sampler.loop.run_until_complete(self.sampler.load_adapter(self.adapter))  # which empties the prefix cache
        params = SamplingParams(new_tokens, TEMPERATURE, ())
        requests = [Request(np.array(prompt), params, seed) for seed, prompt in enumerate(self.prompts[:count])]
        start = time.perf_counter()
        completions = generate(self.sampler, requests)
        seconds = time.perf_counter() - start
        steps = [c.num_verifications or new_tokens - 1 for c in completions]
        checksum = crc32(repr([(c.tokens.tolist(), c.logprobs.tolist()) for c in completions]).encode())
        return {"seconds": seconds, "steps": max(steps), "checksum": checksum}


def table(found: Measurements, drafts: Sequence[int], counts: Sequence[int]) -> str:
    """Raises unless every side drew the same tokens with the same logprobs."""
    rows = [
        ["Requests", "Plain step, ms", *(f"N = {n}, ms | Pays above" for n in drafts)],
        ["---"] * (2 + 2 * len(drafts)),
    ]
    for count in counts:
        runs = [found.runs[f"{n} drafts/{count}"] for n in (0, *drafts)]
        if len({run["checksum"] for side in runs for run in side}) > 1:
            raise RuntimeError(f"Speculation changed a token or a logprob at {count} requests.")
        plain, *others = (1000 * statistics.median(run["seconds"] for run in side) for side in runs)
        rows.append([str(count), f"{plain:.2f}", *(f"{own:.2f} | {own / plain:.2f}" for own in others)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(
    model: Path,
    /,
    drafts: tuple[int, ...] = (1, 3),
    requests: tuple[int, ...] = (1, 8, 64),
    new_tokens: int = 512,
    rounds: int = 3,
    together: int = 1,
) -> int:
    Checkpoint(model).require_mtp("This benchmark")
    works = {str(count): methodcaller("step", count) for count in requests}
    found = Measurements()
    sides = [Side(f"{n} drafts", partial(Sampler, model, n, requests, new_tokens), 0, works) for n in (0, *drafts)]
    for wave in batched(sides, together):
        measure(list(map(Host, wave)), rounds, 0, TIMEOUT, found)
    print(found.failures or table(found, drafts, requests))
    return int(bool(found.failures))


if __name__ == "__main__":
    sys.exit(tyro.cli(main, description=__doc__))
