"""What the images of a batch add to its tokens. The trainer and the sampler lay it out with this same code."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.model.embedding import ImageRows
from lockstep.rl.vision.layout import NUM_AXES, ImageSpan, rotary_offsets
from lockstep.rl.vision.records import EncodedImage

type Spans = Sequence[ImageSpan[EncodedImage]]


@dataclass(frozen=True)
class Window:
    """Consecutive tokens of one sequence. They may begin or end inside an image."""

    spans: Spans  # of the whole sequence
    start: int  # the position of the first
    rows: np.ndarray  # of each in the batch


@dataclass(frozen=True)
class ImageInputs:
    """It stays on the host until its pass, since a step's images may be larger than a pass's activations."""

    pieces: Sequence[np.ndarray]  # of images' embeddings
    index: np.ndarray  # [rows]: each row's line in the pieces laid end to end, or -1
    offsets: np.ndarray  # [rows, 3]

    @classmethod
    def of(cls, windows: Iterable[Window], num_rows: int) -> "ImageInputs":
        index = np.full(num_rows, -1, np.int64)
        offsets = np.zeros((num_rows, NUM_AXES), np.int64)
        pieces = []
        first_lines: dict[tuple[EncodedImage, range], int] = {}  # the samples of a group need only one copy
        num_lines = 0
        for window in windows:
            end = window.start + len(window.rows)
            offsets[window.rows] = rotary_offsets(window.spans, window.start, end)
            for span in window.spans:
                lines = range(max(window.start - span.start, 0), min(end, span.end) - span.start)
                if not lines:
                    continue
                if (span.image, lines) not in first_lines:
                    first_lines[span.image, lines] = num_lines
                    pieces.append(span.image.embeddings[lines.start : lines.stop])
                    num_lines += len(lines)
                rows = window.rows[span.start + lines.start - window.start :][: len(lines)]
                index[rows] = first_lines[span.image, lines] + np.arange(len(lines))
        return cls(pieces, index, offsets)

    def rows_on(self, device: torch.device) -> ImageRows | None:
        """Return None if the batch has only the text before or after its images."""
        if not self.pieces:
            return None
        embeddings = torch.from_numpy(np.concatenate(self.pieces)).view(torch.bfloat16)
        return ImageRows(embeddings.to(device), torch.from_numpy(self.index).to(device))

    def offsets_on(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self.offsets).to(device)
