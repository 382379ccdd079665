"""transformers' vision towers, frozen, in the process that runs them.

An image's embeddings must have the same bits whenever they are computed: after an eviction, in a replaced worker and
in a resumed run. So each image is encoded alone, by kernels that are chosen from its shape alone.
"""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from lockstep.rl.encoding.towers import Tower, empty_tower
from lockstep.rl.errors import RunError
from lockstep.rl.formats.checkpoint import Checkpoint
from lockstep.rl.memory.usage import is_out_of_memory, limit_allocator

# Not cuDNN's, which would build a plan for each size of image.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class TowerEncoder:
    """An `rl.protocols.Encoder`."""

    def __init__(self, policy: Tower, teacher: Tower | None, device: torch.device) -> None:
        self.device = device
        self.policy = _load(policy, device)
        self.teacher = _load(teacher, device) if teacher else None

    @torch.inference_mode()
    def encode(self, patches: np.ndarray, rows: int, columns: int, for_teacher: bool = False) -> np.ndarray:
        model = self.teacher if for_teacher else self.policy
        assert model is not None
        merge_size = model.config.spatial_merge_size
        with _explaining_out_of_memory(), sdpa_kernel(ATTENTION_KERNELS):
            grid = torch.tensor([[1, rows * merge_size, columns * merge_size]], device=self.device)
            pixel_values = torch.tensor(patches, device=self.device).view(torch.bfloat16)
            embeddings = model(pixel_values, grid_thw=grid).pooler_output
        if not embeddings.isfinite().all():
            raise RunError("The vision tower's output is not finite. Its weights may be damaged.")
        return embeddings.view(torch.int16).cpu().numpy()


def start_encoder(
    folder: Path, teachers_folder: Path | None, max_pixels: int, limit: float, device: str
) -> TowerEncoder:
    """Set this process up for the towers, and load them. `limit` is the most bytes that they may hold."""
    warnings.filterwarnings("ignore", message="Triton is not supported")
    logging.getLogger("fla").setLevel(logging.ERROR)
    torch.set_num_threads(1)  # on a CPU, the order of a sum would follow the number of threads
    limit_allocator(torch.device(device), limit)
    policy = Tower.open(Checkpoint(folder), max_pixels)
    teacher = Tower.open(Checkpoint(teachers_folder), max_pixels) if teachers_folder else None
    return TowerEncoder(policy, teacher, torch.device(device))


class _PatchProduct(nn.Module):
    """The tower's convolution, whose kernel covers one patch, as the product that it is.

    cuDNN chooses a convolution's algorithm by the memory that happens to be free.
    """

    def __init__(self, convolution: nn.Conv3d) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, patches: Tensor) -> Tensor:
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


@contextmanager
def _explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            "The vision tower ran out of memory. See whether another program has taken some of the GPU, "
            f"pass --images, or lower --max-image-pixels.\n{error}"
        ) from None


def _load(tower: Tower, device: torch.device) -> Any:
    model = empty_tower(tower.sight.config)
    weights = {own: tower.checkpoint.tensor(name, "cpu").bfloat16() for own, name in tower.names.items()}
    model.load_state_dict(weights, assign=True)
    model.set_attn_implementation("sdpa")
    model.patch_embed.proj = _PatchProduct(model.patch_embed.proj)
    rotary = model.rotary_pos_emb
    model.rotary_pos_emb = type(rotary)(rotary.dim, rotary.theta)  # its frequencies are in no checkpoint
    with _explaining_out_of_memory():
        return model.to(device).eval()
