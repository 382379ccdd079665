import torch

from lockstep.rl.config import Config
from lockstep.rl.flat_tensors import FlatTensors
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.formats.run_checkpoint import Position
from lockstep.rl.protocols import TrainerState
from lockstep.rl.run.folder import RunFolder


def saved_run(out, spec, adapter):
    """A run's folder with this adapter as its checkpoint."""
    out.mkdir()
    folder = RunFolder(Config(model=str(spec.folder), out=str(out)), Checkpoint(spec.folder), spec.adapter, {})
    folder.rewind()
    folder.save(Position(step=3), TrainerState(FlatTensors.of(adapter, torch.float32)))
    return out
