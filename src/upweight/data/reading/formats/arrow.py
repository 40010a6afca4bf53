"""Parquet files, and data sets from the hub or `save_to_disk`, a batch at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from upweight.data.reading.rows import Row, check_limits
from upweight.errors import UserError

BATCH_ROWS = 1024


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
    for number, values in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
        row = Row(values, f"{name}, row {number}")
        check_limits(row)
        yield row
