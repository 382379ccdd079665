"""Refuses a run whose latest checkpoint was deleted. Going on would wipe its later metrics, samples and adapter."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lockstep.rl.errors import UserError
from lockstep.rl.formats.adapter_folder import RUN_ADAPTER, load_adapter
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.run_file import RUN
from lockstep.rl.formats.stored_settings import read_settings


def refuse_to_drop_saved_steps(run: Path, saved_step: int, found_step: int) -> None:
    """Refuses to go on from `found_step`, the last with a checkpoint or 0, if the run saved a later `saved_step`."""
    adapter = run / RUN_ADAPTER
    way_out = f"go on from its adapter, with --adapter {adapter} and" if adapter.exists() else "start again with"
    if not found_step and (saved_step or adapter.exists()):
        raise UserError(
            f"The checkpoints of {run} are gone, and starting again there would overwrite its results. "
            f"Restore the latest, or {way_out} another --out. --keep-checkpoints 1 saves space more safely."
        )
    if saved_step > found_step:
        raise UserError(
            f"The checkpoint of step {saved_step} in {run} is gone. Restore it, or {way_out} another --out. "
            f"To give up all that came after step {found_step} instead, delete {run / RUN}."
        )


def saved_step_of_format_1(run: Path, logged_steps: Sequence[int], checkpoint: Path | None, model: Checkpoint) -> int:
    """The last step that the run saved, or 0 if that is `checkpoint`, the latest one that is there.

    Format 1 does not record it. It saved every so many steps and at the end: the metrics, the checkpoint, the adapter.
    """
    with suppress(UserError):
        if checkpoint and load_adapter(checkpoint, model).digest() == load_adapter(run / RUN_ADAPTER, model).digest():
            return 0
    with suppress(OSError, ValueError, KeyError):
        settings = read_settings(run)
        every = settings["save_every"]
        if settings["steps"] in logged_steps:
            return settings["steps"]
        return max((step for step in logged_steps[:-1] if every and step % every == 0), default=0)
    return 0
