"""Reads a run's training and evaluation rows, and checks that they suit its rewards."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from lockstep.rl.config import DataConfig
from lockstep.rl.data.columns import fold, no_such_column
from lockstep.rl.data.image_cells import ImageOptions
from lockstep.rl.data.mixture import Mixture, read_mixture
from lockstep.rl.data.rows import Rows, read_rows
from lockstep.rl.data.tables import Source, Table
from lockstep.rl.errors import UserError
from lockstep.rl.rewards.labels import first_label_problem
from lockstep.rl.rewards.weighted import Rewards

log = logging.getLogger(__name__)

IN_MEMORY = "in-memory://"


def stand_in(source: Source) -> str:
    """What the settings hold for a source. Rows from Python go by their content, which so names a default folder."""
    return f"{IN_MEMORY}{source.digest}/{source.name}" if isinstance(source, Table) else source


def sources_of(specs: Sequence[str], tables: Mapping[str, Table]) -> list[Source]:
    """Put back the tables that some of the specs stand for."""
    for spec in specs:
        if spec.startswith(IN_MEMORY) and spec not in tables:
            raise UserError(
                f"The rows {spec.rpartition('/')[2]} came from Python, and a run does not keep them. "
                "Pass them again, or name a file that has them."
            )
    return [tables.get(spec, spec) for spec in specs]


def read_data(config: DataConfig, tables: Mapping[str, Table]) -> tuple[Mixture | None, dict[str, Rows]]:
    """Read the training rows, and all of each evaluation file's by its name."""
    keys = (config.prompt_key, config.label_key)
    images = image_options(config)
    training = None
    if config.data:
        sources = sources_of(config.data, tables)
        training = read_mixture(sources, *keys, "train", config.prompt_template, images)
    parts = training.parts if training else ()

    held_out: dict[str, Rows] = {}
    for source in sources_of(config.eval_data, tables):
        rows = read_rows(source, *keys, "test", config.prompt_template, images)
        check_held_out(rows, parts, taken_names=list(held_out))
        held_out[rows.name] = rows
    check_image_key(config.image_key, parts, held_out.values())
    return training, held_out


def image_options(config: DataConfig) -> ImageOptions:
    return ImageOptions(config.image_key, config.fetch_image_urls)


def check_image_key(key: str | None, parts: Sequence[Rows], held_out: Iterable[Rows]) -> None:
    """Refuse a column that no training source has. Single sources, and evaluation files, may be text alone."""
    for rows in held_out:
        if key and not rows.has_images:
            log.warning("%s has no images in %r, which --image-key names, so it is evaluated as text.", rows.spec, key)
    names = list(dict.fromkeys(name for part in parts for name in part.column_names))
    if key and parts and fold(key) not in map(fold, names):
        raise UserError(f"{parts[0].spec} {no_such_column(dict.fromkeys(names), key, '--image-key')}")


def check_held_out(rows: Rows, training: Sequence[Rows], taken_names: Sequence[str]) -> None:
    """Refuse evaluation rows whose name cannot be a metric's, or that are the training rows by accident."""
    if rows.name in (*taken_names, "step"):
        raise UserError(f"The metric eval/{rows.name} is taken, so {rows.spec} needs another file name.")
    if not rows.name or "/" in rows.name or "\0" in rows.name:
        raise UserError(f"{rows.name!r} cannot name an evaluation, since that becomes a part of a file's name.")
    if any((rows.is_stand_in or part.is_stand_in) and rows.is_from_same_content(part) for part in training):
        raise UserError(
            f"{rows.spec} has one split, so the run would be evaluated on its training rows. Hold some out in another "
            f"file or, if that is meant, name the split in --data and --eval-data, as in {rows.spec}:train."
        )


def check_for_rewards(rows: Rows, rewards: Rewards) -> None:
    """Give this a whole source, since its other labels tell how one such as 3,5 is meant."""
    for reward in rewards.specs_with_labels:
        _check_labels(rows, reward)
    rewards.check_columns(rows, rows.spec)


def _check_labels(rows: Rows, reward: str) -> None:
    """Refuse a label that this built-in reward could never score, or would take for another value."""
    if row := rows.first_unusable_label():
        problem = f"{row.source} has the label {row.label!r}, and --reward {reward} needs text or a number"
        raise UserError(f"{problem}. Name the label's column with --label-key.")
    if found := first_label_problem(reward, rows.labels(), rows.delimiter):
        index, problem = found
        raise UserError(f"{rows[index].source} has the label {rows[index].label!r:.200}, which {problem}")
