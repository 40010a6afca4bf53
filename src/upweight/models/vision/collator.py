"""The inputs of models that see images: vision-language models, and the fusion T5."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_outputs import BaseModelOutputWithPooling

from upweight.data.records import Picture
from upweight.data.tokenizing.codec import TextCodec
from upweight.engine.base import Ids
from upweight.engine.choice import FAST_VISION
from upweight.engine.collator import Collator
from upweight.engine.hardware import Hardware
from upweight.errors import UserError
from upweight.models.layers.adapters import lora_dropout
from upweight.models.storage.digests import model_digest
from upweight.models.storage.text_only import TextOnlyProcessor
from upweight.models.vision.codec import VisionCodec
from upweight.models.vision.feature_store import Features, FeatureStore
from upweight.models.vision.features import FeatureSource
from upweight.runtime.cache import digest
from upweight.runtime.terminal import counted

# Models return an image's vectors as a tensor or in a list, and expect them back the same way.
_STACKED, _LISTED = "stacked", "listed"


class VisionCollator(Collator):
    """Puts image features in place of image ids. A frozen image encoder's output is cached."""

    def __init__(
        self, model: Any, codec: VisionCodec, hardware: Hardware, store: FeatureStore
    ) -> None:
        super().__init__(model)
        self._codec, self._hardware, self.store = codec, hardware, store
        vocabulary = len(model.get_input_embeddings().weight)
        self.suppressed_tokens = [token for token in codec.placeholders if token < vocabulary]
        language = self.backbone, model.get_output_embeddings()
        self._language = tuple(f"{n}." for n, part in model.named_modules() if part in language)
        self._is_frozen = not any(
            weight.requires_grad and not name.startswith(self._language)
            for name, weight in model.named_parameters()
        )
        self._is_verified = model.config.model_type in FAST_VISION

    @property
    def backbone(self) -> Any:
        return self.model.get_decoder()

    @cached_property
    def identity(self) -> str:
        if isinstance(self._codec.processor, TextOnlyProcessor):
            return "text only"
        pixels = self._codec.processor.image_processor
        return digest(type(pixels).__name__, pixels.to_dict(), self._codec.settings.max_image_size)

    def padded(self, rows: Sequence[Ids], left: bool = False) -> dict[str, Any]:
        inputs = super().padded(rows, left)
        ids = inputs["input_ids"]
        if images := self._images(ids):
            inputs |= self._with_images(ids, images)
        return inputs

    def packed(self, ids: Tensor) -> dict[str, Tensor]:
        images = self._images(ids)
        if not images:
            return super().packed(ids)
        embedded = self.model.get_input_embeddings()(ids.clamp_min(0))
        vectors = torch.cat([_vectors(image) for image in images]).to(embedded)
        return {"inputs_embeds": embedded.masked_scatter((ids < 0)[..., None], vectors)}

    def _with_images(self, ids: Tensor, images: Sequence[Features]) -> dict[str, Any]:
        parts = {name: [image[name].to(ids.device) for image in images] for name in images[0]}
        vectors = parts.pop(_LISTED) if _LISTED in parts else torch.cat(parts.pop(_STACKED))
        return {
            "input_ids": ids.masked_fill(ids < 0, self._codec.placeholders[0]),
            "mm_encoder_outputs": {"image": BaseModelOutputWithPooling(pooler_output=vectors)},
            **{name: torch.cat(shapes) for name, shapes in parts.items()},
            **dict.fromkeys(self._type_arguments, (ids < 0).long()),
        }

    @cached_property
    def _type_arguments(self) -> list[str]:
        """Gemma's attention and Qwen's positions must be told which tokens are an image's."""
        return [name for name in self._codec.processor(text=["a"]) if "token_type" in name]

    def _images(self, ids: Tensor) -> list[Features]:
        """The features of each image in `ids`, in order, with its repeats."""
        image_ids = ids[ids < 0].tolist()
        encoded = {
            image: self._features(self._codec.pictures[image]) for image in sorted({*image_ids})
        }
        images, start = [], 0
        while start < len(image_ids):
            images.append(encoded[image_ids[start]])
            count = len(_vectors(images[-1]))
            if image_ids[start : start + count] != [image_ids[start]] * count:
                raise UserError(
                    f"The model makes {counted(count, 'vector')} of an image, and the prompt has "
                    "room for another number. Give models that share one processor, "
                    "which fits them."
                )
            start += count
        return images

    def _features(self, picture: Picture) -> Features:
        if not self._is_verified:
            self._verify(picture)
        if not self._is_frozen:
            return self._encode(picture)
        key = digest(self._encoder_identity, picture.digest)
        with torch.no_grad():
            return self.store.fetch(key, lambda: self._encode(picture))

    @cached_property
    def _encoder_identity(self) -> str:
        precision = self._hardware.device.type, self._hardware.dtype
        return digest(model_digest(self.model, without=self._language), self.identity, precision)

    def _encode(self, picture: Picture) -> Features:
        inputs = self._processed(picture)
        of_text = ("input_ids", "attention_mask", *self._type_arguments)
        of_image = {name: value for name, value in inputs.items() if name not in of_text}
        vectors = self.model.get_image_features(**of_image, return_dict=True).pooler_output
        shapes = {name: value for name, value in of_image.items() if name.endswith("grid_thw")}
        if isinstance(vectors, Tensor):
            return {_STACKED: vectors, **shapes}
        return {_LISTED: torch.cat(list(vectors)), **shapes}

    def _processed(self, picture: Picture, text: str = "") -> Any:
        return self._codec.processed(picture, text, return_tensors="pt").to(self.model.device)

    @torch.no_grad()
    def _verify(self, picture: Picture) -> None:
        """For an architecture without a parity test: check our inputs against its processor's."""
        model = self.model
        refusal = UserError(
            f"{model.config.model_type} models take images in a way that upweight cannot serve "
            "exactly. Choose one such as SmolVLM, LLaVA or Gemma 3, or use --image-column none."
        )
        if "mm_encoder_outputs" not in inspect.signature(model.forward).parameters:
            raise refusal
        own = self._processed(picture, " a b")
        ids = own["input_ids"].masked_fill(own["input_ids"] == self._codec.placeholders[0], -1)
        try:
            with lora_dropout(model, on=False):
                ours = self._with_images(ids, [self._encode(picture)])
                logits = model(**ours, attention_mask=own["attention_mask"]).logits[0, -2:]
                expected = model(**own).logits[0, -2:]
        except (TypeError, ValueError, AttributeError, LookupError) as error:
            raise refusal from error
        if not torch.allclose(logits, expected, rtol=1e-3, atol=1e-3):
            raise refusal
        self._is_verified = True


def _vectors(image: Features) -> Tensor:
    return image[_LISTED if _LISTED in image else _STACKED].flatten(0, -2)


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
        """The patches of all a row's images. A row without any gets one patch of zeros."""
        if not images:
            return torch.zeros(1, self.features.width)
        return torch.cat([self.features(self._codec.pictures[image]) for image in images])
