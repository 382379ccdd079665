"""From runs to medians, spreads and ratios."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

from benchmarks.comparison.workload import Figures

type Summary = dict[str, Any]

STOCK_LORA = [f"stock_lora{weights}{way}" for weights in ("", "_awq") for way in ("", "_triton", "_triton_eager")]
STOCK_MOE = ["stock_lora_moe", "stock_lora_moe_triton"]
# Key: our work, the peers' works of which the fastest counts, and the ratio to reach.
COMPARISONS = {
    **{f"rollout_{n}": (f"ours/{n}", [f"{side}/{n}" for side in STOCK_LORA], 1.3) for n in (64, 8)},
    **{f"rollout_packed_{n}": (f"ours_packed/{n}", [f"{side}/{n}" for side in STOCK_LORA], 1.0) for n in (64, 8)},
    "train": ("ours_trainer/train", ["peft/train"], 1.3),
    "step": ("ours_loop/step", ["baseline/step"], 1.5),
    "rollout_moe_64": ("ours_moe/64", [f"{side}/64" for side in STOCK_MOE], 1.0),
}
# Key: our work, its figure, and the most that it may be: a number, or a peer's.
LIMITS: dict[str, tuple[str, str, float | str]] = {
    "train_gib": ("ours_trainer/train", "peak_gib", "peft/train"),
    "sync_seconds": ("ours_loop/update_weights", "seconds", 0.1),
    "start_seconds": ("ours_loop/start", "seconds", 60),
    "start_kernels_compiled": ("ours_loop/start", "kernels_compiled", 0),
}
# Each side of ours that samples, and the work that scores its tokens again.
CHECKS = {
    **dict.fromkeys(("ours", "ours_packed", "ours_wide"), "ours_trainer/check"),
    "ours_moe": "ours_moe_trainer/check",
    "ours_loop": "ours_loop/first_step",
}


def summarize(runs: Sequence[Figures]) -> Summary:
    """The median of each figure, and the range of the times."""
    times = [run["seconds"] for run in runs]
    return {key: median(run[key] for run in runs) for key in runs[0]} | {
        "min": min(times),
        "max": max(times),
        "runs": len(runs),
    }


def _fastest(works: Mapping[str, Summary], names: Sequence[str]) -> str | None:
    return min((name for name in names if name in works), key=lambda name: works[name]["seconds"], default=None)


def _logprob_difference(works: Mapping[str, Summary]) -> float | None:
    """None unless something was sampled, and all of it scored again."""
    checks = {CHECKS[side] for name in works if (side := name.partition("/")[0]) in CHECKS}
    return max(works[check]["max_diff"] for check in checks) if checks and checks <= works.keys() else None


def build_report(runs: Mapping[str, Sequence[Figures]], floors: Mapping[str, float]) -> Summary:
    """A ratio is the peer's median time over ours, or None if either side failed."""
    works = {name: summarize(own) for name, own in runs.items()}
    rollout, reload = (_fastest(works, [f"{side}/{work}" for side in STOCK_LORA]) for work in ("64", "reload"))
    parts = [rollout, "peft/forward", "peft/train", reload]
    if all(part in works for part in parts):
        totals = {key: sum(works[str(part)][key] for part in parts) for key in ("seconds", "min", "max")}
        works["baseline/step"] = totals | {"parts": parts}
    for name in works.keys() & floors:
        works[name]["floor"] = floors[name]
    report: Summary = {}
    for key, (ours, peers, target) in COMPARISONS.items():
        peer = _fastest(works, peers)
        ratio = works[peer]["seconds"] / works[ours]["seconds"] if peer and ours in works else None
        report[key] = {"ratio": ratio, "target": target, "ours": ours, "peer": peer}
    for key, (work, figure, bound) in LIMITS.items():
        limit = works.get(bound, {}).get(figure) if isinstance(bound, str) else bound
        report[key] = {"value": works.get(work, {}).get(figure), "limit": limit}
    return report | {"logprob_difference": {"value": _logprob_difference(works), "limit": 0}, "works": works}


def as_text(report: Summary) -> str:
    lines = [f"{'seconds':32}{'median':>8}{'min':>8}{'max':>8}{'floor':>8}"]
    for name, work in report["works"].items():
        times = "".join(f"{work[key]:8.3f}" if key in work else " " * 8 for key in ("seconds", "min", "max", "floor"))
        others = {key: value for key, value in work.items() if key not in ("seconds", "min", "max", "floor", "parts")}
        lines.append(f"{name:32}{times}  " + ", ".join(f"{key} {value:.4g}" for key, value in others.items()))
    for key in COMPARISONS:
        ratio, target, peer = (report[key][field] for field in ("ratio", "target", "peer"))
        verdict = "not measured" if ratio is None else f"{ratio:.2f} x {peer}" + ", SHORT" * (ratio < target)
        lines.append(f"{key:24}at least {target}: {verdict}")
    for key in (*LIMITS, "logprob_difference"):
        value = report[key]["value"]
        limit = report[key]["limit"]
        verdict = (
            "not measured"
            if None in (value, limit)
            else f"at most {limit:.3g}: {value:.3g}" + ", SHORT" * (value > limit)
        )
        lines.append(f"{key:24}{verdict}")
    return "\n".join(lines)
