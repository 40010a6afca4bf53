"""A quick way to tell that a model's files have been replaced."""

from pathlib import Path

import xxhash

from upweight.models.storage.source import ModelSource, find_file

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
