"""Gathers the adapter from the trainer, whatever its layout, into what any sampler can load."""

from rl.errors import SyncError
from rl.model.adapter import AdapterSpec
from rl.sync.bundle import BUCKET_BYTES, Shipment, in_buckets
from rl.sync.names import NameTable
from rl.workers import Trainer


def gather_adapter(
    trainer: Trainer, names: NameTable, adapter: AdapterSpec, version: int, bucket_bytes: int = BUCKET_BYTES
) -> Shipment:
    """Bucket by bucket, so that no rank of the trainer and no transfer has to hold more than one."""
    buckets = [
        trainer.export_adapter([names.to_megatron(name) for name in bucket]).renamed(names.to_serving)
        for bucket in in_buckets(adapter.shapes(), 2, bucket_bytes)
    ]
    shipment = Shipment.of(version, *buckets)
    if problem := adapter.mismatch(shipment.shapes):
        raise SyncError(f"The trainer's adapter is not the one that the sampler serves: {problem}.")
    return shipment
