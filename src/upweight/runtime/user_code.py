"""Running users' Python files, for what FILE.py:NAME names in them."""

import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType

from upweight.errors import UserError
from upweight.runtime.cache import digest
from upweight.runtime.user_modules import refresh_imports

UNSAVED = "python:"
"""Marks, in saved settings, an object that no file defines."""

_setups: dict[Path, tuple[Path | None, bool]] = {}
"""The working folder and the gradient mode that each file's top level set."""
_added_folders: set[Path] = set()
_modules: dict[Path, tuple[tuple[bytes, ...], ModuleType]] = {}
"""Each file's sources when it was last run, and the resulting module."""


@contextmanager
def process_state_kept() -> Iterator[None]:
    """Undo what users' code does to the working folder, and to torch's gradients and dtype."""
    torch = sys.modules.get("torch")  # Not imported here, since that takes seconds.
    gradients, dtype = _has_gradients(), torch and torch.get_default_dtype()
    try:
        with chdir(os.curdir):
            yield
    finally:
        if torch := sys.modules.get("torch"):
            torch.set_grad_enabled(gradients)
            torch.set_default_dtype(dtype or torch.float32)


def repeat_setup(path: Path) -> None:
    """Within `process_state_kept`, give a file's functions what its top level set for them."""
    folder, has_gradients = _setups.get(path, (None, True))
    if folder:
        os.chdir(folder)
    if not has_gradients:
        sys.modules["torch"].set_grad_enabled(False)


def _has_gradients() -> bool:
    return "torch" not in sys.modules or sys.modules["torch"].is_grad_enabled()


def run_file(path: Path) -> ModuleType:
    """The file as a module. It runs again only if it, or a module that it imports, was edited."""
    _import_from(path.parent)
    source = path.read_bytes()
    sources = (source, *refresh_imports(path))
    if path not in _modules or _modules[path][0] != sources:
        module = _run(path, source)
        # Again, since the file may have added to sys.path.
        _modules[path] = (source, *refresh_imports(path)), module
    return _modules[path][1]


def _import_from(folder: Path) -> None:
    """Let a file import those beside it, even if an earlier file had others of the same names."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
        _added_folders.add(folder)
    names = [module.name for module in pkgutil.iter_modules([str(folder)])]
    for other in _added_folders - {folder}:
        if str(other) in sys.path:
            sys.path.append(sys.path.pop(sys.path.index(str(other))))
        for name in names:
            if getattr(sys.modules.get(name), "__file__", None) in (
                str(other / f"{name}.py"),
                str(other / name / "__init__.py"),
            ):
                for loaded in [key for key in sys.modules if key.partition(".")[0] == name]:
                    del sys.modules[loaded]


def _run(path: Path, source: bytes) -> ModuleType:
    name = f"upweight_user_{digest(path)[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    start = Path.cwd()
    try:
        with process_state_kept():
            # Compiled afresh: a stale .pyc could disagree with the source that keys the cache.
            exec(compile(source, path, "exec"), vars(module))
            _setups[path] = None if Path.cwd() == start else Path.cwd(), _has_gradients()
    except (Exception, SystemExit) as error:
        raise UserError(f"Running {path} raised {error!r}. Mend that file.") from error
    return module
