"""Parquet files, and data sets from the hub or `save_to_disk`, a batch at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from upweight.data.cells import messages_or_text
from upweight.data.rows import Row, check_limits
from upweight.errors import UserError

BATCH_ROWS = 1024
_JSON = "extension<arrow.json>"
_ARGUMENTS = ("arguments", "args", "input")
_STRUCT_CALLS = re.compile(rf"\b({'|'.join(_ARGUMENTS)}): struct")


def read_parquet(file: BinaryIO, name: str) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        yield from _rows(pyarrow.parquet.ParquetFile(file).iter_batches(BATCH_ROWS), name)
    except pyarrow.ArrowException as error:
        raise UserError(f"{name} is damaged ({error}). Export it again.") from error


def is_saved(folder: Path, *, splits: bool) -> bool:
    """Whether `save_to_disk` wrote this folder: of a DatasetDict if `splits`, else of a Dataset."""
    names = ["dataset_dict.json"] if splits else ["state.json", "dataset_info.json"]
    return all((folder / name).is_file() for name in names)


def read_saved(folder: Path) -> Iterator[Row]:
    import datasets

    try:
        table = datasets.load_from_disk(str(folder))
    except Exception as error:  # its failures share no narrower class
        raise UserError(f"{folder} is damaged ({error}). Save the data set again.") from error
    return _rows(table.with_format("arrow").iter(BATCH_ROWS), str(folder))


def hub_splits(name: str) -> list[str]:
    with _hub(name) as (datasets, arguments):
        return list(datasets.get_dataset_split_names(*arguments))


def read_hub(name: str, split: str) -> Iterator[Row]:
    with _hub(name) as (datasets, arguments):
        table = datasets.load_dataset(*arguments, split=split)
    return _rows(table.with_format("arrow").iter(BATCH_ROWS), f"{name}:{split}")


@contextmanager
def _hub(name: str) -> Iterator[tuple[Any, list[str]]]:
    """The `datasets` library, and the id and any configuration in OWNER/NAME[/CONFIGURATION]."""
    import datasets

    owner, repository, *configuration = name.split("/")
    try:
        yield datasets, [f"{owner}/{repository}", *configuration]
    except Exception as error:  # its failures share no narrower class
        raise UserError(
            f"{name} is not a file or folder, and it could not be loaded from the hub: {error}\n"
            "Check the path or id. A configuration is named as in OWNER/NAME/CONFIGURATION."
        ) from error


def _rows(batches: Iterable[Any], name: str) -> Iterator[Row]:
    numbers = count(1)
    for batch in batches:
        fields = [field for field in batch.schema if _JSON in str(field.type)]
        texts = [field.name for field in batch.schema if str(field.type).endswith("string")]
        with_calls = [field.name for field in batch.schema if _STRUCT_CALLS.search(str(field.type))]
        for values in batch.to_pylist():
            row = Row(values, f"{name}, row {next(numbers)}")
            values |= {key: messages_or_text(values[key]) for key in texts if values[key]}
            values |= {key: _without_filler(values[key]) for key in with_calls}
            for field in fields:
                try:
                    values[field.name] = _decoded(values[field.name], field.type)
                except (ValueError, RecursionError):
                    raise row.error(field.name, "this is not valid JSON. Mend it.") from None
            check_limits(row)
            yield row


def _without_filler(value: Any, is_argument: bool = False) -> Any:
    """A struct gives each tool call the arguments of all the others, as nulls."""
    if isinstance(value, list):
        return [_without_filler(item, is_argument) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: _without_filler(item, is_argument or key in _ARGUMENTS)
        for key, item in value.items()
        if item is not None or not is_argument
    }


def _decoded(value: Any, kind: Any) -> Any:
    """Arrow holds the values of its JSON type, which is `datasets.Json`, as text."""
    if value is None or _JSON not in str(kind):
        return value
    if isinstance(value, dict):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    if isinstance(value, list):
        return [_decoded(item, kind.field(0).type) for item in value]
    return json.loads(value) if isinstance(value, str) else value
