"""train.log: a copy of all that a run logs."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from upweight.errors import UserError
from upweight.runtime.terminal import printable


class _LogFile(logging.FileHandler):
    """Spells out control characters, and leaves a full disk for the run's next save to explain."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def logging_to(path: Path, earlier: Sequence[str]) -> Iterator[None]:
    """`earlier` lines were printed before the file could be opened."""
    with path.open("a", encoding="utf-8") as file:
        file.writelines(earlier)
    logger = logging.getLogger("upweight")
    handler = _LogFile(path, encoding="utf-8")
    logger.addHandler(handler)
    try:
        yield
    except UserError as error:
        handler.handle(logging.makeLogRecord({"msg": f"Error: {error}"}))
        raise
    finally:
        logger.removeHandler(handler)
        handler.close()
