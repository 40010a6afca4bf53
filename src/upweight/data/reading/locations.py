"""What a data argument points at: a file, a folder of splits or a hub id, and which split."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from upweight.data.reading.formats.arrow import hub_splits, is_saved, read_hub, read_saved
from upweight.data.reading.formats.detection import read_file
from upweight.data.reading.in_memory import paths_start
from upweight.data.rows import Row
from upweight.errors import UserError
from upweight.settings.base import as_list
from upweight.settings.data import ReadSettings

Source = str | Path | Sequence[str | Path]

MANIFEST = "prepared.yaml"
"""Marks a folder that `prepare` wrote."""
TABLE_KINDS = ("jsonl", "ndjson", "json", "csv", "tsv", "parquet", "xlsx")

_ALIASES = {
    "train": ("train", "training"),
    "val": ("val", "validation", "valid", "dev"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test",),
}
_SUFFIX = re.compile(rf"\.({'|'.join(TABLE_KINDS)})(\.gz)?$", re.IGNORECASE)
_SHARD = re.compile(r"[-_.]\d+(-of-\d+(-[0-9a-f]+)?)?$|^\d{6,}$")  # or a run's rollouts
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*){1,2}", re.ASCII)


def read_rows(
    source: str | Path, split: str, settings: ReadSettings, dropped: Counter[str]
) -> Iterator[Row]:
    name, named_split = _parse(source)
    path = Path(name)
    if path.is_file():
        yield from read_file(path, named_split, settings, dropped)
    elif is_saved(path, splits=False) and not named_split:
        yield from read_saved(path)
    elif path.is_dir():
        for file in _split_files(path, named_split or split):
            yield from read_rows(file, split, settings, dropped)
    else:
        available = _hub_splits(name)
        matches = _matching(available, named_split or split)
        if len(matches) != 1:
            raise _no_single_split(name, named_split or split, matches or available)
        yield from read_hub(name, matches[0])


def source_folder(source: str | Path, split: str) -> Path:
    """Where the data's own paths start: beside its file, or here for a `datasets` one."""
    name, named_split = _parse(source)
    path = Path(name).absolute()
    if path.is_dir() and not is_saved(path, splits=False):
        path = _split_files(path, named_split or split)[0]
    return paths_start(path.parent) if path.is_file() else Path.cwd()


def unsplit_files(source: str | Path, split: str) -> list[Path]:
    """A folder's files, if it has several kinds for this split, as exports of traces do."""
    name, named_split = _parse(source)
    if named_split or not Path(name).is_dir() or is_saved(Path(name), splits=False):
        return []
    splits = _folder_splits(Path(name))
    matches = _folder_matches(splits, split)
    return [file for match in matches for file in splits[match]] if matches[1:] else []


def has_split(source: Source, split: str) -> bool:
    return all(_has_split(one, split) for one in as_list(source))


def _has_split(source: str | Path, split: str) -> bool:
    name, named_split = _parse(source)
    path = Path(name)
    if named_split or path.is_file() or is_saved(path, splits=False):
        return False
    if path.is_dir():
        return bool(_folder_matches(_folder_splits(path), split))
    return bool(_matching(_hub_splits(name), split))


def is_local(source: str) -> bool:
    return Path(_parse(source)[0]).exists()


def looks_like_data(source: str) -> bool:
    name = _parse(source)[0]
    return bool(_SUFFIX.search(name)) or Path(name).is_dir() or is_hub_id(name)


def is_hub_id(name: str) -> bool:
    """Whether a name that matches no file looks like a hub id, and not like a mistyped path."""
    if not _HUB_ID.fullmatch(name) or _SUFFIX.search(name):
        return False
    return not Path(name.split("/")[0]).exists()


def _parse(source: str | Path) -> tuple[str, str | None]:
    """Separate SOURCE:SPLIT, unless the colon is part of a path."""
    text = os.path.expanduser(source)  # noqa: PTH111 (a Path would drop the ./ that rules out the hub)
    name, _, split = text.rpartition(":")
    if not name or not split or os.path.lexists(text) or split.startswith(("/", "\\")):
        return text, None
    return name, split


def _hub_splits(name: str) -> list[str]:
    if Path(name).exists():
        raise UserError(f"{name} is a pipe or a device. Save the data to a file first.")
    if not is_hub_id(name):
        raise UserError(
            f"{name} does not exist. Give a file, a folder of splits, or a hub id (OWNER/NAME)."
        )
    return hub_splits(name)


def _matching(available: list[str], split: str) -> list[str]:
    """The names that are `split`. Failing that, those with it as a word, such as `hh_train`."""
    aliases = _ALIASES.get(split.lower(), (split.lower(),))
    for alias in aliases:
        if exact := [name for name in available if alias in (name.lower(), _stem(name))]:
            return exact
    return [name for name in available if set(aliases) & set(re.split(r"[\W_]", name.lower()))]


def _stem(name: str) -> str:
    return _SUFFIX.sub("", name).lower()


def _folder_splits(folder: Path) -> dict[str, list[Path]]:
    """The folder's data files by name, with the shards of one split together."""
    if is_saved(folder, splits=True):
        return {
            part.name: [part] for part in sorted(folder.iterdir()) if is_saved(part, splits=False)
        }
    splits = defaultdict(list)
    for path in sorted(file for depth in range(3) for file in folder.glob("*/" * depth + "*")):
        *parents, name = path.relative_to(folder).parts
        suffix = _SUFFIX.search(name)
        if not suffix or any(part.startswith((".", "~$")) for part in (*parents, name)):
            continue
        if parents and any(parents[-1].lower() in aliases for aliases in _ALIASES.values()):
            key = "/".join(parents)
        else:
            key = "/".join([*parents, _SHARD.sub("", name[: suffix.start()]) + suffix[0]])
        splits[key].append(path)
    return dict(splits)


def _folder_matches(splits: dict[str, list[Path]], split: str) -> list[str]:
    names = list(splits)
    is_named = any(_matching(names, other) for other in _ALIASES)
    return names if split == "train" and not is_named else _matching(names, split)


def _split_files(folder: Path, split: str) -> list[Path]:
    splits = _folder_splits(folder)
    if not splits:
        raise UserError(f"{folder} holds no JSONL, JSON, CSV, TSV, Parquet or xlsx file.")
    matches = _folder_matches(splits, split)
    if len(matches) == 1:
        return splits[matches[0]]
    shards = [file for files in splits.values() for file in files if _stem(file.name) == split]
    if not matches and len(shards) == 1:
        return shards
    raise _no_single_split(str(folder), split, matches or list(splits))


def _no_single_split(source: str, split: str, choices: list[str]) -> UserError:
    return UserError(
        f"{source} has no one split named {split!r}. Choose from {', '.join(choices[:20])}, "
        f"as in {source}:{next(iter(choices), 'SPLIT')}."
    )
