"""Image features, computed once: the latest in memory, and all in the cache's folder."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor
from xxhash import xxh3_128_digest

from upweight.errors import UserError
from upweight.runtime.files import atomic

FORMAT_VERSION = 1
MEMORY_BYTES = 2**30
DISK_BYTES = 2**34
_CHECKSUM_BYTES = 16

Features = dict[str, Tensor]


class FeatureStore:
    """A size-limited cache in memory and on disk. What does not fit is computed again."""

    def __init__(self, cache_folder: Path | None) -> None:
        self._folder = cache_folder / f"features-v{FORMAT_VERSION}" if cache_folder else None
        self._recent: OrderedDict[str, Features] = OrderedDict()
        self._in_memory = 0
        files = self._folder.glob("[!.]*") if self._folder else ()
        self._on_disk = sum(file.stat().st_size for file in files)

    def fetch(self, key: str, compute: Callable[[], Features]) -> Features:
        """On the CPU. `key` is a digest of all that the features depend on."""
        if key in self._recent:
            self._recent.move_to_end(key)
            return self._recent[key]
        features = self._read(key)
        if features is None:
            features = {name: part.cpu().contiguous().clone() for name, part in compute().items()}
            self._write(key, features)
        self._recent[key] = features
        self._in_memory += _size(features)
        while self._in_memory > MEMORY_BYTES:
            self._in_memory -= _size(self._recent.popitem(last=False)[1])
        return features

    def _read(self, key: str) -> Features | None:
        """None where the file is missing or damaged."""
        if self._folder:
            with suppress(OSError, SafetensorError):
                content = (self._folder / key).read_bytes()
                checksum, tensors = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
                if xxh3_128_digest(tensors) == checksum:
                    return load(tensors)
        return None

    def _write(self, key: str, features: Features) -> None:
        if not self._folder or self._on_disk + _size(features) > DISK_BYTES:
            return
        tensors = save(features)
        try:
            with atomic(self._folder / key) as scratch:
                self._on_disk += scratch.write_bytes(xxh3_128_digest(tensors) + tensors)
        except OSError as error:
            raise UserError(
                f"Cannot keep image features in {self._folder} ({error.strerror}). "
                "Make room, or choose another --cache-dir."
            ) from error


def _size(features: Features) -> int:
    return sum(part.nbytes for part in features.values())
