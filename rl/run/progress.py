"""The progress line: live in a terminal, and one line a step in a log."""

from types import TracebackType

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from lockstep.rl.run.metrics import Metrics


class ProgressLine:
    def __init__(self, first_step: int, last_step: int, console: Console | None = None) -> None:
        self.console = console or Console(highlight=False, markup=False, soft_wrap=True)
        self.last_step = last_step
        self.bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(12),
            TimeRemainingColumn(),
            TextColumn("{task.fields[summary]}  [dim]{task.description}"),
            console=self.console,
            disable=not self.console.is_terminal,
            speed_estimate_period=3600,
        )
        self.task = self.bar.add_task("starting", completed=first_step, total=last_step, summary="")

    def __enter__(self) -> "ProgressLine":
        self.bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.announce("")
        if self.console.is_terminal:
            self.bar.stop()

    def announce(self, phase: str) -> None:
        self.bar.update(self.task, description=phase)

    def show(self, metrics: Metrics) -> None:
        step = f"step {metrics['step']}/{self.last_step}"
        if "train/step" in metrics:
            summary = (
                f"reward {metrics['rollout/raw_reward']:.3f}  length {metrics['rollout/response_len/mean']:.0f}  "
                f"logprob diff {metrics['train/train_rollout_logprob_max_diff']:g}"
            )
            if "perf/step_time" in metrics:  # a step that was interrupted in its sync has no timings
                summary += f"  {metrics['perf/step_time']:.1f} s"
            self.bar.update(self.task, completed=metrics["step"], summary=summary)
            if not self.console.is_terminal:
                self.console.print(f"{step}  {summary}")
        scores = [
            f"{key} {value:.3f}" for key, value in metrics.items() if key.startswith("eval/") and key != "eval/step"
        ]
        if scores:
            self.console.print("  ".join([step, *scores]))
