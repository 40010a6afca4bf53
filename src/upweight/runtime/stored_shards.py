"""Sharded tensors on disk, through torch.distributed.checkpoint.

Each process writes its own parts. The files are safetensors, because torch's own format is a
pickle, which can run code as it is read.
"""

import hashlib
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from upweight.errors import OutOfStep
from upweight.runtime import processes
from upweight.runtime.files import writing


@dataclass(frozen=True)
class StoredShards:
    """A tensor that stays on disk, so that a process can read only its own part."""

    reader: Any
    name: str

    def read_like(self, like: Tensor) -> Tensor:
        """Whole or sharded, as `like` is, however many processes wrote it."""
        from torch.distributed import checkpoint

        target = torch.empty_like(like.detach())
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*load in a single process")
            checkpoint.load({self.name: target}, storage_reader=self.reader, no_dist=True)
        return target


def write_shards(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """All processes must call this together. Returns each file's checksum."""
    from torch.distributed import checkpoint

    writer = checkpoint.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    channel = processes.world().channel
    with writing(folder):
        try:
            checkpoint.save(dict(tensors), storage_writer=writer, process_group=channel)
        except checkpoint.CheckpointException as error:  # a BaseException
            raise OSError(str(error)) from error
        except RuntimeError as error:
            raise OutOfStep(f"Another process of this run has stopped ({error})") from error
    names = processes.on_first(lambda: sorted(file.name for file in folder.iterdir()))
    checksums = processes.spread(names, lambda own: [_checksum(folder / n) for n in own], str, len)
    return dict(zip(names, checksums, strict=True))


def verify_shards(folder: Path, checksums: Mapping[str, str]) -> None:
    """Raises unless the folder holds exactly what was written."""
    if {file.name: _checksum(file) for file in folder.glob("*.safetensors")} != checksums:
        raise ValueError(f"{folder.name} has changed since it was written")


def open_shards(folder: Path) -> dict[str, StoredShards]:
    from torch.distributed import checkpoint

    reader: Any = checkpoint.HuggingFaceStorageReader(str(folder))
    reader.read_metadata = cache(reader.read_metadata)  # or each tensor would open every file
    return {name: StoredShards(reader, name) for name in reader.read_metadata().state_dict_metadata}


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
