"""From a file's bytes to the pixels that a viewer would show: upright, opaque, and in 8-bit RGB."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import PIL.Image
from PIL import ImageCms, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from lockstep.rl.errors import UserError
from lockstep.rl.vision.records import digest_pixels
from lockstep.rl.vision.sight import MAX_ASPECT_RATIO

MAX_PIXELS = 64_000_000
MAX_BYTES = 64_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # for some others, Pillow would run a program
BACKGROUND = "white"
WIDE_MODES = ("I", "I;16", "I;16B", "I;16L", "I;16N", "F")
WHITE_IS_ZERO = 0  # a way to store a TIFF, which Pillow undoes only up to 8 bits
TOO_MANY_BYTES = f"is over the limit of {MAX_BYTES:,} bytes. Scale it down."


class BadImage(UserError):
    """A problem with an image, as the rest of a sentence that begins with its name."""


def decode(data: bytes) -> PIL.Image.Image:
    """Return the pixels of an image file. Its size is checked before any of them is read."""
    if len(data) > MAX_BYTES:
        raise BadImage(TOO_MANY_BYTES)
    with _reporting():
        opened = PIL.Image.open(io.BytesIO(data), formats=FORMATS)
    return as_shown(opened)


def as_shown(image: PIL.Image.Image) -> PIL.Image.Image:
    """Return a copy as a viewer shows it, without any metadata."""
    check_size(*image.size)
    with _reporting():
        if getattr(image, "is_animated", False) and image.format != "MPO":  # a camera's JPEG with a preview
            raise BadImage("has several frames, and video is not supported. Save one frame as an image.")
        upright = ImageOps.exif_transpose(image)
        if image.mode in WIDE_MODES:
            upright = _in_8_bits(upright, getattr(image, "tag_v2", {}))
        shown = _in_rgb(upright)
    shown.info = {}
    return shown


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"has {width:,} x {height:,} pixels, over the limit of {MAX_PIXELS:,}. Scale it down.")
    if not width * height:
        raise BadImage("has no pixels.")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise BadImage(
            f"has {width:,} x {height:,} pixels, and a side may be at most {MAX_ASPECT_RATIO} times the other. Pad it."
        )


def digest_of(pixels: PIL.Image.Image) -> str:
    """Hash what `as_shown` returns."""
    return digest_pixels(np.asarray(pixels)).hex()


def encode_png(image: PIL.Image.Image) -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _in_rgb(image: PIL.Image.Image) -> PIL.Image.Image:
    if image.has_transparency_data:  # what lies under a transparent pixel is often black, like the lines on it
        background = PIL.Image.new("RGBA", image.size, BACKGROUND)
        return PIL.Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # viewers pass over a damaged profile too
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def _in_8_bits(image: PIL.Image.Image, tiff_tags: Mapping[int, Any]) -> PIL.Image.Image:
    """Scale grey values from their type's range. Pillow's own conversion would clip them at 255."""
    values = np.asarray(image, np.float32)
    num_bits = 12 if tiff_tags.get(BITSPERSAMPLE) == (12,) else 16
    white = 1 if image.mode == "F" else 2**num_bits - 1
    if not (values.min() >= 0 and values.max() <= white):
        raise BadImage(f"has values outside 0 to {white}, so it is unclear what is white. Save it with 8 or 16 bits.")
    if tiff_tags.get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        values = white - values
    if "transparency" in image.info:
        values = np.where(values == image.info["transparency"], white, values)
    return PIL.Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except PIL.UnidentifiedImageError:
        raise BadImage(f"is not an image in one of the formats {', '.join(FORMATS)}.") from None
    except (PIL.Image.DecompressionBombError, PIL.Image.DecompressionBombWarning):
        raise BadImage(f"is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise BadImage(f"is damaged ({str(error) or type(error).__name__}).") from None
