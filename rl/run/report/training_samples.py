"""Which training samples the page holds: all, or else fewer prompts of each step, or at last fewer steps."""

from collections.abc import Sequence

from lockstep.rl.run.report.excerpts import Limits, read_excerpt
from lockstep.rl.run.report.series import EARLIER_TEXT, NEWEST_TEXT, Batch, Budget, SampleFile, coarse_to_fine

NEWEST_SHARE = 4  # the last step may take a quarter of the budget
MAX_SAMPLES = 4096  # of one step


def training_batches(files: Sequence[SampleFile], budget: Budget) -> list[Batch]:
    """Gives each file an equal share of what is left. The order spreads the steps evenly if the budget runs out."""
    batches = []
    size = 0
    num_read = 0
    for num_done, file in enumerate(coarse_to_fine(files)):
        if size >= budget.size or num_read >= budget.read:
            break
        is_newest = num_done == 0
        num_shares = min(NEWEST_SHARE, len(files)) if is_newest else len(files) - num_done
        limits = Limits(
            search=max(0, budget.search - num_read) // num_shares,
            text=NEWEST_TEXT if is_newest else EARLIER_TEXT,
            size=(budget.size - size) // num_shares,
            samples=MAX_SAMPLES,
        )
        try:
            excerpt = read_excerpt(file.path, limits)
        except FileNotFoundError:  # a resume has just removed it
            continue
        size += excerpt.size
        num_read += excerpt.num_read
        batches.append(Batch.of(file, excerpt.groups, excerpt.num_samples))
    return sorted(batches, key=lambda batch: batch.step)
