"""Small copies of the samples' images. A sample file names them, and the report and wandb show them."""

import io
import re
from pathlib import Path

from lockstep.rl.files import write_file
from lockstep.rl.images.image import Image

FOLDER = "thumbnails"
NAME = re.compile(rf"{FOLDER}/[0-9a-f]{{16}}\.webp")
MAX_SIDE = 448
QUALITY = 70
MAX_LOSSLESS_PIXELS = 128 * 128


def write_thumbnail(run: Path, image: Image) -> str:
    """Write an image's thumbnail unless the run has it, and return its path within the run."""
    name = f"{FOLDER}/{image.digest[:16]}.webp"
    path = run / name
    if not path.exists():
        pixels = image.to_pil()
        pixels.thumbnail((MAX_SIDE, MAX_SIDE))
        file = io.BytesIO()
        pixels.save(file, "WEBP", quality=QUALITY, lossless=image.width * image.height <= MAX_LOSSLESS_PIXELS)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, file.getvalue())
    return name


def is_thumbnail(name: object) -> bool:
    """Whether a sample file's value names one. A data file's own text could name any file."""
    return isinstance(name, str) and NAME.fullmatch(name) is not None
