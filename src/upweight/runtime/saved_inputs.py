"""Inputs that are given as Python objects, such as rows or a loaded model.

Each is saved to files and then read like any other input. So the user's object is never changed,
and a run can name its inputs when it resumes or is evaluated later.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import xxhash

from upweight.errors import UserError
from upweight.runtime.files import Place, expanded, flush_to_disk, writing
from upweight.runtime.processes import on_first, together

Saver = Callable[[str, Any, Path], str]
"""Saves a setting's value within a folder, and returns the name that stands for it."""


@contextmanager
def as_files(
    settings: Mapping[str, Any], savers: Mapping[str, Saver], out: Place | None, keep: bool
) -> Iterator[dict[str, Any]]:
    """`settings`, with a name in place of the object at each key of `savers`.

    New files are temporary, or with `keep` they stay in the folder OUT.inputs.
    """
    kept = Path(f"{expanded(out).resolve()}.inputs") if out else None
    with ExitStack() as stack:
        if kept:  # Only the commands that write an `out` run in several processes.
            stack.enter_context(together(settings.get("device") or "auto"))

        def save_all() -> dict[str, str]:
            if not (keep and (root := kept)):
                # Beside `out` there is room for a model, and every process can reach it.
                parent = kept and next(folder for folder in kept.parents if folder.is_dir())
                root = Path(stack.enter_context(TemporaryDirectory(prefix=".upweight", dir=parent)))
            return {key: save(key, settings[key], root) for key, save in savers.items()}

        try:
            names = on_first(save_all)
        except OSError as error:
            given = " and ".join(savers)
            raise UserError(f"Cannot save the {given}: {error}. Choose another --out.") from error
        yield {**settings, **names}


def write_by_contents(root: Path, kind: str, save: Callable[[Path], object]) -> str:
    """Save to a folder named by a hash of its contents, which a resumed run finds again."""
    root.mkdir(parents=True, exist_ok=True)
    with writing(root), TemporaryDirectory(prefix=".", dir=root) as scratch:
        save(written := Path(scratch, kind))
        contents = xxhash.xxh3_64()
        for path in filter(Path.is_file, sorted(written.rglob("*"))):
            contents.update(path.name.encode())
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: contents)
        if not (folder := root / f"{kind}-{contents.hexdigest()}").exists():
            flush_to_disk(written)
            written.rename(folder)
    return str(folder)
