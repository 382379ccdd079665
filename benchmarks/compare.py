"""Lockstep against stock SGLang and transformers + PEFT + FLA, on one card, with random weights.

    python benchmarks/compare.py --json FILE

It needs an idle Hopper card of 80 GB or more, and up to 90 GB in the work folder. benchmarks/README.md describes the
works, the sides and the JSON.
"""

import json
import signal
import sys
import tempfile
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import tyro

from benchmarks.comparison import plan, profiles, report
from benchmarks.comparison.results import Results
from benchmarks.comparison.runner import Runner, Schedule
from benchmarks.comparison.selection import choose
from benchmarks.comparison.settings import lockstep_settings, stock_settings
from benchmarks.comparison.targets import LIMITS, RATIOS
from benchmarks.comparison.workload import Kind, Model
from benchmarks.comparison.works import WORKS
from lockstep.rl.errors import UserError
from lockstep.rl.files import write_file

REHEARSAL_LAYERS = 4
REHEARSAL_DIVISOR = 64  # of every length


@dataclass(frozen=True)
class Options:
    json: Path | None = None
    """Where the results go, after every run. What the file holds is kept, unless it is measured again."""
    work: Path | None = None
    """A folder that keeps the random checkpoints for the next call. By default a temporary one."""
    only: tuple[str, ...] = ()
    """What to measure: keys of the report, sides or side/work, with wildcards. By default everything."""
    skip: tuple[str, ...] = ()
    """What to leave out of that."""
    list: bool = False
    """Print the measurements that --only and --skip choose, and the keys, and measure nothing."""
    merge: tuple[Path, ...] = ()
    """Add the results in these files to --json, the last one winning, and measure nothing. It needs no GPU."""
    rounds: int = 3
    """How often each side does each work that a ratio is made of, after its warm-up."""
    context_rounds: int = 3
    """The same for the others, such as stock SGLang without LoRA."""
    throughput_steps: int = 8
    """The steps over which the tokens of whole and of partial rollouts are counted. Four share a round."""
    lockstep: tuple[str, ...] = ()
    """Settings for all of Lockstep's sides, as in trainer.share_prefixes=false."""
    stock: tuple[str, ...] = ()
    """More arguments for stock SGLang's engines, as in attention_backend=triton."""
    tune_fla: bool = True
    """Let FLA tune its kernels for transformers, which takes minutes at first. Otherwise it runs with Lockstep's."""
    profile: bool = False
    """After timing a sampler's or a trainer's work, take its kernel times and launch counts."""
    profile_tokens: int = 64
    """A sampler's profile cuts the responses at this length. Its decode step is one near their end."""
    layers: int = 32
    """Of the 4B model."""
    moe_layers: int = 12
    """Of the 35B-A3B model outside its recipe. All 40 take 65 GiB in bf16."""
    rehearse: bool = False
    """Run on the CPU, with tiny models and short works, and without stock SGLang. The times mean nothing."""
    timeout: float = 1200
    """The seconds that a side may take to start, or for one run. Stock SGLang compiles its int4 kernel for minutes."""


def make_setup(options: Options, scratch: Path) -> plan.Setup:
    folder = (options.work or scratch).absolute()

    def model(kind: Kind, num_layers: int) -> Model:
        return Model(folder, kind, REHEARSAL_LAYERS if options.rehearse else num_layers, "awq", options.rehearse)

    return plan.Setup(
        dense=model("dense", options.layers),
        moe=model("moe", options.moe_layers),
        recipe_model=model("moe", 40),
        qwen3=model("qwen3", 36),
        works={name: work.scaled(REHEARSAL_DIVISOR) for name, work in WORKS.items()} if options.rehearse else WORKS,
        lockstep=lockstep_settings(options.lockstep),
        stock=stock_settings(options.stock),
        tune_fla=options.tune_fla,
        scratch=scratch,
    )


def save(path: Path, earlier: list[Results], latest: Results) -> report.Summary:
    """Write the report of all these results, and return it."""
    summary = report.build_report(reduce(Results.updated, [*earlier, latest]))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, json.dumps(summary, indent=1) + "\n")
    return summary


def main(options: Options, scratch: Path) -> int:
    """Return 1 if anything that this call measured has failed."""
    if min(options.rounds, options.context_rounds, options.throughput_steps, options.profile_tokens) < 1:
        raise UserError("--rounds, --context-rounds, --throughput-steps and --profile-tokens must be at least 1.")
    setup = make_setup(options, scratch)
    candidates = [one for one in plan.candidates(setup) if not (options.rehearse and one.name.startswith("stock"))]
    loop_runs = plan.loop_runs(setup, options.rounds, options.throughput_steps, options.timeout)
    names = [name for candidate in candidates for name in candidate.measurements] + [run.name for run in loop_runs]
    chosen = choose(names, options.only, options.skip)
    if options.list:
        print(*chosen, f"Keys: {', '.join([*RATIOS, *LIMITS])}", sep="\n")
        return 0

    path = options.json
    if path is None:
        raise UserError("Pass --json FILE, for the results.")
    earlier = [Results.read(path)] if path.exists() and path.stat().st_size else []
    if options.merge:
        *others, last = map(Results.read, options.merge)
        print(report.as_text(save(path, [*earlier, *others], last)))
        return 0

    if not options.rehearse and not torch.cuda.is_available():
        raise UserError("The comparison needs a CUDA device. --rehearse tries it out on the CPU.")
    profile_tokens = options.profile_tokens if options.profile else None
    schedule = Schedule(options.rounds, options.context_rounds, options.timeout, profile_tokens)
    results = Runner(setup, candidates, loop_runs, chosen).run(schedule, lambda so_far: save(path, earlier, so_far))
    print(report.as_text(save(path, earlier, results)))
    for name, profile in results.profiles.items():
        print(profiles.as_text(name, profile))
    return int(bool(results.failures))


if __name__ == "__main__":
    given = tyro.cli(Options, description=__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the sides are ended too
    with tempfile.TemporaryDirectory(prefix="lockstep-") as temporary:
        try:
            sys.exit(main(given, Path(temporary)))
        except UserError as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
