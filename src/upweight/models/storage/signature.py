"""A quick way to tell that a model's files have been replaced."""

from pathlib import Path

import xxhash

from upweight.errors import UserError
from upweight.models.storage.source import ModelSource, find_file
from upweight.settings.stored import stored_base_signature

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def signature(source: ModelSource) -> str:
    """Of samples from its weights on disk, whatever the precision that they are loaded in.

    A hub model's files are there only once it has been loaded.
    """
    files = _files(source.base, "config.json", _WEIGHTS)
    if source.adapter:
        files += _files(source.adapter, "adapter_config.json", _ADAPTER_WEIGHTS)
    return _sampled(files)


def base_signature(base: str) -> str:
    return _sampled(_files(base, "config.json", _WEIGHTS))


def require_same_base(adapter: str, base: str) -> None:
    """Once `base` has been loaded. Other trainers' adapters, and release 0.1's, cannot tell."""
    if (trained_on := stored_base_signature(adapter)) and trained_on != base_signature(base):
        raise UserError(
            f"The weights of {base} have changed since the adapter {adapter} was trained on them. "
            "Restore them. Or name the model to use with --base-model, which `upweight export` "
            "also writes into a copy of the adapter."
        )


def _sampled(files: list[Path]) -> str:
    contents = xxhash.xxh3_64()
    for path in files:
        size = path.stat().st_size
        with path.open("rb") as file:
            for place in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(place)
                contents.update(file.read(_SAMPLE_BYTES))
    return contents.hexdigest()


def _files(name: str, config: str, patterns: tuple[str, ...]) -> list[Path]:
    folder = Path(find_file(name, config) or name).parent
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
