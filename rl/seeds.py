"""Every random choice of a run comes from its seed and the choice's own coordinates, never from a generator's state."""

import hashlib


def derive_seed(*coordinates: int | str) -> int:
    """63 bits, so that it fits an int64 tensor."""
    digest = hashlib.blake2b("/".join(map(str, coordinates)).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1
