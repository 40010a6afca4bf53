"""A fusion T5's input: the text's ids, with the features of its images beside them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from upweight.data.records import Picture
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.base import Ids
from upweight.engine.collator import Collator
from upweight.errors import UserError
from upweight.models.vision.features import FeatureSource


class FusionCollator(Collator):
    """Takes the image ids out of each row, and passes their features to the encoder."""

    def __init__(self, model: Any, codec: TextCodec, features: FeatureSource) -> None:
        super().__init__(model)
        self._codec = codec
        self.features = features

    @property
    def identity(self) -> str:
        return self.features.identity

    def padded(self, rows: Sequence[Ids], left: bool = False) -> dict[str, Any]:
        patches = [self._patches([token for token in row if token < 0]) for row in rows]
        real = [torch.ones(len(row), dtype=torch.bool) for row in patches]
        return super().padded([[token for token in row if token >= 0] for row in rows]) | {
            "image_features": pad_sequence(patches, batch_first=True).to(self.model.device),
            "image_mask": pad_sequence(real, batch_first=True).to(self.model.device),
        }

    def _patches(self, images: Ids) -> Tensor:
        """The patches of all a row's images. No image is one patch of zeros, which equals many."""
        if not images:
            return torch.zeros(1, self.features.width)
        return torch.cat([self.features(self._codec.pictures[image]) for image in images])


def refuse_without_features(_: Picture) -> None:
    raise UserError(
        "This fusion T5 does not say which image features it was trained on. "
        "Name them with --image-features, or leave the images out with --image-column none."
    )
