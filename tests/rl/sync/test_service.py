from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.errors import SyncError
from lockstep.rl.flat_tensors import PIECE_BYTES, FlatTensors, in_buckets
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.sync.service import gather_adapter
from tests.models import model_spec, random_adapter


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.popitem(), "down_proj.lora_B.weight is missing"),
        (lambda tensors: tensors.update({"decoder.layers.9.mlp.x": torch.zeros(1)}), "layers.9.mlp.x' has no serving"),
        (lambda tensors: tensors.update({key: t.T for key, t in tensors.items()}), r"is \[128, 4\], not \[4, 128\]"),
    ],
)
def test_nothing_is_sent_unless_the_trainers_adapter_is_whole(models, edit, message):
    spec = model_spec(models("text"))
    names = Checkpoint(models("text")).names
    tensors = {names.to_megatron(name): tensor for name, tensor in random_adapter(spec).items()}
    edit(tensors)
    trainer = SimpleNamespace(export_adapter=lambda keys: FlatTensors.of(tensors, torch.bfloat16))
    with pytest.raises(SyncError, match=message):
        gather_adapter(trainer, names, spec.adapter, 1)


@given(sizes=st.lists(st.integers(1, 40), max_size=12), limit=st.integers(1, 100))
def test_buckets_keep_the_order_and_the_limit(sizes, limit):
    shapes = {str(index): (size,) for index, size in enumerate(sizes)}
    buckets = in_buckets(shapes, 2, limit)
    assert [name for bucket in buckets for name in bucket] == list(shapes)
    assert all(len(bucket) == 1 or sum(2 * shapes[name][0] for name in bucket) <= limit for bucket in buckets)


def test_a_bundle_of_several_pieces_is_copied_and_checksummed_to_its_last_byte():
    bundle = FlatTensors.of({"a": torch.arange(PIECE_BYTES // 2 + 3)}, torch.float32)
    copy = replace(bundle, data=np.zeros_like(bundle.data))
    bundle.copy_to(copy.data)
    assert np.array_equal(copy.data, bundle.data) and copy.checksum() == bundle.checksum()
    copy.data[-1] ^= 1
    assert copy.checksum() != bundle.checksum()


def test_the_checksum_covers_every_bit_and_the_names():
    bundle = FlatTensors.of({"a": torch.ones(3), "b": torch.ones(3)}, torch.bfloat16)
    checksums = {bundle.checksum(), bundle.renamed({"a": "b", "b": "a"}.get).checksum()}
    bundle.data[-2] ^= 1
    assert len(checksums | {bundle.checksum()}) == 3
