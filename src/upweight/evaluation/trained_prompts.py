"""Which prompts a model was trained on, kept beside it as hashes so that no test reuses them."""

import json
from collections.abc import Container, Iterable
from pathlib import Path

from upweight.data.reading.episodes import bare_task
from upweight.data.records import Example
from upweight.data.splits import ID_BYTES, prompt_id
from upweight.errors import UserError
from upweight.runtime.versions import read_versioned

FORMAT_VERSION = 1
FILE = "trained_prompts.json"
_REMEDY = "Restore it, or remove it."


def ids_of(examples: Iterable[Example]) -> set[bytes]:
    """A logged episode stands for its task, whatever the environment first showed."""
    return {
        prompt_id(bare_task(example) if any(c.episode for c in example.completions) else example)
        for example in examples
    }


def is_among(example: Example, ids: Container[bytes]) -> bool:
    return prompt_id(example) in ids or prompt_id(bare_task(example)) in ids


def store_ids(ids: Iterable[bytes], model: Path) -> None:
    content = {"format_version": FORMAT_VERSION, "ids": b"".join(sorted(ids)).hex()}
    (model / FILE).write_text(json.dumps(content), encoding="utf-8")


def stored_ids(model: Path) -> set[bytes] | None:
    if not (path := model / FILE).is_file():
        return None
    try:
        ids = bytes.fromhex(read_versioned(path, FORMAT_VERSION, _REMEDY, ids=str)["ids"])
    except ValueError as error:
        raise UserError(f"Cannot read {path} ({error}). {_REMEDY}") from None
    return {ids[start : start + ID_BYTES] for start in range(0, len(ids), ID_BYTES)}
