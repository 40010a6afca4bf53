"""Knowing a model by its weights, to notice that they were replaced and to find the old ones."""

from collections.abc import Callable
from pathlib import Path

import xxhash

from upweight.errors import UserError
from upweight.run import Run
from upweight.settings.stored import model_folder, stored_base_signature

_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def signature(base: str, adapter: str | None = None) -> str:
    """A hash of samples from the weight files, so the precision at loading does not change it.

    A hub model's files are there only once it has been loaded.
    """
    files = _files(base, "config.json", _WEIGHTS)
    if adapter:
        files += _files(adapter, "adapter_config.json", _ADAPTER_WEIGHTS)
    return _sampled(files)


def folder_signature(name: str) -> str | None:
    """Of the weights in a run or model folder itself. None for any other name, such as a hub id."""
    folder = model_folder(name)
    return signature(folder, folder) if Path(folder).is_dir() else None


def version_with(name: str, was: str | None, signature_of: Callable[[str], str | None]) -> str:
    """`name`, unless it is a run that was trained further since it had the signature `was`.

    Then it is the folder in which that run keeps its earlier result.
    """
    earlier = Run(Path(model_folder(name)).parent).earlier_results
    if not (was and earlier) or signature_of(name) == was:
        return name
    found = (str(run) for run in earlier if signature_of(str(run.model)) == was)
    return next(found, name)


def base_as_trained(adapter: str, base: str) -> str:
    """The folder or hub id that holds `base` as it was when the adapter was trained on it."""
    return model_folder(version_with(base, stored_base_signature(adapter), signature))


def require_same_base(adapter: str, base: str) -> None:
    """Call it after loading `base`. An adapter that stores no signature always passes."""
    if (trained_on := stored_base_signature(adapter)) and trained_on != signature(base):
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
    folder = Path(name)
    if not folder.is_dir():
        from transformers.utils import cached_file  # slow to import

        folder = Path(cached_file(name, config)).parent
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in patterns)), [])
