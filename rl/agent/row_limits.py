"""Refuses rows whose images an agent could not send, since each of their episodes would fail."""

from collections.abc import Sequence

from lockstep.rl.data.rows import Rows
from lockstep.rl.endpoint.limits import IMAGE_REQUEST_BYTES, MAX_IMAGES, MAX_REQUEST_PIXELS, TEXT_REQUEST_BYTES
from lockstep.rl.errors import UserError
from lockstep.rl.images.image import Image

MAX_IMAGE_BYTES = (IMAGE_REQUEST_BYTES - TEXT_REQUEST_BYTES) * 3 // 4  # Base64 makes four bytes of three


def check_images_fit_a_request(rows: Rows) -> None:
    for index, checked in enumerate(rows.checked):
        if checked.images and (excess := _excess(checked.images)):
            raise UserError(
                f"{rows[index].source} has {excess} in an agent's request. Make them smaller, or remove the row."
            )


def _excess(images: Sequence[Image]) -> str | None:
    amounts = {
        "images": (len(images), MAX_IMAGES),
        "bytes of images": (sum(image.num_bytes for image in images), MAX_IMAGE_BYTES),
        "pixels": (sum(image.width * image.height for image in images), MAX_REQUEST_PIXELS),
    }
    for unit, (amount, limit) in amounts.items():
        if amount > limit:
            return f"{amount:,} {unit}, over the limit of {limit:,}"
    return None
