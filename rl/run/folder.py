"""A run's folder: opening it to go on, rewinding it to its last checkpoint, and saving to it.

A checkpoint appears only after its step's samples are on disk, and it holds the step's metrics. Resuming drops whatever
came after the last one. So a run that is killed at any moment continues into the same files as one that was not.
"""

import json
import logging
import secrets
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from lockstep.rl.config import Config, to_table
from lockstep.rl.errors import UserError
from lockstep.rl.files import PARTIAL, flush, write_file
from lockstep.rl.formats import run_checkpoint as checkpoints
from lockstep.rl.formats.adapter_folder import write_adapter_folder
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.origin import Origin
from lockstep.rl.formats.peft_format import Adapter
from lockstep.rl.formats.run_checkpoint import (
    CHECKPOINTS,
    DamagedCheckpoint,
    Identity,
    MissingFile,
    Position,
    Saved,
    checkpoint_paths,
    step_of,
)
from lockstep.rl.formats.run_file import RunFile, describe_mismatch, read_run_file, write_run_file
from lockstep.rl.formats.stored_settings import CONFIG, write_settings
from lockstep.rl.layouts import split_of
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.protocols import TrainerState
from lockstep.rl.run.best import BEST, Criterion, delete_best, is_someone_elses, read_best, write_best
from lockstep.rl.run.changes import Change, read_changes, write_changes
from lockstep.rl.run.deletions import refuse_to_drop_saved_steps, saved_step_of_format_1
from lockstep.rl.run.metrics import Metrics
from lockstep.rl.run.report import write_report
from lockstep.rl.run.resume import ONLY_LEARNING, SCORING, describe_changes
from lockstep.rl.run.sample_files import EVALUATIONS, SAMPLES

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
ADAPTER = "adapter"


