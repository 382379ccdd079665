"""Every random choice of a run comes from its seed and the choice's own coordinates, never from a generator's state."""

import hashlib


def derive_seed(*coordinates: int | str) -> int:
    """Hash the coordinates into a seed of 63 bits, which fits an int64 tensor."""
    path = "/".join(map(str, coordinates))
    digest = hashlib.blake2b(path.encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
