"""Small images, in each of the forms that users give them."""

import base64
import io

import numpy as np
import PIL.Image

from lockstep.rl.images.reading import read_image

MARKUP = "<|vision_start|><|image_pad|><|vision_end|>"


def noise(seed=0, width=64, height=64):
    """By default four tokens."""
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def file_of(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def part(image):
    return {"type": "image", "image": read_image(image)}


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def user(*content):
    return {"role": "user", "content": content[0] if isinstance(content[0], str) else list(content)}
