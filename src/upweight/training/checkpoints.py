"""Trained weights by step, and the state from which a run resumes."""

import json
import logging
import re
import secrets
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from upweight.errors import UserError
from upweight.runtime.files import atomic, writing
from upweight.runtime.processes import each, first_only, rank
from upweight.runtime.shards import Stored, is_sharded
from upweight.runtime.stored_shards import open_shards, verify_shards, write_shards
from upweight.runtime.versions import NewerFormatError, check_version

FORMAT_VERSION = 4
_SHARDS = re.compile(r"shards-((?:weights|state)-\d+)-[0-9a-f]{8}")
_KEPT = 2
_DAMAGE = (OSError, SafetensorError, ValueError, KeyError, TypeError)

log = logging.getLogger(__name__)


class Checkpoints:
    """weights-STEP.safetensors, and state-STEP.safetensors, which is written after it.

    Either may name a folder of sharded tensors, with their checksums. That folder is written
    first and under a new name, so the file's appearance commits both.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def of_run(cls, out: str) -> "Checkpoints":
        return cls(Path(out).expanduser() / "checkpoints")

    @first_only
    def clear(self) -> None:
        for kind in ("state", "weights"):
            for step in self._steps(kind):
                self._path(kind, step).unlink()
        self._prune_shards()

    def save_weights(self, step: int, weights: Mapping[str, Tensor]) -> None:
        self._write(self._path("weights", step), weights, {})
        each(lambda: self._require_visible(self._path("weights", step)))

    def weights(self, step: int) -> dict[str, Stored]:
        path = self._path("weights", step)
        try:
            return _read(path)
        except _DAMAGE as error:
            raise UserError(f"Cannot read {path} ({error}). Restore it, or start anew.") from error

    @first_only
    def has_lost(self, step: int) -> bool:
        """Whether these weights are missing or damaged, in a folder with something to resume."""
        try:
            _read(self._path("weights", step))
        except _DAMAGE:
            return bool(self._steps("state"))
        return False

    @first_only
    def weight_shapes(self) -> dict[str, list[int]] | None:
        """Of the saved weights that are not sharded, by name. None if there are none to read."""
        for step in self._steps("weights"):
            with suppress(*_DAMAGE), safe_open(self._path("weights", step), "pt") as file:
                return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        return None

    def save_state(
        self, step: int, state: Mapping[str, Any], pinned: Iterable[int], best: int
    ) -> None:
        """`pinned` are the earlier steps whose weights it needs. The `best` are only kept."""
        tensors: dict[str, Tensor] = {}
        notes = {"state": _flatten(state, tensors), "pinned": sorted({step, *pinned}), "best": best}
        self._write(self._path("state", step), tensors, notes)
        self._prune()

    def latest_state(self) -> dict[str, Any] | None:
        """The newest state that can be read along with its weights. None if none was saved."""
        if (path := self._latest_whole()) is None:
            return None
        notes = _notes(path)
        state = _unflatten(notes["state"], load_file(path) | _shards(path, notes))
        return state | {"format_version": notes["format_version"]}

    def _require_visible(self, path: Path) -> None:
        if path not in self._folder.glob("*"):
            raise UserError(
                f"Process {rank()} cannot see what the first one wrote in {self._folder}. "
                "Put --out on a file system that all machines share."
            )

    @first_only
    def _latest_whole(self) -> Path | None:
        damaged = []
        for step in reversed(self._steps("state")):
            path = self._path("state", step)
            try:
                _read(path)
                for pinned in _notes(path)["pinned"]:
                    _read(self._path("weights", pinned))
            except NewerFormatError:
                raise
            except _DAMAGE as error:
                log.warning("The checkpoint of step %d is damaged (%s).", step, error)
                damaged.append(path)
                continue
            for newer in damaged:
                newer.replace(newer.with_suffix(".damaged"))
            return path
        if damaged:
            raise UserError(f"No checkpoint in {self._folder} is whole. Choose another --out.")
        return None

    @first_only
    def _prune(self) -> None:
        steps = self._steps("state")
        for step in steps[:-_KEPT]:
            self._path("state", step).unlink()
        try:
            kept = [_notes(self._path("state", step)) for step in steps[-_KEPT:]]
            needed = {step for notes in kept for step in (*notes["pinned"], notes["best"])}
        except _DAMAGE:
            return  # A damaged state cannot say what it needs; the next save drops it.
        for step in set(self._steps("weights")) - needed:
            self._path("weights", step).unlink()
        self._prune_shards()

    def _prune_shards(self) -> None:
        """Those whose file is gone, was replaced, or was never written."""
        for folder in self._folder.glob("shards-*"):
            if match := _SHARDS.fullmatch(folder.name):
                path = self._folder / f"{match[1]}.safetensors"
                with suppress(*_DAMAGE):
                    if not path.exists() or _notes(path).get("shards") != folder.name:
                        shutil.rmtree(folder)

    def _write(self, path: Path, tensors: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
        sharded = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
        notes = {"format_version": FORMAT_VERSION, **notes}
        if sharded:
            folder = self._new_shards_folder(path)
            each(lambda: self._require_visible(folder))
            notes |= {"shards": folder.name, "shard_checksums": write_shards(folder, sharded)}
        self._write_file(path, {k: v for k, v in tensors.items() if k not in sharded}, notes)

    @first_only
    def _new_shards_folder(self, path: Path) -> Path:
        self._prune_shards()  # What a failed save left may be what fills the disk.
        folder = path.with_name(f"shards-{path.stem}-{secrets.token_hex(4)}")
        with writing(folder):
            folder.mkdir(parents=True)
        return folder

    @first_only
    def _write_file(self, path: Path, tensors: Mapping[str, Tensor], notes: dict[str, Any]) -> None:
        stored = {name: tensor.detach().contiguous().cpu() for name, tensor in tensors.items()}
        notes = {**notes, "checksum": _checksum(stored, notes)}
        with atomic(path) as scratch:
            save_file(stored, scratch, {"upweight": json.dumps(notes)})

    def _path(self, kind: str, step: int) -> Path:
        return self._folder / f"{kind}-{step}.safetensors"

    def _steps(self, kind: str) -> list[int]:
        """Only of files that are named as it names them: a user may keep a copy beside them."""
        names = (path.stem.partition("-")[2] for path in self._folder.glob(f"{kind}-*.safetensors"))
        return sorted(int(name) for name in names if re.fullmatch(r"0|[1-9][0-9]*", name))


def _notes(path: Path) -> dict[str, Any]:
    with safe_open(path, "pt") as file:
        notes = json.loads(file.metadata()["upweight"])
    check_version(notes, FORMAT_VERSION, path)
    return notes


def _read(path: Path) -> dict[str, Stored]:
    notes, tensors = _notes(path), load_file(path)
    if notes.pop("checksum") != _checksum(tensors, notes):
        raise ValueError(f"{path.name} has changed since it was written")
    if "shards" in notes:
        verify_shards(path.with_name(notes["shards"]), notes["shard_checksums"])
    return tensors | _shards(path, notes)


def _shards(path: Path, notes: Mapping[str, Any]) -> dict[str, Stored]:
    return {**open_shards(path.with_name(notes["shards"]))} if "shards" in notes else {}


def _checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> str:
    """A power cut can leave a file of the right size with zeros in it."""
    contents = xxhash.xxh3_64(json.dumps(notes).encode())
    for name in sorted(tensors):
        contents.update(tensors[name].unsqueeze(-1).view(torch.uint8).numpy().data)
    return contents.hexdigest()


def _flatten(value: Any, tensors: dict[str, Tensor]) -> Any:
    """A JSON value, with its tensors moved to `tensors`. Pairs keep the type of a dict's keys."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"pairs": [[key, _flatten(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return [_flatten(item, tensors) for item in value]
    return value


def _unflatten(value: Any, tensors: Mapping[str, Stored]) -> Any:
    if isinstance(value, list):
        return [_unflatten(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        stored = tensors[value["tensor"]]
        return stored.clone() if isinstance(stored, Tensor) else stored
    return {key: _unflatten(item, tensors) for key, item in value["pairs"]}
