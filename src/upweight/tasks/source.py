"""A data set as it was downloaded: its files, the split of each, and their rows."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from upweight.data.cells import ScoreReader, structure
from upweight.data.columns import plain
from upweight.data.reading.formats.arrow import hub_splits, read_hub
from upweight.data.reading.formats.detection import read_file
from upweight.data.reading.locations import TABLE_KINDS, is_hub_id
from upweight.data.rows import CellError, Row
from upweight.errors import UserError
from upweight.runtime.text import open_bytes, read_text
from upweight.settings.commands import PrepareSettings
from upweight.settings.data import ReadSettings

Split = Literal["train", "val", "test"]
Item = TypeVar("Item")
_TABLES = [f"*.{kind}{packed}" for kind in TABLE_KINDS for packed in ("", ".gz")]
_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "tst"), "test"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class SourceRow:
    """A row of a task's source. Of several column names, the first that it has is read."""

    values: Mapping[str, Any]
    split: Split | None
    where: str
    """The file, and the line if there is one."""

    def has(self, *names: str) -> bool:
        return any(self._key(name) is not None for name in names)

    def get(self, *names: str) -> Any:
        for name in names:
            if (key := self._key(name)) is not None:
                return self.values[key]
        wanted = " or ".join(map(repr, names))
        raise self.error(f"no column {wanted}, only {', '.join(map(repr, self.values)) or 'none'}")

    def text(self, *names: str) -> str:
        value = self.get(*names)
        if isinstance(value, list | dict):
            raise self.error(f"{names[0]!r} must be text, not {value!r:.40}")
        return "" if value is None else str(value).replace("\r\n", "\n").strip()

    def number(self, *names: str) -> float:
        value = self.get(*names)
        with suppress(CellError):  # Its advice names flags that `prepare` does not have.
            if (number := ScoreReader()(value)) is not None:
                return number
        raise self.error(f"{names[0]!r} must be a plain number such as 1234.5, not {value!r:.40}")

    def items(self, name: str, kind: type[Item]) -> list[Item]:
        value = self._structure(name)
        if not isinstance(value, list) or not all(isinstance(item, kind) for item in value):
            raise self.error(f"{name!r} must be a list of {kind.__name__}, not {value!r:.40}")
        return value

    def child(self, name: str) -> "SourceRow":
        value = self._structure(name)
        if not isinstance(value, dict):
            raise self.error(f"{name!r} must be an object, not {value!r:.40}")
        return replace(self, values=value)

    def children(self, name: str) -> list["SourceRow"]:
        return [replace(self, values=values) for values in self.items(name, dict)]

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.where}: {problem}. Mend the row, or check that the task is right.")

    def _structure(self, name: str) -> Any:
        try:
            return structure(self.get(name))
        except CellError:
            raise self.error(f"{name!r} is not valid JSON") from None

    def _key(self, name: str) -> str | None:
        if name in self.values:
            return name
        return next((key for key in self.values if plain(key) == plain(name)), None)


