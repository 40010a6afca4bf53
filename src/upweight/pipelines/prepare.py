"""`prepare`: a public data set's own files to train.jsonl, val.jsonl and test.jsonl."""

import logging
import os
from pathlib import Path

import yaml

from upweight.errors import UserError
from upweight.files import Place, created, require_unused
from upweight.settings.data import ReadSettings
from upweight.tasks.registry import get_task
from upweight.tasks.source import Source
from upweight.tasks.splitting import Prepared, split_rows

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST = "prepared.yaml"


def prepare(
    task: str,
    source: Place,
    out: Place,
    *,
    limit: int | None = None,
    seed: int = 901,
    tokenizer: str = "openai-community/gpt2",
    encoding: str | None = None,
) -> Path:
    """Convert a public data set for a task, and return the folder of its splits.

    Args:
        task: The task's name.
        source: The data set's folder, one of its files, or its hub id.
        out: The folder to write. It must be new or empty.
        limit: Keep at most this many rows in each file, chosen at random by prompt.
        seed: Fixes every sample, and the splits that the source lacks.
        tokenizer: Measures the token limits of the Reddit and knowledge tasks.
        encoding: The text encoding, where it is not UTF-8, UTF-16 or Windows-1252.
    """
    declared = get_task(task)
    if limit is not None and limit < 1:
        raise UserError(f"--limit must be at least 1, not {limit}.")
    folder = Path(out).expanduser()
    require_unused(folder)

    files = Source(os.fspath(source), seed, tokenizer, ReadSettings.parse({"encoding": encoding}))
    prepared = split_rows(declared.converter(files), seed, limit)
    prepared.dropped.update(files.skipped)
    origin = {"task": declared.name, "source": os.fspath(source), "seed": seed, "limit": limit}
    _write(prepared, folder, origin)

    for reason, count in prepared.dropped.most_common():
        log.info("Dropped %s: %s.", _rows(count), reason)
    for name, lines in prepared.files.items():
        log.info("Wrote %s to %s.", _rows(len(lines)), folder / name)
    return folder


def _write(prepared: Prepared, folder: Path, origin: dict[str, object]) -> None:
    manifest = {
        "format_version": FORMAT_VERSION,
        **origin,
        "rows": {name: len(lines) for name, lines in prepared.files.items()},
        "dropped": dict(prepared.dropped),
    }
    with created(folder) as scratch:
        for name, lines in prepared.files.items():
            path = scratch / name
            path.parent.mkdir(parents=True, exist_ok=True)
            # A lone surrogate, which UTF-8 cannot hold, goes back to its JSON escape.
            with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
                file.writelines(f"{line}\n" for line in lines)
        (scratch / MANIFEST).write_text(yaml.safe_dump(manifest, sort_keys=False), encoding="utf-8")


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
