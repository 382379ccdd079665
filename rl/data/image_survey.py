"""What a run reports about its data's images."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median_low

from lockstep.rl.chat.images import ImageFormat
from lockstep.rl.data.rows import Rows


@dataclass(frozen=True)
class ImageSurvey:
    """Exact figures. Those after `num_distinct` are of the distinct images."""

    num_images: int
    num_rows: int  # that have any
    num_distinct: int
    num_scaled_down: int
    max_pixels: int
    min_tokens: int
    median_tokens: int
    max_tokens: int

    def __str__(self) -> str:
        return (
            f"images: {self.num_images:,} in {self.num_rows:,} rows, {self.num_distinct:,} distinct, "
            f"{self.num_scaled_down:,} scaled down to {self.max_pixels:,} pixels; tokens an image: "
            f"min {self.min_tokens:,}, median {self.median_tokens:,}, max {self.max_tokens:,}"
        )


def survey_images(parts: Iterable[Rows], form: ImageFormat) -> ImageSurvey | None:
    """Return None if the rows have no image."""
    rows = [row.images for part in parts for row in part.checked if row.images]
    if not rows:
        return None
    distinct = {image for images in rows for image in images}
    max_pixels = form.sight.max_pixels
    lengths = [placed.num_tokens for placed in form.place(distinct)]
    return ImageSurvey(
        num_images=sum(map(len, rows)),
        num_rows=len(rows),
        num_distinct=len(distinct),
        num_scaled_down=sum(image.width * image.height > max_pixels for image in distinct),
        max_pixels=max_pixels,
        min_tokens=min(lengths),
        median_tokens=median_low(lengths),
        max_tokens=max(lengths),
    )
