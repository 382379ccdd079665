"""Brings a request's images to the scheduler. SGLang's own multimodal path is not used.

To SGLang an image is a run of one id above the vocabulary. The engine numbers the images by their digests and never
gives two the same number, so neither the radix tree nor the saved states can take one for another.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from lockstep.rl.encoding.inputs import Spans
from lockstep.rl.memory.units import GIB
from lockstep.rl.vision.layout import ImageSpan
from lockstep.rl.vision.records import EncodedImage, ImageKey

IMAGES = "images"  # the key in SGLang's `custom_params`
MAX_NUMBERED = 1 << 16  # an image that comes back after so many others gets a new number, and is prefilled again
KEPT_BYTES = GIB // 2  # of embeddings in each scheduler, beside those of its requests


class ImageNumbers:
    def __init__(self, vocab_size: int) -> None:
        self._unused = count(vocab_size)
        self._numbers: OrderedDict[ImageKey, int] = OrderedDict()

    def renumbered(self, tokens: np.ndarray, spans: Spans) -> np.ndarray:
        """Return the tokens as SGLang gets them."""
        tokens = tokens.copy()
        for span in spans:
            key = span.image.key
            if key not in self._numbers:
                self._numbers[key] = next(self._unused)
            self._numbers.move_to_end(key)
            tokens[span.start : span.end] = self._numbers[key]
        while len(self._numbers) > MAX_NUMBERED:
            self._numbers.popitem(last=False)
        return tokens


@dataclass(frozen=True)
class _Parcel:
    spans: Sequence[ImageSpan[ImageKey]]
    new: Sequence[EncodedImage]  # those that the scheduler does not have
    dropped: Sequence[ImageKey]  # those that it need not keep for later requests


class ImageSender:
    """Sends an image's embeddings with the first request that has it, and not again for its group or its later turns.

    It sees the requests as they leave, so it knows exactly what the scheduler holds.
    """

    def __init__(self, capacity: int = KEPT_BYTES) -> None:
        self._capacity = capacity
        self._sent: OrderedDict[ImageKey, int] = OrderedDict()  # the bytes of each
        self._num_bytes = 0

    def pack(self, params: Any) -> None:
        """Put a parcel in place of the spans in a request's sampling parameters."""
        spans: Spans = (params.custom_params or {}).get(IMAGES, ())
        if not spans:
            return
        new = []
        for image in (span.image for span in spans):
            if image.key not in self._sent:
                new.append(image)
                self._sent[image.key] = image.embeddings.nbytes
                self._num_bytes += image.embeddings.nbytes
            self._sent.move_to_end(image.key)
        dropped = []
        while self._num_bytes > self._capacity:
            key, num_bytes = self._sent.popitem(last=False)
            dropped.append(key)
            self._num_bytes -= num_bytes
        parcel = _Parcel([ImageSpan(span.start, span.image.key) for span in spans], new, dropped)
        params.custom_params = params.custom_params | {IMAGES: parcel}


class ImageReceiver:
    """A scheduler's hook. It gives each request `image_spans`, which it keeps for a prefill after a retraction."""

    def __init__(self) -> None:
        self._kept: dict[ImageKey, EncodedImage] = {}

    def init_request(
        self, init: Callable[..., None], request: Any, rid: str, text: Any, tokens: Any, params: Any, **options: Any
    ) -> None:
        parcel = (params.custom_params or {}).pop(IMAGES, None)
        request.image_spans = ()
        if parcel:
            self._kept |= {image.key: image for image in parcel.new}
            request.image_spans = [ImageSpan(span.start, self._kept[span.image]) for span in parcel.spans]
            for key in parcel.dropped:
                del self._kept[key]
            params.custom_params = params.custom_params or None
        init(request, rid, text, tokens, params, **options)
