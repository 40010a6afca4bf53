"""The user's own modules that a file imports, so that an edit to any of them is noticed."""

import ast
import functools
import importlib
import re
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import cache_from_source
from pathlib import Path

_INSTALLED = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
_LIBRARIES = [Path(folder).resolve() for folder in (*_INSTALLED, str(Path(__file__).parents[1]))]
_last_seen: dict[Path, bytes] = {}


def imported_files(path: Path) -> list[Path]:
    """Those that `path` imports, directly or not, without installed libraries.

    They are read from the source, so that an import inside a function counts before it has run.
    """
    path = path.resolve()
    found, search = [path], [*sys.path, str(path.parent)]
    for file in found:  # It grows meanwhile.
        for level, name in _imports(file.read_bytes()):
            folders = [str(folder) for folder in file.parents[level - 1 : level]] or search
            found += [one for one in _files(name, folders) if one not in found]
    return sorted(found[1:])


def refresh_imports(path: Path) -> tuple[bytes, ...]:
    """The sources of `imported_files`. If one was edited, Python will import them all again."""
    sources = {file: file.read_bytes() for file in imported_files(path)}
    if any(_last_seen.get(file, source) != source for file, source in sources.items()):
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__")
            if name != "__main__" and isinstance(file, str) and Path(file).resolve() in sources:
                del sys.modules[name]
    for file, source in sources.items():
        if _last_seen.get(file) != source:
            # A .pyc misses an edit within the same second that keeps the file's size.
            with suppress(OSError):
                Path(cache_from_source(str(file))).unlink()
            importlib.invalidate_caches()
    _last_seen.update(sources)
    return tuple(sources.values())


@functools.cache
def _imports(source: bytes) -> list[tuple[int, str]]:
    """The number of leading dots and the name, for each import that may be a module."""
    names: list[tuple[int, str]] = []
    with suppress(SyntaxError, ValueError):  # Running the file reports those.
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import():
                    names += [(0, alias.name) for alias in node.names]
                case ast.ImportFrom(module=module, level=level):
                    names += [
                        (level, f"{module or ''}.{one.name}".strip(".")) for one in node.names
                    ]
                case ast.Call(
                    func=ast.Name(id="import_module" | "__import__")
                    | ast.Attribute(attr="import_module"),
                    args=[ast.Constant(value=str(name)), *_],
                ):
                    names.append((0, name))
    return names


def _files(name: str, folders: Sequence[str]) -> Iterator[Path]:
    """The files of a dotted name's packages and module, found without running them."""
    for part in name.split("."):
        if not (folders and (spec := PathFinder.find_spec(part, folders))):
            return
        if spec.origin is None:  # A package without an __init__.py
            folders = [str(Path(folder, part)) for folder in folders]
            continue
        file = Path(spec.origin).resolve()
        if file.suffix != ".py" or not file.is_file() or _is_installed(file):
            return
        yield file
        folders = spec.submodule_search_locations or []


def _is_installed(file: Path) -> bool:
    return any(map(file.is_relative_to, _LIBRARIES)) or any(
        entry.name in _installed_in(entry.parent) for entry in (file, *file.parents)
    )


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The names that an installer has put in a folder, as `pip install --target` does."""
    records = (record.read_text("utf-8") for record in folder.glob("*.dist-info/RECORD"))
    return frozenset(re.findall("^[^/,\n]+", "\n".join(records), re.MULTILINE))
