"""Where a fusion T5's image features come from: a published file, or a vision model."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from upweight.data.images import open_picture
from upweight.data.records import Picture
from upweight.engine.hardware import choose_device
from upweight.errors import UserError
from upweight.models.storage.digests import weights_digest
from upweight.models.storage.source import explained, load_checkpoint
from upweight.models.storage.tensor_files import read_torch_file
from upweight.models.vision.feature_store import Features, FeatureStore
from upweight.models.vision.image_tokens import require_pixels
from upweight.runtime.cache import digest
from upweight.settings.model import ModelSettings

_NAME_MAP = "name_map.json"
_REMEDY = "Give --image-features a vision model such as facebook/dinov2-small, or a .npy or .pth."


class StoredFeatures:
    """A published table of features, [images, patches, width] or [images, width], memory-mapped."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        with explained(f"the image features {path}", _REMEDY):
            self._table = _table(path)
        self.width = self._table.shape[-1]
        self._rows = _name_map(self._path, len(self._table))

    @cached_property
    def identity(self) -> str:
        """From the file's size and date, since it is too large to hash at every start."""
        status = self._path.stat()
        return digest(self._path, status.st_size, status.st_mtime_ns, self._rows)

    def check(self, picture: Picture) -> None:
        if picture.name is None:
            raise UserError(
                f"{self._path.name} is looked up by id, and the image {picture.path or 'of a row'} "
                "has none. Add an image_id column, or give --image-features a vision model."
            )
        if picture.name not in self._rows:
            raise UserError(
                f"The image_id {picture.name!r} is not in the {_NAME_MAP} of {self._path}. "
                "Correct it, or empty the cell if the row has no image."
            )

    def __call__(self, picture: Picture) -> Tensor:
        row = self._table[self._rows[str(picture.name)]]
        row = row if isinstance(row, Tensor) else torch.from_numpy(row.astype(np.float32))
        if not row.isfinite().all():
            raise UserError(
                f"The features of the image_id {picture.name!r} in {self._path} are not finite. "
                "Replace the file."
            )
        # The papers repeat ResNet's single vector. Attention gives the same result for one copy.
        return row.detach().float().reshape(-1, self.width)


class VisionModelFeatures:
    """The last layer of a frozen vision model, in fp32 and one image at a time."""

    def __init__(self, name: str, settings: ModelSettings, store: FeatureStore) -> None:
        device = choose_device(settings.device)
        trust = {"trust_remote_code": settings.trust_remote_code}
        with explained(f"the vision model {name!r}", _REMEDY):
            self._processor = AutoImageProcessor.from_pretrained(name, **trust)
            model, missing = load_checkpoint(AutoModel, name, dtype=torch.float32, **trust)
        self._model = getattr(model, "vision_model", model).to(device).eval()  # CLIP has two halves
        lacking = [key for key in missing if "pooler" not in key]
        if lacking or self._model.main_input_name != "pixel_values":
            raise UserError(f"{name} is not a whole vision model. {_REMEDY}")
        self._store = store
        # A pooler may be missing from the checkpoint, and so random. It is never used.
        weights = {k: w for k, w in self._model.state_dict().items() if "pooler" not in k}
        self.identity = digest(
            weights_digest(weights),
            type(self._model).__name__,
            type(self._processor).__name__,
            self._processor.to_dict(),
        )
        blank = Image.new("RGB", (224, 224))
        self.width = store.fetch(self.identity, lambda: self._extract(blank))["patches"].shape[1]

    def check(self, picture: Picture) -> None:
        require_pixels(picture)

    def __call__(self, picture: Picture) -> Tensor:
        key = digest(self.identity, picture.digest)
        return self._store.fetch(key, lambda: self._extract(open_picture(picture)))["patches"]

    @torch.no_grad()
    def _extract(self, image: Image.Image | None) -> Features:
        device = self._model.device
        inputs = self._processor(images=image, return_tensors="pt").to(device)
        with torch.autocast(device.type, enabled=False):
            states = self._model(**inputs).last_hidden_state[0]
        return {"patches": states.flatten(1).T if states.dim() == 3 else states}


FeatureSource = StoredFeatures | VisionModelFeatures
"""Called with a picture, it gives its features as [patches, width], in fp32 on the CPU."""


def feature_source(settings: ModelSettings, store: FeatureStore) -> FeatureSource | None:
    if not (name := settings.image_features):
        return None
    path = Path(name).expanduser()
    if path.suffix in (".npy", ".pth"):
        return StoredFeatures(path)
    return VisionModelFeatures(str(path) if path.exists() else name, settings, store)


def _table(path: Path) -> Any:
    if path.suffix == ".pth":
        table = read_torch_file(path)
        is_numbers = isinstance(table, Tensor) and table.is_floating_point()
    else:
        try:
            table = np.load(path, mmap_mode="r", allow_pickle=False)
        except EOFError as error:
            raise ValueError("the file is empty") from error
        is_numbers = isinstance(table, np.ndarray) and table.dtype.kind == "f"
    if not is_numbers or table.ndim not in (2, 3) or 0 in table.shape:
        raise ValueError("it is no table of floats, [images, patches, width] or [images, width]")
    return table


def _name_map(features: Path, size: int) -> dict[str, int]:
    places = [folder / _NAME_MAP for folder in features.parents[:2]]
    path = next((place for place in places if place.is_file()), None)
    if path is None:
        raise UserError(f"{features} needs its {_NAME_MAP}. Put that beside it.")
    remedy = f"It must map each image_id to a row of {features.name}, which has {size:,}."
    with explained(str(path), remedy):
        names = json.loads(path.read_bytes())
        if not isinstance(names, dict):
            raise ValueError("it is no JSON object")
        for name, row in names.items():
            if not str(row).isdecimal() or int(row) >= size:
                raise ValueError(f"{name!r} has the row {row!r}")
    return {name: int(row) for name, row in names.items()}
