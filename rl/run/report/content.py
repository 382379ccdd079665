"""Gathers everything that the page shows from a run's folder."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from lockstep.rl.config import flatten
from lockstep.rl.redaction import hide_secrets
from lockstep.rl.run.changes import Change, read_changes
from lockstep.rl.run.report.banner import Banner, evaluation_banner, training_banner
from lockstep.rl.run.report.charts import Chart, main_charts
from lockstep.rl.run.report.curves import Curve, make_curves
from lockstep.rl.run.report.evaluation_samples import evaluation_batches
from lockstep.rl.run.report.headline import Tile, difference_tile, loss_tiles, score_tiles, step_tile
from lockstep.rl.run.report.history import read_history
from lockstep.rl.run.report.images import embed_images
from lockstep.rl.run.report.lines import as_text, to_json
from lockstep.rl.run.report.secrets import without_secrets
from lockstep.rl.run.report.series import MB, Budget, SampleFile, Series, list_sample_files
from lockstep.rl.run.report.training_samples import training_batches
from lockstep.rl.run.status import read_status

EVALUATION_MARK = ".evaluation"  # in a folder that `lockstep eval` made
BUDGET = Budget(size=8 * MB, search=128 * MB, read=1000 * MB)  # of all series together


@dataclass(frozen=True)
class Content:
    name: str
    banner: Banner
    headline: Sequence[Tile]
    changes: Sequence[Change]
    curves: Sequence[Curve]
    charts: Sequence[Chart]
    num_curves_left_out: int
    num_damaged_lines: int
    series: Sequence[Series]
    images: Mapping[str, str]  # data URLs, by the names that messages have
    settings: Sequence[tuple[str, str]]


def read_content(run: Path) -> Content:
    status = read_status(run)  # first, so that a run that is said to have ended is shown with its last step
    sample_files = list_sample_files(run)
    history = read_history(run / "metrics.jsonl")
    settings = _read_settings(run / "config.toml")
    changes = [Change(change.step, without_secrets(as_text(change.description))) for change in read_changes(run)]
    curves = make_curves(history, changes)
    headline = score_tiles(history, changes)
    if (run / EVALUATION_MARK).exists():
        banner = evaluation_banner(status, bool(history.evaluations))
    else:
        last_sampled_step = sample_files[None][-1].step if None in sample_files else None
        banner = training_banner(status, history.last_step, last_sampled_step)
        step = step_tile(history, settings.get("steps", ""))
        if settings.get("method") == "sft":  # it trains on nothing that was sampled
            headline = [step, *loss_tiles(history, changes), *headline]
        else:
            headline = [step, *headline, difference_tile(history, status)]
    series = _read_series(sample_files)
    return Content(
        name=as_text(run.resolve().name),
        banner=banner,
        headline=headline,
        changes=changes,
        curves=curves,
        charts=main_charts(curves, history.evaluations),
        num_curves_left_out=len(history.names) - len(curves),
        num_damaged_lines=history.num_damaged_lines,
        series=series,
        images=embed_images(run, series),
        settings=list(settings.items()),
    )


def _read_settings(path: Path) -> dict[str, str]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (FileNotFoundError, ValueError) as error:
        return {path.name: as_text(f"cannot be read: {error}")}
    if isinstance(table.get("reward"), str):
        table["reward"] = hide_secrets(table["reward"])  # format 1 stored the whole URL
    return {key: as_text(value) for key, value in flatten(table).items()}


def _read_series(sample_files: Mapping[str | None, Sequence[SampleFile]]) -> list[Series]:
    """Shares the page out equally. The smallest series goes first, and leaves to the others what it does not need."""
    smallest_first = sorted(sample_files, key=lambda name: sum(file.size for file in sample_files[name]))
    series: dict[str | None, Series] = {}
    room = BUDGET.size
    for name in smallest_first:
        files = sample_files[name]
        budget = Budget(
            size=max(1, room // (len(sample_files) - len(series))),
            search=BUDGET.search // len(sample_files),
            read=BUDGET.read // len(sample_files),
        )
        batches = training_batches(files, budget) if name is None else evaluation_batches(files, budget)
        series[name] = Series(name, batches, len(files))
        room -= len(to_json(batches))
    return [series[name] for name in sample_files if series[name].batches]
