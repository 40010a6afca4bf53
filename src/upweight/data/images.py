"""Reading the images that rows name."""

import io
from pathlib import Path

from PIL import Image

from upweight.data.records import Picture


def picture_bytes(picture: Picture) -> bytes | None:
    """The image's file, or None where the row only names stored features."""
    return Path(picture.path).read_bytes() if picture.path else picture.content


def open_picture(picture: Picture) -> Image.Image | None:
    """Upright and in RGB, or None where the row only names stored features."""
    content = picture_bytes(picture)
    return None if content is None else Image.open(io.BytesIO(content)).convert("RGB")
