"""Where a sequence's images are, their rotary positions, and the rows that a part of a sequence gets."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen3_5Model

from lockstep.rl.encoding.inputs import ImageInputs, Window
from lockstep.rl.errors import RunError, UserError
from lockstep.rl.vision.layout import find_spans, rotary_offsets
from lockstep.rl.vision.records import FIRST_IMAGE_TOKEN, EncodedImage, ImageKey

SIDES = st.integers(1, 5)
PARTS = st.lists(st.tuples(SIDES, SIDES, st.integers(1, 3)), min_size=1, max_size=4)  # an image, and the text after it


def sequence_of(parts):
    """Each embedding is one number, which says the image and the token in it."""
    tokens = []
    images = []
    for index, (rows, columns, num_text) in enumerate(parts):
        embeddings = torch.arange(rows * columns).add(32 * index).bfloat16().view(torch.int16)
        images.append(EncodedImage(bytes([index]), rows, columns, embeddings[:, None].numpy()))
        tokens += [*images[-1].tokens, *[7] * num_text]
    return np.array(tokens), images


@given(PARTS)
def test_positions_are_those_of_transformers(parts):
    tokens, images = sequence_of(parts)
    model = SimpleNamespace(
        config=SimpleNamespace(vision_config=SimpleNamespace(spatial_merge_size=2)),
        get_vision_position_ids=partial(Qwen3_5Model.get_vision_position_ids, None),
    )
    ids = torch.from_numpy(tokens)[None]
    grids = torch.tensor([[1, 2 * image.rows, 2 * image.columns] for image in images])
    wanted, delta = Qwen3_5Model.get_rope_index(model, ids, (ids >= FIRST_IMAGE_TOKEN).int(), grids)
    offsets = rotary_offsets(find_spans(tokens, images), 0, len(tokens) + 1)
    assert (np.arange(len(tokens)) + offsets[:-1].T).tolist() == wanted[:, 0].tolist()
    assert offsets[-1].tolist() == [delta.item()] * 3


@given(PARTS, st.data())
def test_a_chunk_has_the_rows_that_it_has_in_the_whole(parts, data):
    tokens, images = sequence_of(parts)
    spans = find_spans(tokens, images)
    start = data.draw(st.integers(0, len(tokens) - 1))
    end = data.draw(st.integers(start + 1, len(tokens)))
    wanted = np.full(len(tokens), -1.0)
    for index, span in enumerate(spans):
        wanted[span.start : span.end] = 32 * index + np.arange(span.image.num_tokens)

    inputs = ImageInputs.of([Window(spans, start, np.arange(end - start))], end - start)
    rows = inputs.rows_on(torch.device("cpu"))
    found = rows.embeddings[rows.index, 0].where(rows.index >= 0, -1).tolist() if rows else [-1] * (end - start)
    assert found == wanted[start:end].tolist()
    assert inputs.offsets.tolist() == rotary_offsets(spans, 0, len(tokens))[start:end].tolist()


def test_the_samples_of_a_group_bring_one_copy_of_their_image():
    tokens, images = sequence_of([(2, 3, 1)])
    windows = [Window(find_spans(tokens, images), 0, first + np.arange(7)) for first in (0, 7)]
    inputs = ImageInputs.of(windows, 14)
    assert (len(inputs.pieces), inputs.index.tolist()) == (1, [0, 1, 2, 3, 4, 5, -1] * 2)


def test_images_are_found_side_by_side_and_only_whole():
    image = ImageKey(b"a", 2, 2)
    assert [span.start for span in find_spans(np.array([1, *image.tokens * 2]), [image])] == [1, 5]
    for tokens in (image.tokens[:3], (*image.tokens[:3], 1), image.tokens + image.tokens[:1]):
        with pytest.raises(UserError, match="cut short"):
            find_spans(np.array(tokens), [image])
    with pytest.raises(UserError, match="Token 0 stands for an unknown image"):
        find_spans(np.array(image.tokens), [ImageKey(b"a", 1, 4)])


def test_two_images_with_one_id_are_refused():
    image = ImageKey(b"a", 2, 2)
    other = ImageKey(b"b", 2, 2)
    vars(other)["token"] = image.token
    with pytest.raises(RunError, match="Two different images"):
        find_spans(np.array(image.tokens), [image, other])