class RunFolder:
    """The folder that --out names, with its latest whole checkpoint as `saved`."""

    def __init__(
        self,
        config: Config,
        model: Checkpoint,
        adapter: AdapterSpec,
        digests: Mapping[str, str],
        criteria: Sequence[Criterion] = (),
    ) -> None:
        """Reads the folder, and refuses to go on where that would lose or misreport work. Only `rewind` changes it.

        `criteria` are the evaluations' scores. The first decides which adapter is the best.
        """
        assert config.out is not None
        self.path = Path(config.out)
        self.model = model
        self.adapter = adapter
        self.digests = digests
        self.criteria = criteria
        self.damaged: dict[Path, DamagedCheckpoint] = {}
        self.saved = self._latest_checkpoint()
        stored_split = self.saved.settings["split"] if self.saved else None
        self.config = replace(config, split=split_of(config, stored_split))
        run_file = read_run_file(self.path)
        if run_file:
            self._refuse_deleted_checkpoints(run_file)
        self.identity = self._agree_on_identity(run_file)
        self._refuse_another_end()

    @property
    def position(self) -> Position:
        return self.saved.position if self.saved else Position()

    @property
    def unlogged(self) -> Metrics | None:
        """The metrics of the checkpoint's step, if they still wait for its evaluation."""
        if self.saved is None:
            return None
        step = self.position.step
        row = next((row for row in self.history() if row["step"] == step), None)
        if row is None:
            return dict(self.saved.unlogged) if self.saved.unlogged else None
        is_newly_last = step == self.config.steps and bool(self.config.eval_data) and "eval/step" not in row
        return row if is_newly_last else None

    @property
    def is_finished(self) -> bool:
        return self.position.step >= self.config.steps and self.unlogged is None

    def rewind(self) -> list[Metrics]:
        """Makes the folder what it was right after its last checkpoint. Returns the metrics up to there."""
        write_run_file(self.path, self.identity, self.position.step)
        self._clear_unsaved_files()
        last_logged_step = self.position.step if self.saved else -1
        unlogged = self.unlogged
        if self.saved and unlogged:
            self._update_checkpoint(replace(self.saved, unlogged=unlogged))
            last_logged_step -= 1  # the step is logged with its evaluation
        history = [row for row in self.history() if row["step"] <= last_logged_step]
        write_file(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in history))
        if not self.is_finished:  # else nothing will run under these settings
            write_settings(self.path, to_table(self.config))
        if self.criteria and is_someone_elses(self.path):
            log.warning("%s is not Lockstep's, so the best adapter is not kept. Move it away.", self.path / BEST)
        self.update_best(history)  # first, so that what a kill cut short is finished under the scoring that began it
        if self.saved:
            self._record_changes(self.saved)
            self._follow_checkpoint(self.saved)
        return history

    def update_best(self, history: Sequence[Metrics], first_state: TrainerState | None = None) -> None:
        """Brings best/ in line with the logged scores since the last change of scoring.

        Only a step whose adapter is still there can be chosen. Step 0 has no checkpoint, so it needs `first_state`.
        """
        if is_someone_elses(self.path):
            return
        present = read_best(self.path)
        if present and not any(row["step"] == present.step for row in history):  # the step has been dropped
            delete_best(self.path)
            present = None
        changes = [change for change in read_changes(self.path) if not change.description.startswith(ONLY_LEARNING)]
        last_change = max((change.step for change in changes), default=-1)
        comparable = [row for row in history if row["step"] > last_change]
        for best in self.criteria[0].ranked(comparable) if self.criteria else []:
            if best == present:
                return
            if state := self._state_at(best.step) if best.step else first_state:
                adapter, origin = self._adapter_of(state, best.step)
                write_best(self.path, best, adapter, self.model, origin)
                return

    def history(self) -> list[Metrics]:
        """The recorded metrics, without a last line that a kill cut short."""
        path = self.path / METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        rows = []
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
                rows.append(row | {"step": int(row["step"])})
            except (ValueError, TypeError, KeyError):
                raise UserError(f"Line {number} of {path} is not a step's metrics. Repair or delete it.") from None
        return rows

    def write_metrics(self, metrics: Metrics) -> None:
        """Appends a step's row to metrics.jsonl."""
        with (self.path / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        flush(self.path / METRICS)

    def save(
        self, position: Position, state: TrainerState, unlogged: Metrics | None = None, is_temporary: bool = False
    ) -> None:
        """Writes a checkpoint and the adapter. `state` goes by serving names."""
        saved = Saved(self.identity, position, to_table(self.config), self.digests, state, unlogged, is_temporary)
        try:
            checkpoints.write_checkpoint(self._checkpoint_path(position.step), saved)
            self.saved = saved
            self._follow_checkpoint(saved)
        except (OSError, SafetensorError) as error:
            kept = f"The checkpoint of step {self.position.step} is whole" if self.saved else "There is no checkpoint"
            raise OSError(f"Step {position.step} could not be saved in {self.path}: {error}. {kept}.") from None

    def keep_checkpoint(self) -> None:
        """Keeps the latest checkpoint, if it is a temporary one."""
        if self.saved and self.saved.is_temporary:
            self._update_checkpoint(replace(self.saved, is_temporary=False))
            checkpoints.prune_checkpoints(self.path, self.config.keep_checkpoints)

    def write_report(self) -> None:
        """Writes report.html. It can be made again, so a failure only warns, and hides no other error."""
        try:
            write_report(self.path)
        except (OSError, UserError) as error:
            log.warning("The report was not written: %s", error)

    def _clear_unsaved_files(self) -> None:
        """Sets damaged checkpoints aside, and deletes half-written files and the samples after the checkpoint."""
        while self.damaged:
            path, _ = self.damaged.popitem()
            path.rename(path.with_name(f"damaged-{secrets.token_hex(2)}-{path.name}"))
        for name in (SAMPLES, EVALUATIONS, CHECKPOINTS):
            for path in (self.path / name).glob(f".*{PARTIAL}"):
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        for name in (SAMPLES, EVALUATIONS):
            for path in list((self.path / name).glob("step-*.jsonl")):
                if self.saved is None or step_of(path) > self.position.step:
                    path.unlink()

    def _checkpoint_path(self, step: int) -> Path:
        return self.path / CHECKPOINTS / f"step-{step:06}"

    def _update_checkpoint(self, saved: Saved) -> None:
        checkpoints.update_state(self._checkpoint_path(saved.position.step), saved)
        self.saved = saved

    def _follow_checkpoint(self, saved: Saved) -> None:
        """Brings run.json, the adapter and the older checkpoints in line with the latest one."""
        write_run_file(self.path, self.identity, saved.position.step)
        adapter, origin = self._adapter_of(saved.trainer, saved.position.step)
        write_adapter_folder(self.path / ADAPTER, adapter, self.model, origin)
        checkpoints.prune_checkpoints(self.path, self.config.keep_checkpoints)

    def _adapter_of(self, state: TrainerState, step: int) -> tuple[Adapter, Origin]:
        assert self.config.model is not None
        origin = Origin.of(self.model, self.config.model, self.identity.wandb_id, step)
        return Adapter(self.adapter, state.masters.tensors()), origin

    def _state_at(self, step: int) -> TrainerState | None:
        """The state in a step's checkpoint, if that is there and whole."""
        if self.saved and step == self.position.step:
            return self.saved.trainer
        try:
            return checkpoints.read_checkpoint(self._checkpoint_path(step)).trainer
        except DamagedCheckpoint:
            return None

    def _latest_checkpoint(self) -> Saved | None:
        """Reads the latest whole checkpoint, and notes the later ones in `damaged`."""
        paths = checkpoint_paths(self.path)
        for path in paths:
            try:
                return checkpoints.read_checkpoint(path)
            except DamagedCheckpoint as reason:
                log.warning("Skipping the checkpoint %s: %s.", path, reason)
                self.damaged[path] = reason
        if paths:
            raise UserError(f"No checkpoint in {self.path} is whole. Restore one, or start again with another --out.")
        return None

    def _agree_on_identity(self, run_file: RunFile | None) -> Identity:
        """Returns the run's identity. Refuses a folder that holds another run, or files of something else."""
        new = Identity.new(self.model, self.adapter)
        if self.saved:
            old = self.saved.identity
        elif run_file:
            old = run_file.identity
        else:
            for name in (CONFIG, METRICS, SAMPLES, EVALUATIONS, CHECKPOINTS, ADAPTER, BEST):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} is not a run, and its {name} would be lost. Choose another --out.")
            return new
        mismatch = describe_mismatch(old, new, self.path, self.config.model)
        if mismatch is None:
            return replace(new, wandb_id=old.wandb_id, tower_digest=new.tower_digest or old.tower_digest)
        if not self.saved and not any((self.path / SAMPLES).glob("step-*")):
            return new  # the earlier attempt never finished a step
        raise UserError(mismatch)

    def _refuse_deleted_checkpoints(self, run_file: RunFile) -> None:
        """Refuses a run that lacks its latest checkpoint. If that is only corrupted, its steps are taken again."""
        saved_step = run_file.saved_step
        if saved_step is None:
            checkpoint = self._checkpoint_path(self.position.step) if self.saved else None
            logged_steps = [int(row["step"]) for row in self.history()]
            saved_step = saved_step_of_format_1(self.path, logged_steps, checkpoint, self.model)
        corrupted = [path for path, reason in self.damaged.items() if not isinstance(reason, MissingFile)]
        found_step = max([self.position.step, *map(step_of, corrupted)])
        refuse_to_drop_saved_steps(self.path, saved_step, found_step)

    def _refuse_another_end(self) -> None:
        """Refuses other settings for a run with no step left, which would pass its old result off as theirs."""
        step = self.position.step
        if step > self.config.steps:
            raise UserError(
                f"The run in {self.path} is at step {step}, beyond --steps {self.config.steps}. "
                f"Give --steps {step} or more, or choose another --out."
            )
        if self.saved is None or step < self.config.steps:
            return
        ignored = () if self.is_finished else SCORING  # the last evaluation is still to come
        if changes := describe_changes(self.saved, self.config, self.digests, ignored):
            raise UserError(
                f"The run in {self.path} has finished, and since then {'; '.join(changes)}. Choose another --out to "
                f"train anew, raise --steps to go on with the change, or score it with `lockstep eval {self.path}`."
            )

    def _record_changes(self, saved: Saved) -> None:
        """Records in changes.json what has changed since the checkpoint.

        Changes at or after the checkpoint's step are dropped, like the steps that they applied to.
        """
        step = saved.position.step
        is_evaluated = self.unlogged is None
        recorded = read_changes(self.path)
        descriptions = describe_changes(saved, self.config, self.digests)
        if saved.format == 1 and not self.is_finished:
            descriptions.append("Lockstep's rules for scoring changed")
        last_unchanged_step = step if is_evaluated else step - 1
        new = [Change(last_unchanged_step, description) for description in descriptions]
        earlier = [change for change in recorded if change.step < step]
        changes = earlier + [change for change in new if change not in earlier]
        if changes != recorded:
            write_changes(self.path, changes)
        for change in new:
            log.warning("Since the checkpoint, %s. Scores from before and after are not compared.", change.description)
        if new and not is_evaluated:  # the checkpoint's own step is about to be scored under the new settings
            self._update_checkpoint(replace(saved, settings=to_table(self.config), digests=self.digests))
