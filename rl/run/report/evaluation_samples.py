"""Which samples of an evaluation the page holds: the same rows of data at every step, so that they can be compared."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from lockstep.rl.run.report.excerpts import NUM_FAILED_GROUPS
from lockstep.rl.run.report.samples import Group, StoredGroup, read_groups, readable, size_of
from lockstep.rl.run.report.series import EARLIER_TEXT, NEWEST_TEXT, Batch, Budget, SampleFile, coarse_to_fine

MIN_ROWS = 5  # steps are left out rather than hold fewer rows of each
NUM_PROBED = 16  # groups from which the size of a row is estimated
SURPLUS = 3  # so many times more rows are read than should fit, since sizes vary and failures may come late


@dataclass(frozen=True)
class Candidates:
    """The rows of one file that the page may hold."""

    file: SampleFile
    groups: dict[str, StoredGroup]  # by key, the most wanted first
    num_samples: int | None  # in the file; None if it was not read to its end


def evaluation_batches(files: Sequence[SampleFile], budget: Budget) -> list[Batch]:
    """Takes one row after another, each at every step that has it, until the budget is spent."""
    steps = _read_steps(files, budget)
    kept: list[list[Group]] = [[] for _ in steps]
    size = 0
    for key in _rows_by_priority(steps):
        found = {
            index: readable(step.groups[key], NEWEST_TEXT if step.file is files[-1] else EARLIER_TEXT)
            for index, step in enumerate(steps)
            if key in step.groups
        }
        row_size = sum(map(size_of, found.values()))
        if size + row_size > budget.size and all(kept[index] for index in found):
            if all(kept):
                break
            continue  # a step from before a change of the data has no row yet
        size += row_size
        for index, group in found.items():
            kept[index].append(group)
    batches = []
    for step, groups in zip(steps, kept, strict=True):
        groups.sort(key=lambda group: group.index)
        batches.append(Batch.of(step.file, groups, step.num_samples))
    return sorted(batches, key=lambda batch: batch.step)


def _read_steps(files: Sequence[SampleFile], budget: Budget) -> list[Candidates]:
    """Reads as many steps, and as many rows of each, as the budget may hold. The newest comes first."""
    largest = max(files, key=lambda file: file.size)
    probed = []
    with suppress(FileNotFoundError):  # a resume has just removed it
        probed = list(islice(read_groups(largest.path), NUM_PROBED))
    num_probed = max(1, len(probed))
    row_size = sum(size_of(readable(group, EARLIER_TEXT)) for group in probed) // num_probed + 1
    row_bytes = max((group.end for group in probed), default=0) // num_probed + 1

    num_fitting = min(budget.size // row_size, budget.read // row_bytes)  # groups, in all steps together
    num_files = min(len(files), max(2, num_fitting // min(MIN_ROWS, num_probed)))
    num_to_read = min(SURPLUS * num_fitting, budget.search // row_bytes)
    num_rows = max(MIN_ROWS, num_to_read // num_files)

    steps = list[Candidates]()
    chosen = islice(coarse_to_fine(files), num_files)
    for file in sorted(chosen, key=lambda file: file.step, reverse=True):
        with suppress(FileNotFoundError):
            steps.append(_candidates(file, steps[-1].groups.keys() if steps else (), num_rows))
    return steps


def _candidates(file: SampleFile, wanted: Collection[str], num_rows: int) -> Candidates:
    """Finds the wanted rows wherever they stand, and fills up to `num_rows` with the file's first others."""
    found = dict[str, StoredGroup]()
    others = list[StoredGroup]()
    num_samples = 0
    is_whole = True
    for group in read_groups(file.path):
        if len(found) == len(wanted) and len(found) + len(others) >= num_rows:
            is_whole = False
            break
        num_samples += len(group.lines)
        if group.key in wanted:
            found[group.key] = group
        elif len(others) < num_rows:
            others.append(group)
    groups = {key: found[key] for key in wanted if key in found}
    groups |= {group.key: group for group in others[: num_rows - len(found)]}
    return Candidates(file, groups, num_samples if is_whole else None)


def _rows_by_priority(steps: Sequence[Candidates]) -> list[str]:
    """Orders the keys: a few rows with a failure, and then each step's first row, each step's second, and so on."""
    ranks = dict[str, int]()
    failed = dict[str, None]()
    for step in steps:
        for rank, (key, group) in enumerate(step.groups.items()):
            ranks[key] = min(rank, ranks.get(key, rank))
            if len(failed) < NUM_FAILED_GROUPS and group.has_failure:
                failed[key] = None
    return sorted(ranks, key=lambda key: (key not in failed, ranks[key]))
