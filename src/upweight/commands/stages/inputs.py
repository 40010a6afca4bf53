"""What the data of a stage that does not train holds, to notice a change once it has finished."""

import hashlib
from collections import Counter
from pathlib import Path

import xxhash

from upweight.commands.inputs import splits_to_read
from upweight.data.reading.locations import read_rows
from upweight.data.rows import jsonable
from upweight.errors import UserError
from upweight.planning.changes import Contents
from upweight.runtime.terminal import counted
from upweight.settings.base import Settings, as_list
from upweight.settings.commands import AnswerSettings, SourceSettings
from upweight.settings.judges import CorrectSettings
from upweight.settings.rewards import ScoreSettings
from upweight.tasks.source import TaskSource

_NOT_DATA = ("*.md", "*.py", "*.yaml")


def data_identity(settings: Settings) -> Contents | None:
    """None if it cannot be read: a finished stage's source may have been removed for room."""
    try:
        if isinstance(settings, SourceSettings):
            return _of_files(settings)
        assert isinstance(settings, AnswerSettings | ScoreSettings | CorrectSettings)
        return _of_rows(settings)
    except (UserError, OSError):
        return None


def _of_rows(settings: AnswerSettings | ScoreSettings | CorrectSettings) -> Contents:
    splits = ["train"]
    if isinstance(settings, AnswerSettings):
        splits = [*splits_to_read(settings.data, settings.split)]
    rows, contents = 0, xxhash.xxh3_128()
    for split in splits:
        for source in as_list(settings.data):
            for row in read_rows(source, split, settings, Counter()):
                rows += 1
                contents.update(ascii(jsonable(row.values)).encode())
    return {"size": counted(rows, "row"), "digest": contents.hexdigest()}


def _of_files(settings: SourceSettings) -> Contents | None:
    """Converting the source again could take minutes. It may hold the recipe's own folder."""
    source, out = Path(settings.data).expanduser().resolve(), Path(settings.out).resolve().parent
    files = [
        file
        for file in TaskSource(settings.data, settings).files("*", skip=_NOT_DATA)
        if source.is_relative_to(out) or not file.resolve().is_relative_to(out)
    ]
    contents = xxhash.xxh3_128()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: contents)
    size = counted(sum(path.stat().st_size for path in files), "byte")
    identity = Contents(
        size=f"{size} in {counted(len(files), 'file')}", digest=contents.hexdigest()
    )
    return identity if files else None
