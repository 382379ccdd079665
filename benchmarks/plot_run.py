"""Draws a run's reward parts, in training and held out, beside its trainer-sampler difference.

python benchmarks/plot_run.py RUN/metrics.jsonl PICTURE.png
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PART = "rollout/reward/"
DIFFERENCE = "train/train_rollout_logprob_max_diff"


def main(metrics: str, picture: str) -> None:
    rows = [json.loads(line) for line in Path(metrics).read_text().splitlines()]

    def series(key: str) -> tuple[list[int], list[float]]:
        return [row["step"] for row in rows if key in row], [row[key] for row in rows if key in row]

    keys = dict.fromkeys(key for row in rows for key in row)
    parts = [key.removeprefix(PART) for key in keys if key.startswith(PART)]
    figure, axes = plt.subplots(1, len(parts) + 1, figsize=(3.7 * (len(parts) + 1), 3), layout="constrained")
    for axis, part in zip(axes, parts, strict=False):
        axis.plot(*series(PART + part), color="#9db8d9", linewidth=1, label="training")
        for key in (key for key in keys if key.startswith("eval/") and key.endswith(f"/{part}")):
            axis.plot(*series(key), "o-", color="#c2410c", label=f"held out ({key.split('/')[1]})")
        axis.set(title=f"Reward part: {part}", ylim=(0, None))
    axes[0].legend(frameon=False, loc="lower right")
    axes[-1].plot(*series(DIFFERENCE), color="#166534")
    axes[-1].set(title="Largest logprob difference", yticks=[0])
    for axis in axes:
        axis.set_xlabel("step")
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
