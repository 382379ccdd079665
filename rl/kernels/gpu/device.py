"""What the card offers."""

from functools import cache
from typing import Any

import torch


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """Hopper and data-centre Blackwell offer a block 227 KiB; other cards as little as 99."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= 200 * 1024
