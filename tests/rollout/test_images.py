"""How images reach a scheduler, and a graph's rotary offsets. tests/test_vision.py has both in a real engine."""

import pickle
from types import SimpleNamespace

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from lockstep.rl.vision.layout import ImageSpan
from lockstep.rl.vision.records import EncodedImage
from lockstep.rollout.offsets import DecodeOffsets
from lockstep.rollout.patches import images
from lockstep.rollout.patches.images import IMAGES, ImageNumbers, ImageReceiver, ImageSender

NUM_BYTES = 20_000
PICTURES = {
    name: EncodedImage(name.encode(), 1, 1, np.full((1, NUM_BYTES // 2), ord(name), np.int16)) for name in "abc"
}


class NoLaunches(TorchFunctionMode):
    def __torch_function__(self, function, *_, **__):
        raise AssertionError(f"{function} was called")


def spans_of(names):
    return [ImageSpan(start, PICTURES[name]) for start, name in enumerate(names)]


def test_an_image_is_sent_once_for_as_long_as_the_scheduler_keeps_it():
    sender = ImageSender(capacity=2 * NUM_BYTES)
    receiver = ImageReceiver()
    num_sent = []
    for names in ["a", "a", "", "bab", "c", "b", "a", "abc", "a"]:
        params = SimpleNamespace(custom_params={IMAGES: spans_of(names)} if names else None)
        sender.pack(params)
        message = pickle.dumps(params)
        num_sent.append(len(message) // NUM_BYTES)
        request = SimpleNamespace()
        receiver.init_request(lambda *_: None, request, "id", None, [], pickle.loads(message))
        assert "".join(chr(span.image.embeddings[0, 0]) for span in request.image_spans) == names
    assert num_sent == [1, 0, 0, 1, 1, 0, 1, 1, 1]


def test_no_two_images_ever_have_the_same_number(monkeypatch):
    monkeypatch.setattr(images, "MAX_NUMBERED", 2)
    numbers = ImageNumbers(vocab_size=100)
    same_ids = np.array([5, 5, 7])
    given = [numbers.renumbered(same_ids, spans_of(names)).tolist() for names in ["ab", "ba", "ac", "ba"]]
    assert given == [[100, 101, 7], [101, 100, 7], [100, 102, 7], [103, 100, 7]]


def test_a_graph_reads_one_buffer_which_text_never_writes():
    offsets = DecodeOffsets(4, torch.device("cpu"), can_see=True)
    offsets.reserve(2)
    offsets._is_in_graphs = True
    recorded = offsets.rows(num_requests=3, num_rows=2)
    slots = torch.tensor([2, 0, 1])
    with NoLaunches():
        offsets.clear(slots)
        offsets.gather(slots)

    offsets.store(torch.tensor([1, 2]), [np.full(3, -5), np.full(3, -9)])
    offsets.clear(torch.tensor([1]))
    offsets.gather(slots)
    assert recorded.tolist() == [[-9] * 3] * 2 + [[0] * 3] * 4
