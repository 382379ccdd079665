"""Carries the adapter from the trainer to the sampler, all or nothing."""

from dataclasses import dataclass

from rl.errors import SyncError
from rl.model.adapter import AdapterSpec
from rl.sync.names import NameTable
from rl.workers import Sampler, Trainer


@dataclass(frozen=True)
class WeightSync:
    names: NameTable
    adapter: AdapterSpec
    trainer: Trainer
    sampler: Sampler

    def publish(self, version: int) -> None:
        """Once this returns, every new sample comes from the trainer's present adapter and carries `version`."""
        bundle = self.trainer.export_adapter().renamed(self.names.to_serving)
        if problem := self.adapter.mismatch(bundle.shapes):
            raise SyncError(f"The trainer's adapter is not the one that the sampler serves: {problem}.")
        self.sampler.load_adapter(bundle, bundle.checksum(), version)
