"""A run's folder.

A checkpoint appears only after its step's samples and metrics are on disk, and resuming drops whatever came after
the last one. So a run that is killed at any moment continues into the same files as one that was not.
"""

import json
import logging
import re
import secrets
import shutil
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from rl.config import Config, flag, flatten, to_table, to_toml
from rl.errors import UserError
from rl.files import PARTIAL, flush, new_folder, write_file
from rl.layouts import split_of
from rl.model.adapter import AdapterSpec
from rl.model.checkpoint import Checkpoint
from rl.model.geometry import read_json
from rl.model.peft_format import write_adapter
from rl.report import write_report
from rl.run import checkpoints
from rl.run.checkpoints import DamagedCheckpoint, Identity, Position, Saved
from rl.run.metrics import Metrics
from rl.run.sample_files import EVALUATIONS, SAMPLES
from rl.sync.names import is_mtp
from rl.workers import TrainerState

log = logging.getLogger(__name__)

RUN, CONFIG, METRICS = "run.json", "config.toml", "metrics.jsonl"
CHECKPOINTS, ADAPTER = "checkpoints", "adapter"


def checkpoint_paths(run: Path) -> list[Path]:
    """The latest first."""
    paths = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=_step_of, reverse=True)


class RunFolder:
    def __init__(self, config: Config, model: Checkpoint, adapter: AdapterSpec, digests: Mapping[str, str]) -> None:
        """Reads the folder and refuses one that belongs to another run. Nothing is changed before `rewind`."""
        assert config.out is not None
        self.path, self.config, self.model, self.adapter = Path(config.out), config, model, adapter
        self.digests, self.damaged = digests, list[Path]()
        self.saved = self._latest_checkpoint()
        self.config = replace(
            config, split=split_of(config, self.saved.settings.get("split", 1) if self.saved else None)
        )
        shape = {name: {"rank": lora.rank, "alpha": lora.alpha} for name, lora in adapter.modules.items()}
        self.identity = self._agree_on(Identity(secrets.token_hex(4), model.fingerprint(), shape))

    @property
    def position(self) -> Position:
        return self.saved.position if self.saved else Position()

    @property
    def unlogged(self) -> Metrics | None:
        """The metrics of the checkpoint's step, if they still wait for its evaluation."""
        if self.saved and self.saved.unlogged and all(row["step"] != self.position.step for row in self.history()):
            return dict(self.saved.unlogged)
        return None

    def rewind(self) -> list[Metrics]:
        """Make the folder what it was right after its last checkpoint. Returns the metrics up to there."""
        write_file(self.path / RUN, json.dumps({"format": checkpoints.FORMAT} | asdict(self.identity), indent=1) + "\n")
        while self.damaged:
            path = self.damaged.pop()
            path.rename(path.with_name(f"damaged-{secrets.token_hex(2)}-{path.name}"))
        for name in (SAMPLES, EVALUATIONS, CHECKPOINTS):
            for path in (self.path / name).glob(f".*{PARTIAL}"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        last = self.position.step if self.saved else -1
        for path in [*(self.path / SAMPLES).glob("step-*.jsonl"), *(self.path / EVALUATIONS).glob("step-*.jsonl")]:
            if _step_of(path) > last:
                path.unlink()
        history = [row for row in self.history() if row["step"] <= last]
        write_file(self.path / METRICS, "".join(json.dumps(row) + "\n" for row in history))
        if self.position.step < self.config.steps:  # else nothing will run under these settings
            write_file(self.path / CONFIG, to_toml(self.config))
        if self.saved:
            self._write_adapter(self.saved.trainer)
            before = flatten(to_table(Config(split=1))) | flatten(self.saved.settings)  # it may predate a setting
            now = flatten(to_table(self.config))
            for key in sorted(key for key in {*before, *now} - {"steps", "out"} if before.get(key) != now.get(key)):
                log.warning("%s was %s at the checkpoint and is now %s.", flag(key), before.get(key), now.get(key))
            for name, digest in self.digests.items():
                if self.saved.digests.get(name, digest) != digest:
                    log.warning("The %s has changed since the checkpoint, so this is no longer the same run.", name)
        return history

    def history(self) -> list[Metrics]:
        """The recorded metrics, without a last line that a kill cut short."""
        path = self.path / METRICS
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise UserError(f"{path} has a line that is not JSON ({error}). Repair or delete that line.") from None

    def write_metrics(self, metrics: Metrics) -> None:
        with (self.path / METRICS).open("a") as file:
            file.write(json.dumps(metrics) + "\n")
        flush(self.path / METRICS)

    def save(self, position: Position, state: TrainerState, unlogged: Metrics | None = None) -> None:
        """`state` goes by serving names."""
        saved = Saved(self.identity, position, to_table(self.config), self.digests, state, unlogged)
        try:
            checkpoints.write_checkpoint(self.path / CHECKPOINTS / f"step-{position.step:06}", saved)
            self.saved = saved
            self._write_adapter(state)
        except (OSError, SafetensorError) as error:
            kept = f"The checkpoint of step {self.position.step} is whole" if self.saved else "There is no checkpoint"
            raise OSError(f"Step {position.step} could not be saved in {self.path}: {error}. {kept}.") from None
        self.write_report()

    def write_report(self) -> None:
        """It can be made again from the other files, so failing to write it stops nothing and hides no other error."""
        try:
            write_report(self.path)
        except (OSError, UserError) as error:
            log.warning("The report was not written: %s", error)

    def _write_adapter(self, state: TrainerState) -> None:
        assert self.config.model is not None
        with new_folder(self.path / ADAPTER) as folder:
            write_adapter(folder, state.masters.tensors(), self.adapter, self.config.model, self.model.geometry.family)

    def _latest_checkpoint(self) -> Saved | None:
        for path in (paths := checkpoint_paths(self.path)):
            try:
                return checkpoints.read_checkpoint(path)
            except DamagedCheckpoint as reason:
                log.warning("Skipping the checkpoint %s: %s.", path, reason)
                self.damaged.append(path)
        if paths:
            raise UserError(f"No checkpoint in {self.path} is whole. Restore one, or start again with another --out.")
        return None

    def _agree_on(self, new: Identity) -> Identity:
        if self.saved:
            old = self.saved.identity
        elif (self.path / RUN).exists():
            content = read_json(self.path / RUN)
            try:
                checkpoints.check_format(content, self.path / RUN)
                old = Identity(content["wandb_id"], content["model_fingerprint"], content["adapter"])
            except KeyError as key:
                raise UserError(
                    f"{self.path / RUN} lacks {key}, so it is not Lockstep's. Choose another --out."
                ) from None
        else:
            for name in (CONFIG, METRICS, SAMPLES, EVALUATIONS, CHECKPOINTS, ADAPTER):
                if (self.path / name).exists():
                    raise UserError(f"{self.path} is not a run, and its {name} would be lost. Choose another --out.")
            return new
        if replace(new, wandb_id=old.wandb_id) == old:
            return old
        if not self.saved and not any((self.path / SAMPLES).glob("step-*")):
            return new  # the earlier attempt never finished a step
        advice = f"Use the settings in {self.path / CONFIG}, or choose another --out."
        if old.model_fingerprint != new.model_fingerprint:
            raise UserError(f"The run in {self.path} was trained on another model than {self.config.model}. {advice}")
        module = next(name for name in {**old.adapter, **new.adapter} if old.adapter.get(name) != new.adapter.get(name))
        if is_mtp(module) and (had := any(map(is_mtp, old.adapter))) != any(map(is_mtp, new.adapter)):
            raise UserError(
                f"The run in {self.path} was started {'with' if had else 'without'} --mtp.train, and must go on so. "
                f"Or start another from it, with --adapter {self.path / ADAPTER} and another --out."
            )
        was, now = (_describe(identity.adapter.get(module)) for identity in (old, new))
        raise UserError(f"The run in {self.path} has another adapter shape: {module} had {was}, now {now}. {advice}")


def _describe(lora: Any) -> str:
    return f"rank {lora['rank']} and alpha {lora['alpha']:g}" if lora else "no adapter"


def _step_of(path: Path) -> int:
    match = re.match(r"step-(\d+)", path.name)
    return int(match[1]) if match else -1
