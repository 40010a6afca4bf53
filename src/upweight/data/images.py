"""Opening an image, within limits."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError

from upweight.data.records import Picture
from upweight.data.rows import CellError
from upweight.errors import UserError

MAX_IMAGE_BYTES = 100_000_000
MAX_IMAGE_PIXELS = 80_000_000

# Not all that Pillow knows: it hands EPS, for one, to Ghostscript.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TOO_MANY_PIXELS = f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Scale it down."


def picture_bytes(picture: Picture) -> bytes | None:
    """The image's file, or None where the row only names stored features."""
    with _naming(picture):
        return read_image_file(Path(picture.path)) if picture.path else picture.content


def open_picture(picture: Picture) -> Image.Image | None:
    """Upright and in RGB, or None where the row only names stored features."""
    content = picture_bytes(picture)
    if content is None:
        return None
    with _naming(picture), _opened(content) as image:
        return _on_white(_eight_bit(ImageOps.exif_transpose(image)))


def read_image_file(path: Path) -> bytes:
    try:
        _require_small(path.stat().st_size)
        return path.read_bytes()
    except OSError as error:
        raise CellError(f"cannot be read ({error.strerror}). Restore it.") from None


def require_whole(content: bytes) -> None:
    """Decode the image, since a file that was cut short still has a sound header."""
    with _opened(content) as image:
        image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
        image.load()


def _require_small(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise CellError(f"is larger than the limit of {MAX_IMAGE_BYTES:,} bytes. Scale it down.")


@contextmanager
def _naming(picture: Picture) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        raise UserError(f"The image {picture.path or picture.digest} {error}") from None


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    _require_small(len(content))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of sizes refused below, and of odd metadata
            with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                if image.width * image.height > MAX_IMAGE_PIXELS:
                    raise Image.DecompressionBombError
                yield image
    except Image.DecompressionBombError:
        raise CellError(_TOO_MANY_PIXELS) from None
    except UnidentifiedImageError:
        raise CellError(
            f"is not in one of the formats {', '.join(_FORMATS)}. Convert it."
        ) from None
    except Exception as error:  # the decoders' failures share no narrower class
        raise CellError(f"is damaged ({error}). Replace it, or empty the cell.") from None


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip deep grey levels at 255, which leaves a white picture."""
    if image.mode.startswith("I"):
        return image.convert("I").point(lambda level: level / 257 + 0.5).convert("L")
    if image.mode == "F" and image.getextrema()[1] <= 1:  # type: ignore[operator]
        return image.point(lambda level: level * 255 + 0.5).convert("L")
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
