"""Images are read as a viewer shows them, and one that cannot be is refused."""

import os
import struct
import zlib

import numpy as np
import PIL.Image
import pytest

from lockstep.rl.errors import UserError
from lockstep.rl.images.reading import ImageReader, read_image
from tests.rl.images.support import data_url, file_of, noise

WHITE_IS_ZERO = {262: 0}


def pixels(value):
    return np.array(read_image(value).to_pil())


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_exif_turns_an_image_upright_once(kind, orientation, turns):
    stored = noise(width=40, height=20)
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    image = read_image(file_of(stored, kind, exif=exif, lossless=True))
    upright = np.rot90(np.array(stored), turns)
    assert (image.height, image.width) == upright.shape[:2]
    assert np.array_equal(image.to_pil(), upright)
    assert read_image(image.to_pil()) == read_image(image.to_data_url()) == image


def test_a_photo_that_a_program_has_opened_is_turned_too(tmp_path):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    noise(width=40, height=20).save(tmp_path / "a.jpg", exif=exif)
    with PIL.Image.open(tmp_path / "a.jpg") as opened:
        assert read_image(opened) == read_image(tmp_path / "a.jpg")
        assert opened.size == (40, 20)
    assert pixels(tmp_path / "a.jpg").shape == (40, 20, 3)


def palette_image():
    image = PIL.Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (PIL.Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (PIL.Image.new("RGBA", (2, 2), (0, 0, 255, 51)), {}, (204, 204, 255)),
        (PIL.Image.new("LA", (2, 2), (0, 0)), {}, (255, 255, 255)),
        (palette_image(), {}, (10, 20, 30)),
        (palette_image(), {"transparency": 1}, (255, 255, 255)),
        (PIL.Image.new("1", (2, 2), 1), {}, (255, 255, 255)),
        (PIL.Image.new("I;16", (2, 2), 100 * 257), {}, (100, 100, 100)),
        (PIL.Image.new("I;16", (2, 2), 300), {"transparency": 300}, (255, 255, 255)),
        (PIL.Image.new("I;16", (2, 2), 100 * 257), {"transparency": 100}, (100, 100, 100)),
        (PIL.Image.new("I;16", (2, 2), 100 * 257), {"kind": "TIFF", "tiffinfo": WHITE_IS_ZERO}, (155, 155, 155)),
        (PIL.Image.new("F", (2, 2), 0.2), {"kind": "TIFF"}, (51, 51, 51)),
        (PIL.Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {"kind": "JPEG"}, (255, 0, 0)),
        (PIL.Image.new("CMYK", (8, 8), (255, 0, 0, 0)), {"kind": "TIFF", "icc_profile": b"damaged"}, (0, 255, 255)),
    ],
)
def test_every_mode_gives_the_colour_that_a_viewer_shows(image, options, colour):
    assert (pixels(file_of(image, **options)) == colour).all()


def test_a_tiff_of_12_bits_is_scaled_from_its_own_range():
    stored = file_of(PIL.Image.new("I;16", (2, 2), 0x3333), "TIFF")
    sixteen, twelve = (struct.pack("<HHII", 258, 3, 1, bits) for bits in (16, 12))  # the tag BitsPerSample
    assert (pixels(stored.replace(sixteen, twelve)) == 255 * 0x333 // 0xFFF).all()


def test_an_image_is_known_by_its_pixels_whatever_its_form(tmp_path):
    image = noise()
    path = tmp_path / "a b.png"
    image.save(path)
    encoded = data_url(image).partition(",")[2]
    forms = [image, path, str(path), path.as_uri(), file_of(image, "BMP"), data_url(image), encoded]
    forms += [{"bytes": file_of(image), "path": "gone.png"}, {"bytes": None, "path": str(path)}, {"image": image}]
    assert len(set(map(read_image, forms))) == 1
    image.putpixel((0, 0), (1, 2, 3))
    assert read_image(image) != read_image(path)


def png_that_claims(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    file = file_of(noise())
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (file_of(noise())[:-200], "is damaged"),
        (file_of(noise(), "JPEG")[:-200], "is damaged"),
        (b"<svg></svg>", "is not an image in one of the formats PNG"),
        (file_of(noise(), "EPS"), "is not an image in one of the formats PNG"),
        (png_that_claims(9000, 8000), "has 9,000 x 8,000 pixels, over the limit of 64,000,000"),
        (png_that_claims(90000, 80000), "over the limit of 64,000,000 pixels"),
        (noise(width=402, height=2), "at most 200 times the other"),
        (file_of(noise(), "GIF", save_all=True, append_images=[noise(1)]), "video is not supported"),
        (PIL.Image.new("F", (2, 2), 7.0), "has values outside 0 to 1"),
        ("data:image/png;base64,!!", "is not valid Base64"),
        ("missing.png", "cannot be read at .*missing.png"),
        ("x" * 5000, "cannot be read"),
        ("https://me:secret@example.invalid/a.png?key=secret", "'https://example.invalid/a.png' is a URL"),
        (7, "must be a path, bytes"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused_with_the_cause(value, problem):
    with pytest.raises(UserError, match=problem):
        read_image(value)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.png")
    with pytest.raises(UserError, match="is not a file"):
        read_image(tmp_path / "a.png")


def test_a_file_that_changes_is_never_shown_as_the_old_image(tmp_path):
    path = tmp_path / "a.png"
    noise(0).save(path)
    of_the_data = ImageReader().read(path)
    of_a_program = read_image(path)
    noise(1).save(path)
    assert np.array_equal(of_a_program.to_pil(), noise(0))
    with pytest.raises(UserError, match=r"a\.png has changed since the run began"):
        of_the_data.to_pil()
    path.unlink()
    with pytest.raises(UserError, match=r"a\.png can no longer be read"):
        of_the_data.to_pil()
