import torch

from rl.config import Config
from rl.model.checkpoint import Checkpoint
from rl.run.checkpoints import Position
from rl.run.folder import RunFolder
from rl.sync.bundle import Bundle
from rl.workers import TrainerState


def saved_run(out, spec, adapter):
    """A run's folder with this adapter as its checkpoint."""
    out.mkdir()
    folder = RunFolder(Config(model=str(spec.folder), out=str(out)), Checkpoint(spec.folder), spec.adapter, {})
    folder.rewind()
    folder.save(Position(step=3), TrainerState(Bundle.of(adapter, torch.float32)))
    return out
