"""The record of an image. Reward workers import it, so it loads Pillow only to decode."""

import base64
import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from xxhash import xxh3_64_intdigest

from lockstep.rl.errors import UserError

if TYPE_CHECKING:
    import PIL.Image


@dataclass(frozen=True, slots=True)
class FileSlice:
    """Where an image's bytes are: a file of its own, or a part of one."""

    path: str
    offset: int
    length: int
    checksum: int

    @classmethod
    def of(cls, data: bytes, path: str, offset: int = 0) -> Self:
        return cls(path, offset, len(data), xxh3_64_intdigest(data))

    def read(self) -> bytes:
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.offset)
                data = file.read(self.length)
        except OSError as error:
            raise UserError(f"The image {self.path} can no longer be read: {error.strerror}. Put it back.") from None
        if xxh3_64_intdigest(data) != self.checksum:
            raise UserError(f"The image {self.path} has changed since the run began. Put the old one back.")
        return data


@dataclass(frozen=True, slots=True)
class Image:
    """An image that has been checked. It holds no pixels, and equals any other image with the same ones."""

    digest: str  # of its pixels and its size
    width: int = field(compare=False)  # once it is upright, and before it is scaled for the model
    height: int = field(compare=False)
    encoded: bytes | FileSlice = field(compare=False, repr=False)

    @property
    def num_bytes(self) -> int:
        """The size of its file."""
        return len(self.encoded) if isinstance(self.encoded, bytes) else self.encoded.length

    def to_pil(self) -> "PIL.Image.Image":
        """Decode it: upright, in 8-bit RGB and at its full size."""
        from lockstep.rl.images.decoding import decode

        return decode(self.to_bytes())

    def to_bytes(self) -> bytes:
        """Return it as a file. That is the one that it came from, unless it came as pixels."""
        return self.encoded if isinstance(self.encoded, bytes) else self.encoded.read()

    def to_data_url(self) -> str:
        import PIL.Image

        data = self.to_bytes()
        kind = str(PIL.Image.open(io.BytesIO(data)).format).lower()
        return f"data:image/{'jpeg' if kind == 'mpo' else kind};base64,{base64.b64encode(data).decode()}"

    def in_memory(self) -> Self:
        """Return a copy that holds its bytes, and so outlasts its file and can go to another machine."""
        return replace(self, encoded=self.to_bytes())
