"""Images as part of a prompt's ids.

Each image has a negative id, made from its contents. So whatever groups, caches or stores prompts
tells images apart without knowing of them, and only the model's input looks them up.
"""

from collections.abc import Callable, Sequence
from typing import Any

from upweight.data.records import Example, Picture
from upweight.data.tokenizing.codec import TextCodec
from upweight.errors import UserError

_HEX_DIGITS = 15  # fits a signed 64-bit tensor


def image_id(picture: Picture) -> int:
    return -1 - int(picture.digest[:_HEX_DIGITS], 16)


def require_pixels(picture: Picture) -> None:
    if picture.path is None and picture.content is None:
        raise UserError(
            f"The row with the image_id {picture.name!r} has no image, and this model needs one. "
            "Add an image column, or give a T5 model a file of features with --image-features."
        )


def refuse_without_features(_: Picture) -> None:
    raise UserError(
        "This fusion T5 does not say which image features it was trained on. "
        "Name them with --image-features, or leave the images out with --image-column none."
    )


class ImageCodec(TextCodec):
    """A codec that remembers the picture behind each id."""

    def __init__(self, *args: Any, check: Callable[[Picture], None], **options: Any) -> None:
        """`check` refuses a picture that the model cannot use."""
        super().__init__(*args, **options)
        self._check = check

    def meet(self, examples: Sequence[Example]) -> None:
        for example in examples:
            for picture in example.images:
                self._check(picture)
                self.pictures[image_id(picture)] = picture


class FusionCodec(ImageCodec):
    """A fusion T5's prompts: the text, then one id for each image, which no limit counts."""

    def encode_prompts(self, examples: Sequence[Example], texts: list[str]) -> list[list[int]]:
        prompts = zip(super().encode_prompts(examples, texts), examples, strict=True)
        return [[*ids, *map(image_id, example.images)] for ids, example in prompts]

    def cut_prompt(self, ids: list[int]) -> list[int]:
        return super().cut_prompt([t for t in ids if t >= 0]) + [t for t in ids if t < 0]
