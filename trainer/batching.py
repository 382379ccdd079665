"""A micro-batch as tensors on the trainer's device."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lockstep.rl.datum import Datum, Loss, is_tokenwise
from lockstep.rl.encoding.inputs import ImageInputs, Window
from lockstep.rl.kernels.records import Sequences
from lockstep.rl.kernels.tree_layout import lay_out
from lockstep.rl.model.embedding import ImageRows
from lockstep.rl.vision.layout import find_spans
from lockstep.rl.vision.records import encoded_only
from lockstep.trainer.prefixes import Pack

FILLER = Datum([0], [0])  # stands in an empty micro-batch, and never reaches the loss


@dataclass(frozen=True)
class MicroBatch:
    indices: tuple[int, ...]  # of its data in the call
    num_tokens: int  # as the memory plan counts them
    lengths: list[int]  # each datum's scored tokens
    tokens: Tensor
    sequences: Sequences
    rows: Tensor  # for each scored token, the row that predicts it
    targets: Tensor  # the scored tokens
    arrays: list[dict[str, Tensor]]  # for each call of the loss: one datum's, or all data's if it is tokenwise
    image_inputs: ImageInputs | None = None
    images: ImageRows | None = None  # only in the copy that `with_images` makes

    @classmethod
    def of(
        cls, data: Sequence[Datum], pack: Pack, device: torch.device, row_multiple: int = 1, loss: Loss | None = None
    ) -> "MicroBatch":
        """Lay a pack of the data out. One more sequence pads the rows to a multiple, for the ranks that shard them."""
        members = [data[index] for index in pack.indices] or [FILLER]
        inputs = [datum.input_tokens for datum in members]
        shared = list(pack.shared) or [0]
        padding = (sum(shared) - sum(map(len, inputs))) % row_multiple
        if padding:
            inputs.append(np.zeros(padding, np.int64))
            shared.append(0)
        sequences, paths = lay_out([len(own_tokens) for own_tokens in inputs], shared, device)

        tokens = np.empty(len(sequences.positions), np.int64)
        for path, own_tokens in zip(paths, inputs, strict=True):
            tokens[path] = own_tokens
        image_inputs = None
        if any(datum.images for datum in members):
            image_inputs = ImageInputs.of(map(_window, members, paths), len(tokens))
            tokens[image_inputs.index >= 0] = 0
        rows = []
        for path, datum in zip(paths, members, strict=False):
            rows.append(path[len(datum.prompt_tokens) - 1 :][datum.mask])
        arrays = []
        if loss is not None:
            arrays = [_joined_arrays(members, device)] if is_tokenwise(loss) else _loss_arrays(members, device)
        return cls(
            indices=pack.indices,
            num_tokens=pack.num_tokens + padding,
            lengths=[datum.num_scored_tokens for datum in members],
            tokens=torch.from_numpy(tokens).to(device),
            sequences=sequences,
            rows=_joined(rows, device),
            targets=_joined([datum.response_tokens[datum.mask] for datum in members], device),
            arrays=arrays,
            image_inputs=image_inputs,
        )

    def with_images(self) -> "MicroBatch":
        """Return the batch as the model reads it. Its images are on the device for as long as that copy lives."""
        if self.image_inputs is None:
            return self
        device = self.tokens.device
        sequences = replace(self.sequences, rotary_offsets=self.image_inputs.offsets_on(device))
        return replace(self, sequences=sequences, images=self.image_inputs.rows_on(device))


def _window(datum: Datum, path: np.ndarray) -> Window:
    return Window(find_spans(datum.all_tokens, encoded_only(datum.images)), 0, path)


def _loss_arrays(data: Sequence[Datum], device: torch.device) -> list[dict[str, Tensor]]:
    """Move every datum's tokens and arrays to the device, in one copy for each dtype."""
    by_dtype: dict[np.dtype, dict[tuple[int, str], np.ndarray]] = defaultdict(dict)
    for index, datum in enumerate(data):
        arrays = {name: array[datum.mask] for name, array in datum.arrays.items()}
        arrays["prompt_tokens"] = datum.prompt_tokens
        arrays["response_tokens"] = datum.response_tokens[datum.mask]
        for name, array in arrays.items():
            by_dtype[array.dtype][index, name] = array

    tensors: list[dict[str, Tensor]] = [{} for _ in data]
    for same_dtype in by_dtype.values():
        sizes = [len(array) for array in same_dtype.values()]
        # With `split`, autograd would take a loss's in-place change of one piece for a change of them all.
        pieces = _joined(list(same_dtype.values()), device).unsafe_split_with_sizes(sizes)
        for (index, name), piece in zip(same_dtype, pieces, strict=True):
            tensors[index][name] = piece
    return tensors


def _joined_arrays(data: Sequence[Datum], device: torch.device) -> dict[str, Tensor]:
    """Lay the responses' tokens end to end, and likewise each array that all the data have."""
    mask = np.concatenate([datum.mask for datum in data])
    arrays = {"response_tokens": np.concatenate([datum.response_tokens for datum in data])}
    for name in data[0].arrays:
        if all(name in datum.arrays for datum in data):
            joined = np.concatenate([datum.arrays[name] for datum in data])
            # NumPy makes float64 of whole numbers beside float32.
            arrays[name] = joined.astype(np.float32, copy=False) if joined.dtype.kind == "f" else joined
    return {name: torch.from_numpy(array[mask]).to(device) for name, array in arrays.items()}


def _joined(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays)).to(device)
