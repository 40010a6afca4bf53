"""What a command has done so far, kept beside its --out so that the same command can go on."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from upweight.runtime.cache import Cache
from upweight.runtime.files import require_unused
from upweight.runtime.locks import locked
from upweight.runtime.processes import entered_by_first

log = logging.getLogger(__name__)


@contextmanager
def unfinished_work(out: Path) -> Iterator[Cache]:
    """A cache that outlives an interruption, and is removed once `out` has been written.

    Its keys must hold all that a result depends on, since the next command may be another one.
    """
    folder = out.resolve().with_name(f".{out.resolve().name}.unfinished")
    with entered_by_first(_kept_until_done(folder, out)):
        yield Cache(folder)


@contextmanager
def _kept_until_done(folder: Path, out: Path) -> Iterator[None]:
    lock = folder.with_suffix(".lock")
    with locked(lock, f"Another process is writing {out}. Wait, or change --out."):
        try:
            require_unused(out)
            if folder.exists():
                log.info("Continuing an interrupted command, and reusing its results where valid.")
            yield
            if folder.exists():
                shutil.rmtree(folder)
        except KeyboardInterrupt:
            if folder.exists():
                log.warning("The work so far is kept. Repeat the command to go on.")
            raise
        finally:
            lock.unlink(missing_ok=True)
