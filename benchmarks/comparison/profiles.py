"""Kernel times and launch counts, from the traces of torch's profiler."""

import gzip
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

type Event = dict[str, Any]  # of a Chrome trace, whose times are in microseconds
type Table = dict[str, Any]  # the totals, and a row for each kernel
type Profile = dict[str, Table]  # by phase

DECODE_STEPS = 32  # that the table of a decode step is the mean of
LAST_STEPS = 4  # are left out of it, since requests are ending
NAME_WIDTH = 90


@dataclass(frozen=True, order=True)
class Launch:
    start: float
    end: float
    name: str
    grid: str
    correlation: int  # it names the host's call; all kernels of a graph have the same


def profile_calls(work: Callable[[], object], device: str) -> Profile:
    """Profile a function that launches its own kernels."""
    activity = torch.profiler.ProfilerActivity.CUDA if device == "cuda" else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profiler:
        work()
        if device == "cuda":
            torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(trace))
        return summarize(json.loads(trace.read_bytes())["traceEvents"], device)


def profile_engine(engine: Any, work: Callable[[], object], device: str) -> Profile:
    """Profile the scheduler of an SGLang engine while a function sends it requests."""
    with tempfile.TemporaryDirectory() as folder:
        activity = "GPU" if device == "cuda" else "CPU"
        engine.start_profile(output_dir=folder, activities=[activity], with_stack=False, record_shapes=False)
        try:
            work()
        finally:
            engine.stop_profile()
        trace = min(Path(folder).glob("*.trace.json.gz"))
        return summarize(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"], device)


def summarize(events: Sequence[Event], device: str) -> Profile:
    """Tabulate a whole trace. If it ends in replays of a graph, also tabulate one of those, by kernel and grid.

    On a CPU, torch's operators stand in for kernels.
    """
    categories = ("kernel", "gpu_memcpy", "gpu_memset") if device == "cuda" else ("cpu_op",)
    launches = sorted(_launch(event) for event in events if event.get("cat") in categories)
    if not launches:
        raise RuntimeError("The profiler recorded no kernel.")
    profile = {"whole": _table(launches, 1, lambda launch: launch.name)}

    replays = {event["args"]["correlation"] for event in events if event.get("name", "").startswith("cudaGraphLaunch")}
    first_of_replay: dict[int, int] = {}
    for index, launch in enumerate(launches):
        if launch.correlation in replays:
            first_of_replay.setdefault(launch.correlation, index)
    bounds = list(first_of_replay.values())[:-LAST_STEPS][-DECODE_STEPS - 1 :]
    if len(bounds) > DECODE_STEPS:
        steps = launches[bounds[0] : bounds[-1]]
        profile["decode_step"] = _table(steps, DECODE_STEPS, lambda launch: f"{launch.grid} {launch.name}".strip())
    return profile


def as_text(name: str, profile: Profile, num_rows: int = 20) -> str:
    lines = []
    for phase, table in profile.items():
        totals = f"{table['span_ms']:.2f} ms, busy for {table['busy_ms']:.2f}, in {table['launches']:.0f} launches"
        lines.append(f"{name}, {phase}: {totals}")
        for row in table["kernels"][:num_rows]:
            lines.append(f"{row['ms']:10.3f} ms {row['launches']:8.1f} x {row['name'][:NAME_WIDTH]}")
    return "\n".join(lines)


def _launch(event: Event) -> Launch:
    arguments = event.get("args", {})
    grid = "x".join(map(str, arguments.get("grid", ())))
    return Launch(event["ts"], event["ts"] + event["dur"], event["name"], grid, arguments.get("correlation", -1))


def _table(launches: Sequence[Launch], num_repeats: int, key: Callable[[Launch], str]) -> Table:
    """Add up sorted launches. Time in which several run goes to the one that began first."""
    times = defaultdict[str, float](float)
    counts = Counter[str]()
    busy_until = launches[0].start
    for launch in launches:
        times[key(launch)] += max(0, launch.end - max(busy_until, launch.start))
        counts[key(launch)] += 1
        busy_until = max(busy_until, launch.end)
    to_ms = 1e-3 / num_repeats
    slowest_first = sorted(times, key=lambda name: -times[name])
    return {
        "span_ms": (busy_until - launches[0].start) * to_ms,
        "busy_ms": sum(times.values()) * to_ms,
        "launches": len(launches) / num_repeats,
        "kernels": [
            {"name": name, "ms": times[name] * to_ms, "launches": counts[name] / num_repeats} for name in slowest_first
        ],
    }
