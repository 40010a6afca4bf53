"""A store for results that are costly to compute, shared between runs."""

import hashlib
import json
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from upweight.errors import UserError
from upweight.files import Place

FORMAT_VERSION = 1
_FILE = f"cache-v{FORMAT_VERSION}.sqlite"

Item = TypeVar("Item")


def digest(*parts: Any) -> str:
    """A key for JSON-like values: everything that a result depends on."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


class Cache:
    """JSON values by key, in one SQLite file. Without a folder, nothing is kept."""

    def __init__(self, folder: Place | None) -> None:
        self._path = Path(folder, _FILE).expanduser() if folder else None

    def fetch(
        self,
        items: Sequence[Item],
        key: Callable[[Item], str],
        compute: Callable[[list[Item]], Sequence[Any]],
    ) -> list[Any]:
        """One value per item, computing only those not stored. `None` is never stored."""
        keys = [key(item) for item in items]
        values = self._read(keys)
        missing = {k: item for k, item in zip(keys, items, strict=True) if k not in values}
        if missing:
            computed = dict(zip(missing, compute(list(missing.values())), strict=True))
            self._write({k: value for k, value in computed.items() if value is not None})
            values |= computed
        return [values[k] for k in keys]

    def _read(self, keys: Sequence[str]) -> dict[str, Any]:
        found = {}
        with self._connection() as db:
            for key in keys:
                row = db.execute("SELECT value, crc FROM entries WHERE key = ?", (key,)).fetchone()
                if row and isinstance(row[0], bytes) and zlib.crc32(row[0]) == row[1]:
                    found[key] = json.loads(row[0])
        return found

    def _write(self, values: dict[str, Any]) -> None:
        encoded = {key: json.dumps(value).encode() for key, value in values.items()}
        with self._connection() as db:
            db.executemany(
                "INSERT OR REPLACE INTO entries VALUES (?, ?, ?)",
                [(key, value, zlib.crc32(value)) for key, value in encoded.items()],
            )

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._path:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path or ":memory:", timeout=60)) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value, crc)")
                yield db
        except (OSError, sqlite3.DatabaseError) as error:
            raise UserError(
                f"Cannot use the cache {self._path} ({error}). "
                "Remove it, or choose another --cache-dir."
            ) from error
