"""Gathers the adapter from the trainer, whatever its layout, into what any sampler can load."""

from lockstep.rl.errors import SyncError
from lockstep.rl.flat_tensors import BUCKET_BYTES, AdapterUpdate, in_buckets
from lockstep.rl.model.adapter import AdapterSpec
from lockstep.rl.model.names import NameTable
from lockstep.rl.protocols import Trainer


def gather_adapter(
    trainer: Trainer, names: NameTable, adapter: AdapterSpec, version: int, bucket_bytes: int = BUCKET_BYTES
) -> AdapterUpdate:
    """Bucket by bucket, so that no rank of the trainer and no transfer has to hold more than one."""
    buckets = [
        trainer.export_adapter([names.to_megatron(name) for name in bucket]).renamed(names.to_serving)
        for bucket in in_buckets(adapter.shapes(), 2, bucket_bytes)
    ]
    shipment = AdapterUpdate.of(version, *buckets)
    if problem := adapter.mismatch(shipment.shapes):
        raise SyncError(f"The trainer's adapter is not the one that the sampler serves: {problem}.")
    return shipment
