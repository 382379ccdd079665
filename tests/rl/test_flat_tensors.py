from dataclasses import replace

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from lockstep.rl.flat_tensors import PIECE_BYTES, FlatTensors, in_buckets


@given(sizes=st.lists(st.integers(1, 40), max_size=12), limit=st.integers(1, 100))
def test_buckets_keep_the_order_and_the_limit(sizes, limit):
    shapes = {str(index): (size,) for index, size in enumerate(sizes)}
    buckets = in_buckets(shapes, 2, limit)
    assert [name for bucket in buckets for name in bucket] == list(shapes)
    assert all(len(bucket) == 1 or sum(2 * shapes[name][0] for name in bucket) <= limit for bucket in buckets)


def test_a_buffer_of_several_pieces_is_copied_and_checksummed_to_its_last_byte():
    flat = FlatTensors.of({"a": torch.arange(PIECE_BYTES // 2 + 3)}, torch.float32)
    copy = replace(flat, data=np.zeros_like(flat.data))
    flat.copy_to(copy.data)
    assert np.array_equal(copy.data, flat.data) and copy.checksum() == flat.checksum()
    copy.data[-1] ^= 1
    assert copy.checksum() != flat.checksum()


def test_the_checksum_covers_every_bit_and_the_names():
    flat = FlatTensors.of({"a": torch.ones(3), "b": torch.ones(3)}, torch.bfloat16)
    checksums = {flat.checksum(), flat.renamed({"a": "b", "b": "a"}.get).checksum()}
    flat.data[-2] ^= 1
    assert len(checksums | {flat.checksum()}) == 3