def split_named(name: str) -> Split | None:
    """The split that a name such as `hh_dev` or `TED.tst2015.xml` mentions."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), None)


@dataclass
class TaskSource:
    """The downloaded data set that a task's converter reads."""

    location: str
    """A folder, one file, or a hub id."""
    options: PrepareSettings
    skipped: Counter[str] = field(default_factory=Counter)
    """Lines of its tables that held no data, by reason."""

    def __post_init__(self) -> None:
        self.seed = self.options.seed
        self.settings = ReadSettings.parse({"encoding": self.options.encoding})
        self._path = Path(self.location).expanduser()
        self._on_hub = not self._path.exists()
        if self._on_hub and not is_hub_id(self.location):
            raise UserError(
                f"{self.location} does not exist. Give the data set's folder, one of its files, "
                "or its hub id (OWNER/NAME)."
            )

    def files(self, *patterns: str, skip: Sequence[str] = ()) -> list[Path]:
        """The files at any depth whose paths end in one of these lower-case patterns."""
        return [
            file for file in self._files if _matches(file, patterns) and not _matches(file, skip)
        ]

    def split_files(self, *patterns: str, skip: Sequence[str] = ()) -> list[Path]:
        """Like `files`. But beside a training split, a file that names no split is a by-product."""
        files = self.files(*patterns, skip=skip)
        if all(self.split_of(file) != "train" for file in files):
            return files
        if unnamed := [str(file) for file in files if self.split_of(file) is None]:
            log.warning("Not read, since their names give no split: %s", ", ".join(unnamed))
        return [file for file in files if self.split_of(file)]

    def split_of(self, file: Path) -> Split | None:
        """Going by the file's name, or else by its nearest folder's within the source."""
        within = file.relative_to(self._path).parts if file.is_relative_to(self._path) else ()
        names = within or [file.name]
        return next(filter(None, map(split_named, reversed(names))), None)

    def records(self, skip: Sequence[str] = (), also: str = "") -> Iterator[SourceRow]:
        """The rows of every table. `also` tells a user which other files the task can read."""
        if self._on_hub:
            for name in filter(split_named, hub_splits(self.location)):
                yield from _records(read_hub(self.location, name), split_named(name))
            return
        files = [self._path] if self._path.is_file() else self.split_files(*_TABLES, skip=skip)
        if not files:
            raise UserError(
                f"{self.location} holds none of the files that this task reads: "
                f"{also and also + ', '}{', '.join(TABLE_KINDS)}. Unpack any archives first."
            )
        for file in files:
            yield from self.read(file)

    def read(self, file: Path) -> Iterator[SourceRow]:
        with open_bytes(file) as binary:
            is_document = re.match(rb'\s*\{\s*"(version|data)"', binary.read(64))
        if is_document and ".json" in file.suffixes:  # SQuAD's is too long to count as one row.
            whole = self.document(file)
            return iter(whole.children("data") if whole.has("data") else [whole])
        return _records(read_file(file, None, self.settings, self.skipped), self.split_of(file))

    def document(self, file: Path) -> SourceRow:
        """A file that is one JSON object."""
        try:
            values = json.loads(self.text(file))
        except (json.JSONDecodeError, RecursionError) as error:
            raise UserError(f"{file} is not valid JSON ({error}). Fetch it again.") from None
        return self.record(file, {"contents": values}).child("contents")

    def lines(self, file: Path) -> Iterator[SourceRow]:
        """Each line that is not blank, in the column `line`."""
        split = self.split_of(file)
        for number, line in enumerate(self.text(file).split("\n"), 1):
            if line.strip():
                yield SourceRow({"line": line}, split, f"{file}, line {number}")

    def record(self, file: Path, values: Mapping[str, Any]) -> SourceRow:
        return SourceRow(values, self.split_of(file), str(file))

    def text(self, file: Path) -> str:
        return read_text(file, self.settings.encoding)

    def exceeds(self, turns: Sequence[str], limit: int) -> bool:
        """Whether the turns, with a separator between each two, have over `limit` tokens."""
        separators = len(turns) - 1
        # A token is at least a byte, so short texts need no tokenizer.
        if sum(len(turn.encode(errors="replace")) for turn in turns) + separators <= limit:
            return False
        encoded = self._tokenizer(list(turns), add_special_tokens=False, verbose=False)
        return sum(map(len, encoded["input_ids"])) + separators > limit

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        name = self.options.tokenizer
        try:
            return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot load the tokenizer {name}, which measures long dialogues: "
                f"{error}\nName a folder or a hub id with --tokenizer."
            ) from error

    @cached_property
    def _files(self) -> list[Path]:
        if self._path.is_file():
            return [self._path]
        hidden = (".", "~$", "__MACOSX")
        return sorted(
            file
            for file in self._path.rglob("*")
            if not any(part.startswith(hidden) for part in file.relative_to(self._path).parts)
            and file.is_file()
        )


def _records(rows: Iterator[Row], split: Split | None) -> Iterator[SourceRow]:
    return (SourceRow(row.values, split, row.where) for row in rows)


def _matches(file: Path, patterns: Sequence[str]) -> bool:
    return any(map(PurePosixPath(file.as_posix().lower()).match, patterns))
