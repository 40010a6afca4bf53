"""A store for results that are costly to compute, shared between runs."""

import hashlib
import json
import logging
import sqlite3
import time
import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from upweight.errors import UserError
from upweight.runtime.files import Place
from upweight.runtime.processes import first_only, own_file

FORMAT_VERSION = 1
_FILE = f"cache-v{FORMAT_VERSION}.sqlite"
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_RAW = b"\0"  # Marks a value as bytes. No JSON text begins with it.

Item = TypeVar("Item")
Entries = dict[str, Any]

log = logging.getLogger(__name__)


def digest(*parts: Any) -> str:
    """A key for JSON-like values: everything that a result depends on."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class Cache:
    """JSON values or bytes by key, in one SQLite file. Without a folder, nothing is kept."""

    def __init__(self, folder: Place | None, remembers: bool = False) -> None:
        """Without a folder, `remembers` keeps the values in memory."""
        self.folder = Path(folder).expanduser() if folder else None
        self._path = own_file(self.folder / _FILE) if self.folder else None
        self._memory = None
        if remembers and not self.folder:
            self._memory = sqlite3.connect(":memory:", check_same_thread=False)
            weakref.finalize(self, self._memory.close)

    @property
    def keeps(self) -> bool:
        return self._path is not None

    def fetch(
        self,
        items: Sequence[Item],
        key: Callable[[Item], str],
        compute: Callable[[list[Item]], Sequence[Any]],
    ) -> list[Any]:
        """One value per item, computing only those not stored. `None` is never stored."""
        keys = [key(item) for item in items]
        values = self.read(keys)
        missing = {k: item for k, item in zip(keys, items, strict=True) if k not in values}
        if missing:
            computed = dict(zip(missing, compute(list(missing.values())), strict=True))
            # All processes go on with the first one's values, so that they cannot drift apart.
            values |= self._transact(partial(_write, computed))
        return [values[k] for k in keys]

    def read(self, keys: Sequence[str]) -> Entries:
        return self._transact(partial(_read, keys))

    def write(self, values: Entries) -> None:
        self._transact(partial(_write, values))

    @first_only
    def _transact(self, work: Callable[[sqlite3.Connection], Entries]) -> Entries:
        try:
            try:
                return self._attempt(work)
            except sqlite3.DatabaseError as error:
                if not self._path or error.sqlite_errorcode & 0xFF not in _DAMAGE:
                    raise
                aside = self._path.with_suffix(f".{time.time_ns()}.damaged")
                self._path.replace(aside)
                log.warning("The cache was damaged, and is now %s. A new one is started.", aside)
                return self._attempt(work)
        except (OSError, sqlite3.DatabaseError) as error:
            raise UserError(
                f"Cannot use the cache {self._path} ({error}). "
                "Make room for it, or choose another --cache-dir."
            ) from error

    def _attempt(self, work: Callable[[sqlite3.Connection], Entries]) -> Entries:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        connection = self._memory or sqlite3.connect(self._path or ":memory:", timeout=60)
        with nullcontext() if self._memory else closing(connection), connection as db:
            db.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value, crc)")
            return work(db)


def _read(keys: Sequence[str], db: sqlite3.Connection) -> Entries:
    found = {}
    for key in keys:
        query = "SELECT CAST(value AS BLOB), crc FROM entries WHERE key = ?"
        row = db.execute(query, (key,)).fetchone()
        if row and row[0] is not None and zlib.crc32(row[0]) == row[1]:
            found[key] = row[0][1:] if row[0].startswith(_RAW) else json.loads(row[0])
    return found


def _write(values: Entries, db: sqlite3.Connection) -> Entries:
    encoded = {
        key: _RAW + value if isinstance(value, bytes) else json.dumps(value).encode()
        for key, value in values.items()
        if value is not None
    }
    db.executemany(
        "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)",
        [(key, value, zlib.crc32(value)) for key, value in encoded.items()],
    )
    return values
